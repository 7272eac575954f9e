"""Several machines, each with a supervisor of its own, on fake hosts and clocks."""

import base64
import os
import pickle
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbaccel._job.peers import Failure, cause
from nbaccel.errors import DeadlockError, RankError
from tests.job.fakes import Cluster, Plan

FOR_EVER = Plan("returns", after=1e9)


def plans(*actions):
    plan = st.builds(Plan, st.sampled_from(actions), st.floats(0, 2))
    return st.lists(plan, min_size=1, max_size=3)


def test_a_machine_that_has_finished_waits_for_the_others():
    cluster = Cluster([Plan("returns"), Plan("returns", 20)])
    assert cluster.run() == [None, None]
    assert cluster.machines[0].elapsed > 19.9


@settings(max_examples=40)
@given(plans("returns", "echoes", "sticks"), st.sampled_from(["raises", "dies"]), st.booleans())
def test_every_machine_names_the_same_cause(others, action, programs):
    cluster = Cluster([*others, Plan(action, 2)], programs)
    *elsewhere, own = cluster.run()
    rank = len(others)
    assert own.rank == rank
    for error in elsewhere:
        assert str(error) == f"on machine {rank}, {type(own).__name__}: {own}"
    [found] = {cause(peers.failures()) for peers in cluster.peers}
    assert found.summary.startswith(f"rank {rank} ")
    assert found.status == (1 if action == "raises" else 128 + signal.SIGSEGV)


@settings(max_examples=40)
@given(plans("returns", "waits"), st.booleans())
def test_a_deadlock_across_machines_shows_every_ranks_line_on_each(others, programs):
    ranks = [*others, Plan("waits")]
    for error in Cluster(ranks, programs).run():
        assert isinstance(error, DeadlockError)
        for rank, plan in enumerate(ranks):
            assert (f"train.py, line {10 + rank}" in str(error)) == (plan.action == "waits")


def test_a_machine_that_works_or_whose_news_is_old_is_no_deadlock():
    assert Cluster([Plan("waits"), FOR_EVER]).run(until=30) == [None, None]
    cluster = Cluster([Plan("waits", 10), Plan("waits")])
    cluster.run(until=9)
    assert cluster.records[1]["standstill"][2]
    assert cluster.run(until=40, frozen=[1]) == [None, None]


def test_a_machine_that_has_not_begun_the_cell_is_no_deadlock():
    cluster = Cluster([Plan("waits"), Plan("waits")])
    cluster.peers[0].begin()
    assert cluster.run(until=30) == [None, None]


@pytest.mark.parametrize("words", ["stopped answering", "has stopped its ranks"])
def test_a_lost_machine_ends_the_job_for_good(words):
    cluster = Cluster([FOR_EVER] * 3)
    cluster.statuses[0].quiet = [2]
    cluster.records[2]["left"] = words != "stopped answering"
    for error in cluster.run(frozen=[2])[:2]:
        assert isinstance(error, RankError) and str(error) == f"machine 2 {words}."
    assert cause(cluster.peers[1].failures()).final


def test_a_signal_is_the_cause_whatever_else_fails_and_reaches_every_rank():
    cluster = Cluster([FOR_EVER, Plan("raises", exit_takes=20)], programs=True)
    cluster.run(until=1)
    stop = Failure("stopped", status=129, final=True, signal=signal.SIGHUP)
    cluster.peers[0].report(stop)
    cluster.run()
    assert [machine.hosts[0].signals[0][1] for machine in cluster.machines] == [signal.SIGHUP] * 2
    assert [cause(peers.failures()) for peers in cluster.peers] == [stop, stop]


def test_only_plain_data_is_taken_from_the_store():
    cluster = Cluster([Plan("waits"), FOR_EVER])
    text = base64.b64encode(pickle.dumps(os.getpid)).decode()
    with pytest.raises(pickle.UnpicklingError, match="getpid"):
        for look in range(20):
            cluster.records[1]["standstill"] = [1, look, text]
            cluster.run(until=look / 2 + 0.5, frozen=[1])
