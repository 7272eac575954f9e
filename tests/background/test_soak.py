"""Background runs, while kernels and agents are killed at seeded, random moments."""

import os
import random
import time
from collections import Counter

import pytest

from tests.background.conftest import FIRST_CELL
from tests.support import agents

ROUNDS = int(os.environ.get("NBACCEL_SOAK_ROUNDS", 40)) // 4
FATES = {"finish": 3, "stop": 2, "kill the agent": 3, "kill the kernel": 1, "kill it in a call": 1}


@pytest.mark.integration
@pytest.mark.timeout(7200)
def test_soak(new_kernel, root):
    dice, kernel, seen = random.Random(1), None, Counter()

    def fresh():
        (started := new_kernel(NBACCEL_RUNS_DIR=str(root))).run(FIRST_CELL)
        return started

    for number in range(ROUNDS):
        [fate] = dice.choices(list(FATES), list(FATES.values()))
        seen[fate] += 1
        kernel = kernel or fresh()
        kernel.run(f"run = background(endless, name='{number}')")
        agent = agents.agent_of(root / str(number))
        if fate == "kill it in a call":
            kernel.start(
                "while True: run.call(lambda accelerator: accelerator.wait_for_everyone())"
            )
        time.sleep(dice.random() ** 2)
        processes = [agent, *agent.children(recursive=True)]
        if fate == "kill the agent":
            agent.kill()
            assert "is lost" in kernel.fail("run.result()").error["evalue"]
            assert kernel.value("run.status") == "lost"
        elif fate == "stop":
            assert kernel.value("run.stop() or run.status") == "stopped"
        else:
            if fate != "finish":
                agents.kill(kernel)
                kernel = fresh()
            kernel.run(f"run = nbaccel.attach('{number}'); model, updates = finish(run)")
            assert kernel.value("distance(model, after(updates))") < 1e-4, (number, fate)
        agents.await_end(processes)
        kernel.run("run.output(); run.delete()")
    assert list(root.iterdir()) == []
    print(f"\n{ROUNDS} rounds: {dict(seen)}")
