"""Launches and cells with seeded, random faults. `make soak` runs 500, and CI a short form."""

import os
import random
import re
from collections import Counter

import pytest

from tests.faults.conftest import as_cell, as_launch

ROUNDS = int(os.environ.get("NBACCEL_SOAK_ROUNDS", 40))

# What the culprit does, the error to expect, and how it must be named.
FAULTS = {
    "none": ("pass", None, None),
    "slow": ("time.sleep(2.5)", None, None),
    "computes": ("sum(range(10**8))", None, None),
    "raises": ("raise ValueError('soak')", "RankError", r"^rank {} raised ValueError: soak\n"),
    "killed": ("os.kill(os.getpid(), 9)", "RankDiedError", r"^rank {} was killed by SIGKILL"),
    "segfaults": ("ctypes.string_at(0)", "RankDiedError", r"^rank {} was killed by SIGSEGV"),
    "exits": ("sys.exit(0)", "DeadlockError", r"cannot go on without rank {}\."),
    "runs out": ("break", "DeadlockError", r"\nrank {} took fewer steps"),
    "extra call": (
        "accelerator.wait_for_everyone()",
        "DeadlockError",
        r"rank {} +wait_for_everyone",
    ),
    "interrupted": ("print('now'); time.sleep(600)", "KeyboardInterrupt", r"rank {} .*time.sleep"),
}
WEIGHTS = [4, 1, 1, 6, 2, 1, 1, 1, 1, 3]

BODY = """
if {fresh}:
    model, optimizer, loader = accelerator.prepare(*build(2))
first = next(model.parameters()).detach()
assert len(set(accelerator.gather(first.sum()[None]).tolist())) == 1, "the replicas differ"
for step, (x, y) in enumerate(loader):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y) / 10
    if (rank(), step, "backward") == {when}:
        {fault}
    accelerator.backward(loss)
    if (rank(), step, "step") == {when}:
        {fault}
    optimizer.step()
if rank() != {when}[0]:
    time.sleep(0.05)
"""


def footprint(kernel):
    """Processes, descriptors and bytes of the kernel and its fork server, with no ranks running."""
    kernel.run("%nbaccel stop\nimport gc; gc.collect()")
    both = kernel.processes_at_rest()[:2]
    return sum(p.num_fds() for p in both), sum(p.memory_info().rss for p in both)


@pytest.mark.integration
@pytest.mark.timeout(7200)
def test_soak(kernel):
    dice, seen, running = random.Random(0), Counter(), None
    for number in range(ROUNDS):
        if number == 10:
            before, running = footprint(kernel), None
        [name] = dice.choices(list(FAULTS), WEIGHTS)
        fault, kind, naming = FAULTS[name]
        in_cell = dice.random() < 0.5
        ranks = running if in_cell and running else dice.randint(2, 4)
        when = (dice.randrange(ranks), dice.randrange(4), dice.choice(["backward", "step"]))
        if name == "slow":
            when = (when[0], 48 // 2 // ranks - 1, when[2])  # so that it then finishes first
        body = BODY.format(fresh=not (in_cell and running), when=when, fault=fault)
        cell = kernel.start((as_cell if in_cell else as_launch)(body, ranks))
        if name == "interrupted":
            kernel.follow(cell, until=lambda cell: "now" in cell.stream())
            kernel.interrupt()
        error = kernel.follow(cell).error or {"ename": None, "evalue": ""}
        story = f"round {number}, {name} at {when} of {ranks}, {in_cell=}:\n{error['evalue']}"
        assert error["ename"] == kind, story
        assert naming is None or re.search(naming.format(when[0]), error["evalue"]), story
        seen[name] += 1
        if in_cell:
            running = ranks
            if kind == "RankDiedError":
                kernel.run("%nbaccel stop")
                running = None
    descriptors, memory = footprint(kernel)
    print(f"\n{ROUNDS} rounds: {dict(seen)}")
    print(
        f"descriptors {before[0]} -> {descriptors}, memory {(memory - before[1]) / 2**20:+.1f} MiB"
    )
    assert descriptors <= before[0]
    # IPython keeps each cell's text and its errors.
    assert memory - before[1] < 30 * 2**20
