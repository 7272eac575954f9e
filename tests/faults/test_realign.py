"""Which replica the others take after a failure."""

import pytest

from nbaccel._runtime.realign import ReplicaState, Sources, choose

KEY = ((0, 1, 2), 0, 1)


def at(steps, state="sound"):
    return ReplicaState(steps, 0, str(steps), state != "sound", state != "damaged")


@pytest.mark.parametrize(
    ("replicas", "expected"),
    [
        ([at(3), at(3), at(3)], {}),
        ([at(3), at(4), at(4)], {KEY: Sources(1, 1)}),
        ([at(5, "damaged"), at(5, "damaged"), at(3)], {KEY: Sources(2, 2)}),
        ([at(4, "aborted"), at(4), at(3)], {KEY: Sources(1, 1)}),
        ([at(5, "damaged"), at(4, "aborted"), at(3)], {KEY: Sources(1, 2)}),
        ([at(5, "damaged"), at(4, "aborted"), at(4, "aborted")], {KEY: Sources(1, 0)}),
        ([at(4, "aborted")] * 3, {KEY: Sources(0, 0)}),
        ([at(4, "damaged")] * 3, {KEY: None}),
    ],
)
def test_the_furthest_replica_whose_collectives_completed_is_taken(replicas, expected):
    assert choose({rank: {KEY: each} for rank, each in enumerate(replicas)}) == expected
