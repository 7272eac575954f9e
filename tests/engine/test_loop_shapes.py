"""Any loop gives what one process would, or warns. An ordinary one does not warn."""

import warnings

import pytest

from nbaccel._data import loops
from tests.engine.loop_shapes import READ_AHEAD, Alone, Ours, Shape, run
from tests.engine.support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def is_ambiguous(shape, ranks):
    """Whether the calls that nbaccel sees are also those of a loop that means something else."""
    (_, size), (_, other_size), (_, check_size) = shape.sizes
    main, second, check = shape.steps(ranks)
    batches = min(shape.stop or main, shape.length(ranks))
    gathered = {"batches": 1, "whole": check, "break": min(check, 2)}.get(shape.evaluation, 0)
    sizes = [size, other_size if shape.second else 0, check_size * gathered]
    return any(
        [
            shape.wrapper in READ_AHEAD or (gathered and shape.evaluation_wrapper in READ_AHEAD),
            # `zip` and `cycle` open a loader alike, and a bar hides that `zip` has opened one.
            shape.window > 1 and shape.second in ("cycle first", "zip in a bar") and second < main,
            # An epoch that is left after one update, or one batch, shows no scheduler's habit.
            shape.scheduler != "inside"
            and (batches == 1 or batches * shape.pieces < 2 * shape.window)
            and (batches < main or shape.wrapper in ("islice", "by hand") or shape.replays),
            # A metric has as many rows as another loader's batch or pass.
            shape.logs and (size in sizes[1:] or size == check_size or shape.replays),
            sizes[2] and sizes[2] in (*sizes[:2], size * main, other_size * second),
            shape.pieces > 1 and batches == 1 and shape.length(ranks) == 1,
        ]
    )


def outcomes(seeds, ranks):
    found = []
    for shape in (Shape.draw(seed, ranks) for seed in seeds):
        loops._thread.loops = loops.Loops()  # Earlier programs' loaders would be rivals.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "Detected call of")
            seen = run(shape, Ours(shape), ranks)
        found.append((seen, [str(each.message) for each in caught]))
    return found


def check(seeds, ranks):
    results = on_ranks(ranks, outcomes, seeds, ranks)
    silently_wrong, needlessly_warned, ordinary = [], [], 0
    for seed, *by_rank in zip(seeds, *results, strict=True):
        shape = Shape.draw(seed, ranks)
        expected = run(shape, Alone(shape, ranks), ranks)
        told = [message for _, messages in by_rank for message in messages]
        if any(seen != expected for seen, _ in by_rank) and not told:
            silently_wrong.append(shape)
        if not is_ambiguous(shape, ranks):
            ordinary += 1
            needlessly_warned += [(shape, message) for message in told[:1]]
    assert silently_wrong == []
    assert needlessly_warned == []
    assert ordinary > len(seeds) / 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loop_is_right_or_loud_and_an_ordinary_one_is_quiet(ranks):
    check(range(80), ranks)


@pytest.mark.integration
@pytest.mark.parametrize("ranks", [2, 3])
def test_so_are_more_loops(ranks):
    check(range(100 * ranks, 100 * ranks + 100), ranks)
