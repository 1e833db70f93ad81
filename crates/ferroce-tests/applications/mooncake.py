"""mooncake.py target|initiator ADDRESS FILE: writes 32 MiB to the target, reads it back and compares."""
import json, os, signal, sys

sys.path.pop(0)  # This file's folder would hide the package.
import numpy
from mooncake.engine import TransferEngine

role, address, card = sys.argv[1:]
engine, memory = TransferEngine(), numpy.zeros(32 << 20, numpy.uint8)
assert engine.initialize(address, "P2PHANDSHAKE", "rdma", "") == 0
assert engine.register_memory(memory.ctypes.data, memory.size) == 0
if role == "target":
    with open(card, "w") as file:
        json.dump([f"{address}:{engine.get_rpc_port()}", memory.ctypes.data], file)
    os.write(1, b"ready\n")
    signal.pause()

with open(card) as file:
    peer, place = json.load(file)
memory[:] = pattern = numpy.random.randint(0, 256, memory.size, numpy.uint8)
assert engine.transfer_sync_write(peer, memory.ctypes.data, place, memory.size) == 0
memory[:] = 0
assert engine.transfer_sync_read(peer, memory.ctypes.data, place, memory.size) == 0
assert (memory == pattern).all()
