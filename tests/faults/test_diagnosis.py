"""When snapshots amount to a deadlock."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbaccel import accelerator
from nbaccel._job import diagnosis
from nbaccel._job.diagnosis import (
    explain,
    explain_uneven,
    should_release,
    who_waits,
)
from nbaccel._job.pairing import Queue, can_progress, uneven
from nbaccel._protocol.messages import Snapshot
from nbaccel._runtime.flight_recorder import Channel, Operation, unfinished
from nbaccel._runtime.sources import Frame
from tests.faults import recorded
from tests.gpu.scenarios import DEADLOCKS, MISMATCHES, SLOW


def waiting(function="all_reduce", **fields):
    stack = (Frame("cell", 1, function),)
    return [Snapshot(stack, in_collective=True, time=n / 2, **fields) for n in range(5)]


def is_deadlock(running, finished, seconds):
    found = diagnosis.surely_waiting(running)
    return bool(found) and diagnosis.is_deadlock([diagnosis.Standstill(found, finished)], seconds)


def test_ranks_that_all_stand_still_are_deadlocked_but_not_at_once():
    assert is_deadlock({0: waiting(), 1: waiting()}, {}, 2)
    assert not is_deadlock({0: waiting(), 1: waiting()[-2:]}, {}, 2)


@given(
    st.integers(0, 2),
    st.integers(2, 4),
    st.sampled_from([{"in_collective": False}, {"progress": (1,)}, {"stack": ()}]),
)
def test_any_recent_sign_of_life_on_any_rank_rules_it_out(rank, moment, sign):
    running = {each: waiting() for each in range(3)}
    running[rank][moment] = replace(running[rank][moment], **sign)
    assert not is_deadlock(running, {}, 2)


def test_a_long_transfer_uses_the_processor_and_is_none():
    busy = [replace(each, cpu_time=each.time / 2) for each in waiting()]
    assert not is_deadlock({0: waiting(), 1: busy}, {}, 2)


def test_a_transfer_over_a_slow_link_is_none_but_polling_the_store_is():
    for rate, expected in ((100_000, False), (2_000, True)):
        moving = [replace(each, network_bytes=int(each.time * rate)) for each in waiting()]
        assert is_deadlock({0: waiting(), 1: moving}, {}, 2) == expected


def test_ranks_that_are_all_joining_are_given_longer():
    joining = {rank: waiting("init_process_group") for rank in range(2)}
    assert not is_deadlock(joining, {}, 5)
    assert is_deadlock(joining, {}, 500) and is_deadlock(joining, {2: {}}, 5)


def test_a_thread_that_may_yet_send_or_a_communicator_that_starts_leaves_it_unsure():
    assert not is_deadlock({0: waiting(), 1: waiting(has_helpers=True)}, {}, 2)
    last = {0: waiting()[-1], 1: waiting(has_helpers=True)[-1]}
    assert "waiting for another thread of rank 1" in who_waits(last, {}, 12)
    last[1] = Snapshot((), connecting=True)
    assert "the GPUs of rank 1 to connect" in who_waits(last, {}, 12)


@pytest.mark.parametrize("name", [*DEADLOCKS, *MISMATCHES, *SLOW])
def test_what_was_recorded_on_nccl_is_judged_rightly(name):
    running, finished = recorded.load(name)
    assert is_deadlock(running, finished, 2) == (name not in SLOW)


@pytest.mark.parametrize("name", ["a slow GPU", "a slow sender", "a slow coalesced call"])
def test_a_slow_gpu_is_told_from_a_deadlock_by_its_calls_alone(name):
    running, finished = recorded.load(name)
    assert is_deadlock({0: running[0]}, {1: {}}, 2)
    queues = {rank: Queue(each[-1].calls, each[-1].on_device) for rank, each in running.items()}
    assert not finished and not should_release(list(running.values()), queues, is_late=True)
    assert should_release([running[0]], queues | {1: Queue()}, is_late=False)


def test_the_flight_record_shows_what_is_queued_and_no_finished_coalesced_call():
    entries, calls = recorded.load("flight recorder")
    group = next(channel for channel in calls if not channel.is_p2p)
    found = unfinished(entries, {entries[-1]["pg_id"]: group}, calls)
    assert [(each.kind, each.channel.members, each.number, each.size) for each in found] == [
        ("transfer", (0, 1), 3, 4),
        ("transfer", (0, 1), 4, 8),
        ("transfer", (1, 0), 2, 8),
        ("broadcast", (0, 1), 5, None),
        ("broadcast", (0, 1), 6, 12),
        ("alltoall", (0, 1), 7, None),
    ]
    assert len({each.launch for each in found}) == 5


WORLD = Channel("0", (0, 1, 2))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=3))
def test_a_group_can_progress_while_some_device_is_behind_the_slowest_host(ranks):
    issued = [made for made, _ in ranks]
    done = [min(finished, *issued) for _, finished in ranks]
    queues = {
        rank: Queue(
            {WORLD: issued[rank]},
            [Operation(WORLD, n + 1, "all_reduce", 4, n) for n in range(done[rank], issued[rank])],
        )
        for rank in range(3)
    }
    assert can_progress(queues) == (min(done) < min(issued))


def test_ranks_that_end_with_different_numbers_of_calls_are_found():
    sends = Channel("0", (0, 1), is_p2p=True)
    calls = {0: {WORLD: 3, sends: 1}, 1: {WORLD: 3, sends: 0}, 2: {}}
    assert not list(uneven(calls))
    [(_, counts)] = uneven(calls | {2: {WORLD: 2}})
    assert "ranks 0-1 made a collective call that rank 2 did not" in explain_uneven(counts)


def test_a_save_on_one_rank_is_not_blamed_on_the_data():
    def inside(function):
        return Frame("cell", 1, "train"), Frame(accelerator.__file__, 1, function)

    for call in "save_state", "load_state":
        text = explain({0: inside(call), 1: inside("backward")})
        assert f"Every rank must call `{call}`" in text and "fewer steps" not in text
