"""The queue for devices, and what each run is shown of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbaccel._agent import devices
from nbaccel._config.settings import Settings
from nbaccel._driver.background import agents
from nbaccel._host import gpus
from nbaccel._host.plan import Plan
from nbaccel._runs.claims import Claim, Demand, holders
from nbaccel._runtime.devices import Devices


@st.composite
def demands(draw):
    names = draw(st.lists(st.sampled_from("abcd"), min_size=1, unique=True))
    return Demand(names, draw(st.integers(1, len(names))))


@settings(max_examples=40)
@given(wanted=st.lists(demands(), max_size=7), dice=st.randoms(use_true_random=False))
def test_no_device_is_shared_nobody_overtakes_and_all_get_a_turn(tmp_path_factory, wanted, dice):
    folder = tmp_path_factory.mktemp("claims")
    waiting = {n: Claim(demand, str(n), folder) for n, demand in enumerate(wanted)}
    running = {}
    while waiting:
        for number in dice.sample(sorted(waiting), len(waiting)):
            if waiting[number].is_granted():
                running[number] = waiting.pop(number)
                pool = set(wanted[number].devices)
                assert not any(n < number and pool & set(wanted[n].devices) for n in waiting)
        held = [wanted[n].devices[index] for n, claim in running.items() for index in claim.indices]
        assert len(held) == len(set(held)) == sum(wanted[n].count for n in running) > 0
        assert set(holders("abcd", folder)) == set(map(str, running))
        del running[dice.choice(sorted(running))]  # as when its agent is killed


def test_one_that_died_in_the_queue_holds_nobody_up(tmp_path):
    claims = [Claim(Demand("a", 1), name, tmp_path) for name in "xy"]
    assert not claims[1].is_granted()
    del claims[0]
    assert claims[0].is_granted()


@pytest.fixture
def four_gpus(monkeypatch):
    installed = tuple(gpus.NvidiaGpu(str(n), f"GPU-{n}{n}-uuid", "T4") for n in range(4))
    monkeypatch.setattr(gpus, "_nvidia_gpus", lambda: installed)
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("four_gpus")
def test_kernels_that_number_the_gpus_differently_still_take_different_ones(tmp_path, monkeypatch):
    claims, shown = [], []
    for mask, count, ranks in (("", 4, 2), ("1,3", 2, 1), ("GPU-33,GPU-22", 2, 1), ("", 4, 1)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        plan = Plan(Settings(), Devices("cuda", tuple(range(count))), ranks)
        claims.append(claim := Claim(agents.demand(plan), mask, tmp_path))
        shown.append(claim.is_granted() and devices.granted(plan, claim).environment)
    assert shown == [*({"CUDA_VISIBLE_DEVICES": m} for m in ("0,1", "3", "GPU-22")), False]


def test_gpus_that_are_asked_to_be_shared_are_not_waited_for():
    assert agents.demand(Plan(Settings(), Devices("cuda", (0,), shared=True), 2)).count == 0
