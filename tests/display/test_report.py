"""`report()`, on runs whose bottleneck is planted."""

import time

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import nbaccel
from nbaccel import Accelerator, notebook_launcher
from nbaccel._timing import report
from nbaccel._timing.stopwatch import Timing

STEPS, PAUSE = 12, 0.08


def train(slow, is_prepared=True):
    """Gives the seconds that this rank has slept."""
    accelerator, slept = Accelerator(), []

    def dawdle(place):
        if (place, accelerator.process_index) in slow:
            start = time.perf_counter()
            time.sleep(PAUSE)
            slept.append(time.perf_counter() - start)

    def collate(rows):
        dawdle("loader")
        return torch.stack(rows)

    model = nn.Linear(4, 1)
    loader = DataLoader(torch.ones(STEPS * 3 * (1 + is_prepared), 4), 3, collate_fn=collate)
    if is_prepared:
        model, loader = accelerator.prepare(model, loader)
    else:
        accelerator.wait_for_everyone()
        model = DistributedDataParallel(model)
    for x in loader:
        dawdle("step")
        model(x).sum().backward()
    return sum(slept)


@pytest.mark.parametrize("is_prepared", [True, False])
def test_a_slow_loader_is_named_and_its_time_is_the_time_slept(is_prepared):
    slow = [("loader", 0), ("loader", 1)]
    slept = notebook_launcher(train, (slow, is_prepared), 2, results="all")
    found = nbaccel.report()
    assert found.advice.startswith("Loading data") and "rank" not in found.advice
    for row in found.ranks:
        assert row.loading * row.seconds >= slept[row.rank]
        assert row.loading + row.computing + row.waiting == pytest.approx(1)
        assert row.samples_per_second * row.seconds == pytest.approx(STEPS * 3)
        assert 2**26 < row.peak_memory < 2**33


@pytest.mark.parametrize("is_prepared", [True, False])
def test_a_slow_rank_is_named_and_the_other_is_seen_to_wait(is_prepared):
    notebook_launcher(train, ([("step", 1)], is_prepared), 2)
    quick, slow = (found := nbaccel.report()).ranks
    assert found.advice.startswith("The bottleneck is rank 1")
    assert quick.waiting > quick.computing and slow.computing > slow.waiting


def test_a_background_run_has_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("NBACCEL_RUNS_DIR", str(tmp_path))
    notebook_launcher(int, (), 1)
    (run := notebook_launcher(train, ([("loader", 1)],), 2, background=True)).result()
    assert "on rank 1, and the others wait" in run.report().advice
    assert len(nbaccel.report().ranks) == 1 and run.output() == ""


def test_each_cell_has_its_own(kernel):
    kernel.run("%%distributed -n 2\ntime.sleep(accelerator.process_index); dist.barrier()")
    assert "The bottleneck is rank 1" in kernel.run("nbaccel.report()").displays[0]["text/html"]
    kernel.run("%%distributed --ranks 1\nx = 1")
    kernel.run("%nbaccel pull x --rank 1")
    assert kernel.value("[row.rank for row in nbaccel.report().ranks]") == [1]


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ([(1, 8, 1), (1, 8.5, 0.5)], "Computing takes 80%"),
        ([(0, 6, 4), (0, 6.5, 3.5)], "every rank waits for 35%"),
        ([(3, 3, 4), (3, 7, 0), (3, 4, 3)], "rank 1: the others wait for it for up to 40%"),
        ([(5, 5, 0), (0, 5, 5)], "takes 50% of the time on rank 0,"),
        ([(0.1, 0.1, 0)], "too short"),
        ([(0, 10, 0), (0, 2, 0)], "Computing takes 100%"),
    ],
)
def test_the_largest_loss_is_the_bottleneck(seconds, words):
    timings = {rank: Timing(*each, None, 1, "cpu") for rank, each in enumerate(seconds)}
    assert words in repr(report.of(timings))


def test_waits_that_cannot_be_seen_are_not_called_computing_without_a_word():
    advice = report.of(dict.fromkeys((0, 1), Timing(0, 9, 0, None, 1, "cuda", True))).advice
    assert "cannot be seen" in advice and "little is lost" not in advice
