"""When snapshots amount to a deadlock."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nbaccel import accelerator
from nbaccel._launch.diagnosis import explain, is_deadlock
from nbaccel._launch.protocol import Operation, Snapshot
from nbaccel._runtime.sources import Frame


def waiting(function="all_reduce", **fields):
    stack = (Frame("cell", 1, function),)
    return [Snapshot(stack, in_collective=True, time=n / 2, **fields) for n in range(5)]


def test_ranks_that_all_stand_still_are_deadlocked_but_not_at_once():
    assert is_deadlock({0: waiting(), 1: waiting()}, 2, 2)
    assert not is_deadlock({0: waiting(), 1: waiting()[-2:]}, 2, 2)


@given(
    st.integers(0, 2),
    st.integers(2, 4),
    st.sampled_from([{"in_collective": False}, {"progress": (1,)}, {"stack": ()}]),
)
def test_any_recent_sign_of_life_on_any_rank_rules_it_out(rank, moment, sign):
    running = {each: waiting() for each in range(3)}
    running[rank][moment] = replace(running[rank][moment], **sign)
    assert not is_deadlock(running, 3, 2)


def test_a_long_transfer_uses_the_processor_and_is_none():
    busy = [replace(each, cpu_time=each.time / 2) for each in waiting()]
    assert not is_deadlock({0: waiting(), 1: busy}, 2, 2)


def test_ranks_that_are_all_joining_are_given_longer():
    joining = {rank: waiting("init_process_group") for rank in range(2)}
    assert not is_deadlock(joining, 2, 5)
    assert is_deadlock(joining, 2, 500) and is_deadlock(joining, 3, 5)


def test_on_a_gpu_it_is_one_only_if_no_operation_has_all_its_members():
    def spinning(name):
        snapshots = waiting(on_device=(Operation("0", (0, 1), 7, name),))
        return [replace(each, cpu_time=each.time) for each in snapshots]

    assert not is_deadlock({0: spinning("all_reduce"), 1: spinning("all_reduce")}, 2, 2)
    assert is_deadlock({0: spinning("all_reduce"), 1: spinning("broadcast")}, 2, 2)
    assert is_deadlock({0: spinning("all_reduce")}, 2, 2)


def test_a_save_on_one_rank_is_not_blamed_on_the_data():
    def inside(function):
        return Frame("cell", 1, "train"), Frame(accelerator.__file__, 1, function)

    text = explain({0: inside("save_state"), 1: inside("backward")})
    assert "Every rank must call `save_state`" in text and "fewer steps" not in text
