"""transfer_rate.py PROTOCOL ADDRESS [PEER PLACE]: Mooncake's writes and reads of 64 MiB, in GB/s.

With no peer it is the target, and prints the two words that the initiator needs.
"""
import signal
import sys
import time

import numpy
from mooncake.engine import TransferEngine

SIZE: int = 64 << 20
ROUNDS: int = 5


def main(protocol: str, address: str, peer: str = "", place: str = "") -> None:
    engine, memory = TransferEngine(), numpy.ones(SIZE, numpy.uint8)
    assert engine.initialize(address, "P2PHANDSHAKE", protocol, "") == 0
    assert engine.register_memory(memory.ctypes.data, SIZE) == 0
    if not peer:
        print(f"{address}:{engine.get_rpc_port()} {memory.ctypes.data} ready", flush=True)
        signal.pause()

    def write_and_read() -> None:
        for transfer in engine.transfer_sync_write, engine.transfer_sync_read:
            assert transfer(peer, memory.ctypes.data, int(place), SIZE) == 0

    write_and_read()
    start = time.monotonic()
    for _ in range(ROUNDS):
        write_and_read()
    print(2 * ROUNDS * SIZE / (time.monotonic() - start) / 1e9, flush=True)


main(*sys.argv[1:])
