"""Scripts that find their own place after `load_state`, and places that cannot be found again."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from nbaccel import Accelerator, DataLoaderConfiguration
from tests.data.support import Rows, Stream, ids
from tests.engine.loop_shapes import prefetched

pytestmark = pytest.mark.filterwarnings("error")


def run(folder, save_at=None, skip=0, wrap=iter, **options):
    """The batches that two epochs train on. Without `save_at`, it resumes."""
    accelerator, trained = Accelerator(**options), []
    loader = accelerator.prepare(DataLoader(range(6)))
    if save_at is None:
        accelerator.load_state(folder)
    for epoch in range(2):
        for step, batch in enumerate(wrap(loader)):
            if epoch == 0 and step < skip:
                continue
            accelerator.backward(torch.ones((), requires_grad=True))
            trained.append(batch.item())
            if len(trained) == save_at:
                accelerator.save_state(folder)
    return trained


@pytest.mark.parametrize(("done", "lost"), [(1, 1), (2, 2), (4, 2)])
def test_skipping_by_hand_after_a_restored_position_is_warned_of(tmp_path, done, lost):
    run(tmp_path, save_at=done)
    with pytest.warns(UserWarning, match=f"{lost} of its batches.*RESTORE_LOADER_POS") as caught:
        run(tmp_path, skip=done)
    assert [each.filename for each in caught] == [__file__]


def test_a_loop_that_always_takes_two_batches_is_not_taken_for_one_that_skips(tmp_path):
    def second_of_each_pair(loader):
        return itertools.islice(loader, 1, None, 2)

    whole = run(tmp_path, save_at=1, wrap=second_of_each_pair)
    assert run(tmp_path, wrap=second_of_each_pair) == whole[1:]


def test_batches_that_a_prefetcher_held_at_the_save_are_said_to_be_missed(tmp_path):
    run(tmp_path, save_at=2, wrap=prefetched)
    with pytest.warns(UserWarning, match="as a prefetcher does.*will be missed"):
        assert run(tmp_path, wrap=prefetched)[:3] == [3, 4, 5]


@pytest.mark.parametrize("done", [2, 6])
def test_with_no_position_a_script_finds_its_own_place(tmp_path, monkeypatch, done):
    rest = run(tmp_path, save_at=done)[done:]
    assert run(tmp_path, skip=done, restore_loader_position=False) == rest
    monkeypatch.setenv("NBACCEL_RESTORE_LOADER_POSITION", "0")
    assert run(tmp_path, skip=done) == rest


def test_an_argument_or_a_stateful_loader_outranks_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("NBACCEL_RESTORE_LOADER_POSITION", "0")
    rest = run(tmp_path, save_at=2)[2:]
    stateful = DataLoaderConfiguration(use_stateful_dataloader=True)
    assert run(tmp_path, dataloader_config=stateful) == rest
    assert run(tmp_path, restore_loader_position=True) == rest


def saved_after_a_batch(loader):
    loader = Accelerator().prepare(loader)
    return next(loader.state_dict() for _ in loader)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("then", "now", "reason"),
    [
        ((Stream(16), 4, 2), (Stream(16), 2, 2), "changes with its workers"),
        ((Stream(16), 4, 0), (Stream(16), 4, 2), "changes with its workers"),
        ((Rows(16), 4, 0), (Rows(15), 4, 0), "had 16 samples, not 15"),
        ((Rows(16), 4, 0), (Rows(16), 3, 0), "4 samples are no whole number"),
    ],
)
def test_a_position_that_another_loader_cannot_find_is_warned_of(then, now, reason):
    first, second = (DataLoader(d, size, num_workers=workers) for d, size, workers in (then, now))
    state = saved_after_a_batch(first)
    with pytest.warns(UserWarning, match=f"{reason}.*missed or repeated"):
        Accelerator().prepare(second).load_state_dict(state)


def test_a_stream_without_workers_goes_on_at_another_batch_size():
    loader = Accelerator().prepare(DataLoader(Stream(8), 2))
    loader.load_state_dict(saved_after_a_batch(DataLoader(Stream(8), 4)))
    assert ids(loader) == [[4, 5], [6, 7]]


@pytest.mark.parametrize(("epoch", "first"), [(0, 1), (1, 0)])
def test_a_samplers_own_set_epoch_says_whether_the_saved_epoch_goes_on(epoch, first):
    def build():
        return DataLoader(Rows(6), 2, sampler=DistributedSampler(Rows(6), 1, 0))

    plain, loader = build(), Accelerator().prepare(build())
    loader.load_state_dict(saved_after_a_batch(build()))
    for each in plain, loader:
        each.sampler.set_epoch(epoch)
    assert ids(loader) == ids(plain)[first:]
