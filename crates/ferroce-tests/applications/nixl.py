"""nixl.py target|initiator ADDRESS FILE: writes 32 MiB to the target, reads it back and compares."""
import os, pickle, sys, time

import numpy
from nixl_cu12._api import nixl_agent, nixl_agent_config

role, _, card = sys.argv[1:]
agent, memory = nixl_agent(role, nixl_agent_config(backends=["UCX"])), numpy.zeros(32 << 20, numpy.uint8)
agent.register_memory([(memory.ctypes.data, memory.size, 0, "")], "DRAM")
if role == "target":
    with open(card, "wb") as file:
        pickle.dump((agent.get_agent_metadata(), memory.ctypes.data), file)
    os.write(1, b"ready\n")
    while True:
        agent.get_new_notifs()
        time.sleep(0.01)

with open(card, "rb") as file:
    metadata, place = pickle.load(file)
peer = agent.add_remote_agent(metadata)


def transfer(operation: str) -> None:
    own, theirs = (agent.get_xfer_descs([(start, memory.size, 0)], "DRAM") for start in (memory.ctypes.data, place))
    handle = agent.initialize_xfer(operation, own, theirs, peer)
    state = agent.transfer(handle)
    while state == "PROC":
        time.sleep(0.001)
        state = agent.check_xfer_state(handle)
    assert state == "DONE", state
    agent.release_xfer_handle(handle)


memory[:] = pattern = numpy.random.randint(0, 256, memory.size, numpy.uint8)
transfer("WRITE")
memory[:] = 0
transfer("READ")
assert (memory == pattern).all()
