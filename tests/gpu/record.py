"""Records what the pure decisions are given on the simulator, for `tests/faults` to replay.

tests/gpu/simulator/run python -m tests.gpu.record
"""

import json
import tempfile
from pathlib import Path

from tests.faults import recorded
from tests.faults.conftest import as_cell
from tests.gpu.conftest import FIRST_CELL
from tests.gpu.scenarios import DEADLOCKS, MISMATCHES, SLOW, START
from tests.support.kernel import Kernel

LISTEN = """
import sys
from nbaccel._job import diagnosis
from tests.faults.recorded import encode
stands, asked = diagnosis.surely_waiting, []

def listening(running):
    states = sys._getframe(1).f_locals["group"].states
    asked.append((running, {each.rank: each.queue.calls for each in states if not each.busy}))
    return stands(running)

def longest_wait():
    "Of the moments at which the supervisor asked, that when all had stood still the longest."
    waits = lambda moment: min((len(diagnosis.waited(s)) for s in moment[0].values()), default=0)
    running, finished = max(reversed(asked), key=waits)
    return encode([{rank: snapshots[-5:] for rank, snapshots in running.items()}, finished])

diagnosis.surely_waiting = listening
"""
# Each kind of call once finished, and then once queued behind a slow kernel.
CALLS = """
from nbaccel._runtime import device_queue, torch_compat
from tests.faults.recorded import encode
def calls():
    dist.recv(full(0), 0) if rank() else dist.send(full(1), 1)
    sides = [dist.P2POp(call, full(1, 2), 1 - rank()) for call in (dist.isend, dist.irecv)]
    [work.wait() for work in dist.batch_isend_irecv(sides)]
    dist.all_gather([full(0, 1), full(0, 2)], full(1, rank() + 1))
    dist.broadcast(full(1, 3), 0)
    dist.all_to_all_single(full(0, 2), full(1, 2))
calls(), torch.cuda.synchronize(), compute(2), calls()
entries = torch_compat.flight_record("nccl", entries=True, only_active=False)["entries"]
record = encode([entries, device_queue.calls()])
"""


def main():
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder))
        try:
            kernel.run(FIRST_CELL + LISTEN)
            kernel.run(as_cell(START + CALLS))
            found["flight recorder"] = kernel.on_ranks("record")[0]
            for name, code in (DEADLOCKS | MISMATCHES | SLOW).items():
                kernel.run(as_cell(START))
                kernel.run("asked.clear()")
                kernel.follow(kernel.start(as_cell(code)))
                found[name] = kernel.value("longest_wait()")
        finally:
            kernel.close()
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in found.items())
    recorded.FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
