"""A run that is saved, ended and resumed gives the very bits of one that never stopped."""

import itertools
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from nbaccel import Accelerator, DataLoaderConfiguration, set_seed
from nbaccel._engine.strategy import Strategy
from tests.checkpoint.support import Box, network
from tests.data.support import Rows, Stream, ids
from tests.engine.support import on_ranks, samples, sgd, weights

pytestmark = pytest.mark.filterwarnings("ignore:This pass is empty")

COUNT = 23
X = samples(COUNT)[0]


def augmented(index):
    return [X[index] + torch.rand(()) + random.random() + np.random.rand()]


class Noisy(Dataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return [augmented(index)[0] + (self.generator.random() if self.generator else 0)]


def without_generator():
    dataset = Noisy()
    dataset.generator = None
    return dataset


class Lottery:
    """Draws each index when it is asked for, from the generator that dropout uses too."""

    def __iter__(self):
        left = list(range(COUNT))
        while left:
            yield left.pop(int(torch.randint(len(left), ())))


class NoisyStream(IterableDataset):
    def __iter__(self):
        return map(augmented, Lottery())


@dataclass
class Job:
    loader: object
    options: dict = field(default_factory=dict)
    skips_too: bool = False

    def run(self, folder, save_at=(), resume=False):
        accelerator = Accelerator(**self.options)
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, scheduler, self.loader()
        )
        accelerator.register_for_checkpointing(place := Box((0, 0)))
        set_seed(99 if resume else 0, device_specific=True)
        if resume:
            accelerator.load_state(folder / str(resume))
        first_epoch, done = place.value
        for epoch in range(first_epoch, 3):
            batches = accelerator.skip_first_batches(loader, done) if self.skips_too else loader
            for (x,) in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(x * torch.rand(())).square().mean(), weight=len(x))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                place.value = epoch, (done := done + 1)
                if place.value in save_at or (loader.end_of_dataloader and (epoch, -1) in save_at):
                    name = place.value if place.value in save_at else (epoch, -1)
                    accelerator.save_state(folder / str(name))
            place.value = epoch + 1, (done := 0)
            if place.value in save_at:
                accelerator.save_state(folder / str(place.value))
        return weights(model)


def shuffled(**options):
    return DataLoader(Noisy(), 2, shuffle=True, **options)


JOBS = {
    "shuffled": Job(shuffled),
    "ported": Job(shuffled, skips_too=True),
    "own generator": Job(lambda: shuffled(generator=torch.Generator().manual_seed(1))),
    "own sampler": Job(lambda: DataLoader(Noisy(), 2, sampler=Lottery())),
    "tensors": Job(lambda: DataLoader(TensorDataset(X), 2, shuffle=True)),
    "stream": Job(lambda: DataLoader(NoisyStream(), 2)),
    "stream on each rank": Job(
        lambda: DataLoader(NoisyStream(), 2),
        {"dataloader_config": DataLoaderConfiguration(dispatch_batches=False)},
    ),
    "half a window": Job(shuffled, {"gradient_accumulation_steps": 3, "mixed_precision": "fp16"}),
    "workers": Job(lambda: shuffled(num_workers=1)),
    "stream in workers": Job(lambda: DataLoader(NoisyStream(), 4, num_workers=2)),
    "persistent workers": Job(
        lambda: DataLoader(without_generator(), 2, True, num_workers=2, persistent_workers=True)
    ),
}
PLACES = (0, 1), (1, 2), (1, -1), (2, 0)


def assert_resumes_exactly(ranks, jobs, folder, places=PLACES):
    def whole():
        return {name: JOBS[name].run(folder / name, save_at=places) for name in jobs}

    def resumed():
        pairs = itertools.product(jobs, places)
        return {(name, at): JOBS[name].run(folder / name, resume=at) for name, at in pairs}

    for expected, results in zip(on_ranks(ranks, whole), on_ranks(ranks, resumed), strict=True):
        assert [key for key in results if not torch.equal(results[key], expected[key[0]])] == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_resuming_is_exact_at_any_place_with_any_loader(ranks, tmp_path):
    assert_resumes_exactly(ranks, [name for name in JOBS if "workers" not in name], tmp_path)


def test_resuming_is_exact_with_workers(tmp_path):
    assert_resumes_exactly(2, [name for name in JOBS if "workers" in name], tmp_path, [(1, 2)])


def test_resuming_is_exact_on_three_ranks_where_the_order_of_a_sum_matters(tmp_path):
    assert_resumes_exactly(3, ["shuffled", "half a window"], tmp_path)


@pytest.mark.parametrize(("window", "set_to_none"), [(2, True), (1, False)])
def test_it_is_so_whatever_holds_the_gradients_at_the_save(tmp_path, window, set_to_none):
    def run(first):
        accelerator, model = Accelerator(gradient_accumulation_steps=window), network()
        model, optimizer = accelerator.prepare(model, sgd(model))
        if first:
            accelerator.load_state(tmp_path)
        for step in range(first, 8):
            with accelerator.accumulate(model):
                accelerator.backward(model(X[step + accelerator.process_index :]).square().mean())
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            if step == 4:
                accelerator.save_state(tmp_path)
        return [optimizer.state[p]["momentum_buffer"].tolist() for p in model.parameters()]

    assert on_ranks(3, run, 0) == on_ranks(3, run, 5)


def test_resuming_is_exact_when_batches_are_fetched_ahead_as_for_a_gpu(tmp_path, monkeypatch):
    def feed(self, batches, non_blocking):
        return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))

    monkeypatch.setattr(Strategy, "feed", feed)
    assert_resumes_exactly(1, ["shuffled", "stream", "own sampler"], tmp_path)


@pytest.mark.gpu
def test_resuming_is_exact_on_a_gpu(tmp_path):
    assert on_ranks(1, lambda: Accelerator().device.type) == ["cuda"]
    assert_resumes_exactly(1, ["shuffled", "stream", "half a window"], tmp_path)


def test_a_resumed_run_can_be_saved_and_resumed_again(tmp_path):
    for name in "shuffled", "stream":
        job = JOBS[name]
        expected = job.run(tmp_path, save_at=[(1, 2)])
        job.run(tmp_path, save_at=[(1, 5)], resume=(1, 2))
        assert torch.equal(job.run(tmp_path, resume=(1, 5)), expected)


@pytest.mark.parametrize("dataset", [Rows(24), Stream(24)])
def test_another_number_of_ranks_goes_on_with_the_samples_that_are_left(dataset, tmp_path):
    def build():
        accelerator = Accelerator()
        size = 6 // accelerator.num_processes
        model = network(accelerator.num_processes)
        loader = DataLoader(dataset, size, shuffle=isinstance(dataset, Rows))
        return accelerator, *accelerator.prepare(model, loader)

    def save():
        accelerator, model, loader = build()
        seen = []
        for batch in loader:
            if not seen:
                accelerator.save_state(tmp_path)
            seen += accelerator.gather(batch["id"]).tolist()
        return seen[6:], weights(model).tolist()

    def load():
        accelerator, model, loader = build()
        accelerator.load_state(tmp_path)
        seen = [i for batch in loader for i in accelerator.gather(batch["id"]).tolist()]
        assert len(ids(loader)) == 4
        return seen, weights(model).tolist()

    expected = on_ranks(2, save)[0]
    assert on_ranks(1, load) + on_ranks(3, load) == [expected] * 4


def test_a_training_loop_that_was_left_is_resumed_and_a_glance_at_other_data_is_not(tmp_path):
    def build():
        accelerator = Accelerator()
        return accelerator, *accelerator.prepare(DataLoader(Rows(3)), DataLoader(Rows(2)))

    accelerator, train, check = build()
    for _ in train:
        accelerator.backward(torch.ones((), requires_grad=True))
        break
    next(iter(check))
    accelerator.save_state(tmp_path)
    assert ids(train) == [[0], [1], [2]]
    accelerator, train, check = build()
    accelerator.load_state(tmp_path)
    assert (ids(train), ids(train), ids(check)) == ([[1], [2]], [[0], [1], [2]], [[0], [1]])


@pytest.mark.parametrize(("skip", "expected"), [(None, []), (2, []), (1, [[1]]), (0, [[0], [1]])])
def test_after_a_save_at_the_last_batch_skipping_says_which_epoch_is_meant(skip, expected):
    first, second = Accelerator().prepare(DataLoader(Rows(2)), DataLoader(Rows(2)))
    states = [first.state_dict() for _ in first]
    second.load_state_dict(states[-1])
    assert (
        ids(second if skip is None else Accelerator().skip_first_batches(second, skip)) == expected
    )


def two_loaders():
    accelerator = Accelerator()
    return accelerator, *accelerator.prepare(DataLoader(Rows(3)), DataLoader(Rows(3)))


def train_on(accelerator, batches):
    for _ in batches:
        accelerator.backward(torch.ones((), requires_grad=True))


@pytest.mark.parametrize("looks", [1, 2])
def test_a_look_at_some_batches_before_training_moves_no_loader(looks, tmp_path):
    accelerator, train, check = two_loaders()
    list(itertools.islice(check, looks))
    train_on(accelerator, itertools.islice(train, 1))
    accelerator.save_state(tmp_path)
    accelerator, train, check = two_loaders()
    accelerator.load_state(tmp_path)
    next(iter(train))
    accelerator.load_state(accelerator.save_state(tmp_path))
    next(kept := iter(train))
    whole = ids(DataLoader(Rows(3)))
    assert (ids(train), ids(train), ids(check)) == (whole[1:], whole, whole)
    kept.close()


@pytest.mark.parametrize("steps", [2, 3])
def test_set_epoch_says_whether_a_loop_that_was_left_goes_on(steps, tmp_path):
    accelerator, train, _ = two_loaders()
    train_on(accelerator, itertools.islice(train, steps))
    accelerator.save_state(tmp_path)
    whole = ids(DataLoader(Rows(3)))
    accelerator.load_state(tmp_path)
    train.set_epoch(1)
    assert ids(train) == whole
    accelerator.load_state(tmp_path)
    train.set_epoch(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert ids(train) == whole[steps:]


def test_an_empty_resumed_pass_is_warned_of(tmp_path):
    accelerator, train, _ = two_loaders()
    train_on(accelerator, zip(range(len(train)), train, strict=False))
    accelerator.load_state(accelerator.save_state(tmp_path))
    with pytest.warns(UserWarning, match="last batch of epoch 0.*set_epoch"):
        assert ids(train) == []
