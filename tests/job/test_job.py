"""The supervisor, on fake hosts and a fake clock."""

import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbaccel._job.events import FromRank, Question, Waiting
from nbaccel._protocol.messages import Ask, Drawn, Release, Reply
from nbaccel._runtime.events import Display, Output
from nbaccel.errors import DeadlockError, LaunchTimeoutError, RankDiedError, RankError
from tests.job.fakes import Machine, Plan

FOR_EVER = Plan("returns", after=1e9)
hosts = st.integers(1, 3)


def plans(*actions, least=1):
    plan = st.builds(Plan, st.sampled_from(actions), st.floats(0, 3), st.floats(0, 1))
    return st.lists(plan, min_size=least, max_size=5)


def due(plan):
    return plan.ready_after + plan.after


@settings(max_examples=40)
@given(plans("returns"), hosts)
def test_every_value_comes_back_as_soon_as_the_last_rank_returns(plans, hosts):
    machine = Machine(plans, hosts)
    machine.run()
    assert machine.job.result() == {rank: rank * 10 for rank in range(len(plans))}
    assert machine.elapsed < max(map(due, plans)) + 0.11
    assert machine.job.places is None


@settings(max_examples=40)
@given(plans("returns", "waits", "sticks", "echoes"), st.sampled_from(["raises", "dies"]), hosts)
def test_the_cause_is_blamed_within_two_seconds_whatever_the_others_do(others, action, hosts):
    # Its effects on other ranks may be heard of first.
    moment = min([1.0, *(due(plan) for plan in others if plan.action == "echoes")]) + 0.3
    machine = Machine([*others, Plan(action, moment)], hosts)
    error = machine.run()
    assert type(error) is (RankError if action == "raises" else RankDiedError)
    assert error.rank == len(others)
    assert machine.elapsed < moment + 2


@settings(max_examples=40)
@given(st.permutations([0.5, 0.6, 0.7]), st.lists(st.booleans(), min_size=3, max_size=3), hosts)
def test_of_several_causes_the_earliest_is_blamed(times, deaths, hosts):
    ranks = [Plan("dies" if dies else "raises", at) for at, dies in zip(times, deaths, strict=True)]
    assert Machine([*ranks, FOR_EVER], hosts).run().rank == times.index(0.5)


@settings(max_examples=40)
@given(plans("returns", "waits"), hosts)
def test_ranks_that_all_wait_or_have_finished_are_deadlocked_and_are_freed(others, hosts):
    ranks = [Plan("waits"), *others]
    machine = Machine(ranks, hosts)
    error = machine.run()
    assert isinstance(error, DeadlockError)
    for rank, plan in enumerate(ranks):
        assert (f"train.py, line {10 + rank}" in str(error)) == (plan.action == "waits")
    assert 1.4 < machine.elapsed - max(map(due, ranks)) < 3.5
    assert not machine.group.busy


@settings(max_examples=40)
@given(plans("returns", "waits"), st.sampled_from([FOR_EVER, Plan("sticks")]), hosts)
def test_one_rank_that_may_be_working_makes_it_a_note_and_no_error(others, worker, hosts):
    machine = Machine([worker, Plan("waits"), *others], hosts)
    assert machine.run(until=12) is None and not machine.job.done
    notes = [event.note for event in machine.events if isinstance(event, Waiting)]
    assert "waiting for rank 0" in notes[-1] and not any(notes[:15])


def test_deadlock_detection_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("NBACCEL_DEADLOCK_DETECTION", "0")
    machine = Machine([Plan("waits")] * 2)
    assert machine.run(until=60) is None
    assert "ranks 0-1 waiting" in machine.events[-1].note


def test_a_broken_connection_with_no_cause_is_still_reported():
    assert "Another rank went away" in str(Machine([Plan("echoes"), FOR_EVER]).run())
    error = Machine([Plan("echoes", 0.1), Plan("returns")]).run()
    assert isinstance(error, DeadlockError) and "rank 0 cannot go on without rank 1" in str(error)


@settings(max_examples=40)
@given(plans("returns", "waits", "sticks"), st.floats(0.1, 1), hosts)
def test_an_interrupt_ends_the_job_soon_and_kills_nobody(others, moment, hosts):
    machine = Machine([FOR_EVER, *others], hosts)
    machine.run(until=moment)
    machine.group.interrupt()
    error = machine.run()
    assert isinstance(error, KeyboardInterrupt) and "train.py, line 10" in str(error)
    assert machine.elapsed < moment + 1.5
    assert all(state.alive for state in machine.group.states)


def test_groups_are_broken_only_for_a_rank_that_is_blocked_in_one():
    for other, is_released in ((FOR_EVER, False), (Plan("waits"), True)):
        machine = Machine([Plan("raises", 1), other])
        machine.run()
        assert ((1, Release()) in machine.hosts[0].received) == is_released


def test_a_second_interrupt_kills_a_rank_that_is_stuck():
    machine = Machine([FOR_EVER, Plan("sticks")])
    for moment in (1, 1.6):
        machine.run(until=moment)
        machine.group.interrupt()
    error = machine.run()
    assert "train.py, line 11" in str(error) and str(error).endswith("Killed rank 1.")
    assert [state.alive for state in machine.group.states] == [True, False]


@pytest.mark.parametrize(("seconds", "kind"), [(4, type(None)), (6, LaunchTimeoutError)])
def test_a_timeout_leaves_out_the_time_to_start(seconds, kind):
    assert type(Machine([Plan("returns", seconds, ready_after=20)], timeout=5).run()) is kind


def test_events_keep_their_order_and_one_question_is_asked_at_a_time():
    machine = Machine([FOR_EVER] * 2)
    [host], said = machine.hosts, [Output("stdout", "a"), Display({}), Output("stdout", "b")]
    host._outbox += [*((1, each) for each in said), (0, Ask("first")), (1, Ask("second"))]
    assert machine.job.poll() == [*(FromRank(1, each) for each in said), Question(0, Ask("first"))]
    machine.group.answer(0, "yes")
    assert {(1, Drawn()), (0, Reply("yes"))} <= set(host.received)
    machine.run(until=0.4)
    assert not machine.events  # a debugger would ask again now
    machine.run(until=0.7)
    assert Question(1, Ask("second")) in machine.events


def test_programs_are_asked_to_end_and_killed_after_thirty_seconds():
    stubborn = Plan("waits", ignores_sigterm=True)
    machine = Machine([Plan("dies", 1), FOR_EVER, stubborn], programs=True)
    assert machine.run().rank == 0
    sent = [(rank, number, round(at)) for rank, number, at in machine.hosts[0].signals]
    assert sent == [(1, signal.SIGTERM, 1), (2, signal.SIGTERM, 1), (2, signal.SIGKILL, 31)]


def test_a_program_that_has_raised_is_left_to_run_its_exit_handlers():
    machine = Machine([Plan("raises", exit_takes=100), Plan("waits")], programs=True)
    assert machine.run().rank == 0
    assert [(rank, round(at)) for rank, _, at in machine.hosts[0].signals] == [(1, 100)]
