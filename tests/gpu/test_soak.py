"""Seeded random faults in a training loop on NCCL. After each, the exact step must be left."""

import os
import random

import pytest

from tests.faults.conftest import as_cell, as_launch
from tests.gpu.conftest import assert_quiet

ROUNDS = int(os.environ.get("NBACCEL_SOAK_ROUNDS", 25))

# What the culprit does between its backward pass and its step, and the error to expect.
FAULTS = {
    "none": ("None", None),
    "slow host": ("time.sleep(2.5)", None),
    "slow GPU": ("compute(2.5)", None),
    "raises": ("1 / 0", "RankError"),
    "raises behind its GPU": ("(compute(1.5), 1 / 0)", "RankError"),
    "exits": ("sys.exit(0)", "DeadlockError"),
    "waits for everyone": ("accelerator.wait_for_everyone()", "DeadlockError"),
    "interrupted": ("(time.sleep(0.5), print('now'), time.sleep(600))", "KeyboardInterrupt"),
    "killed": ("os.kill(os.getpid(), 9)", "RankDiedError"),
}
WEIGHTS = [2, 1, 1, 4, 2, 1, 1, 3, 1]
BODY = """
if {fresh}:
    model, optimizer = prepared(accelerator)
train(accelerator, model, optimizer, range(1, 7), lambda n: (rank(), n) == {when} and {fault})
"""


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (2, 4)])
def test_soak(kernel, ranks):
    dice, is_running = random.Random(ranks), False
    for number in range(ROUNDS):
        [name] = dice.choices(list(FAULTS), WEIGHTS)
        fault, kind = FAULTS[name]
        in_cell, when = dice.random() < 0.75, (dice.randrange(ranks), dice.randint(2, 5))
        body = BODY.format(fresh=not (in_cell and is_running), when=when, fault=fault)
        cell = kernel.start((as_cell if in_cell else as_launch)(body, ranks))
        if name == "interrupted":
            kernel.follow(cell, until=lambda cell: "now" in cell.stream())
            kernel.interrupt()
        error = kernel.follow(cell).error or {"ename": None, "evalue": ""}
        story = f"round {number}, {name} at {when}, {in_cell=}:\n{error['evalue']}"
        assert error["ename"] == kind, story
        assert kind is None or f"rank {when[0]}" in error["evalue"], story
        if name != "killed":
            assert_quiet(cell)
        if in_cell and not (is_running := name != "killed"):
            kernel.run("%nbaccel stop")
        elif in_cell:
            # The others' step at that point is whole, unless they have also taken the next one.
            allowed = [{when[1] - 1}, {when[1]}] if kind else [{6}]
            found = kernel.on_ranks("reached(model, optimizer)")
            assert found in [[step] * ranks for step in allowed], story
