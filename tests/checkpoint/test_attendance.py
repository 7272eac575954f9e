"""Who is in a save, judged from what the ranks have posted."""

from dataclasses import replace

import pytest

from nbaccel._attendance.verdicts import Save, Status, Verdict, judge

MINE = Save(number=3, task=2, counts={"0": 5, "control": 2}, folder="last", lines=[1, 9])
LATER, EARLIER = {"0": 6, "control": 2}, {"0": 4, "control": 2}


def waiting(**changes):
    return Status(replace(MINE, number=1, **changes))


@pytest.mark.parametrize(
    ("status", "counts", "for_main", "for_another"),
    [
        (Status(), {}, "UNKNOWN", "UNKNOWN"),
        (Status(), EARLIER, "UNKNOWN", "UNKNOWN"),
        (Status(), MINE.counts, "UNKNOWN", "UNKNOWN"),
        (Status(), LATER, "ABSENT", "ABSENT"),
        (Status(), {"0": 4, "control": 3}, "ABSENT", "ABSENT"),
        (Status(), {**MINE.counts, "a group of others": 9}, "UNKNOWN", "UNKNOWN"),
        (Status(ended=1, failed=True), {}, "UNKNOWN", "UNKNOWN"),
        (Status(ended=2), {}, "ABSENT", "ABSENT"),
        (Status(ended=2, failed=True), LATER, "FAILED", "FAILED"),
        (waiting(), {}, "HERE", "HERE"),
        (waiting(lines=[1, 11]), {}, "HERE", "HERE"),
        (waiting(was_alone=True), {}, "HERE", "HERE"),
        (waiting(lines=[1, 11], was_alone=True), {}, "ABSENT", "UNKNOWN"),
        (waiting(folder="rank 1"), {}, "HERE", "HERE"),
        (waiting(folder="final", lines=[1, 11]), {}, "ABSENT", "UNKNOWN"),
        # On a GPU a rank runs ahead, through its next step and into the next save.
        (waiting(counts=LATER), {}, "ABSENT", "ABSENT"),
        (waiting(counts=EARLIER), {}, "UNKNOWN", "UNKNOWN"),
        (waiting(task=1), {}, "UNKNOWN", "UNKNOWN"),
    ],
)
def test_a_rank_is_given_up_only_once_it_has_gone_on(status, counts, for_main, for_another):
    status = Status.from_json(status.to_json())
    found = [judge(MINE, MINE.counts, status, counts, is_main) for is_main in (True, False)]
    assert found == [Verdict[for_main], Verdict[for_another]]
