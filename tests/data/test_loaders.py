import itertools
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from nbaccel import Accelerator, ConfigError, DataLoaderConfiguration, RankError, set_seed
from nbaccel._data import tensors
from nbaccel.data_loader import skip_first_batches
from nbaccel.utils import gather_object
from tests.data.support import Rows, Stream, ids
from tests.engine.support import on_ranks, several_ranks


class Shuffled:
    """A sampler of the user's own, which `shuffle` puts in order."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        self.shuffle(order := list(range(12)))
        return iter(order)


def epochs(accelerator, loader, count=2):
    loader = accelerator.prepare(loader)
    return [
        [i for batch in loader for i in accelerator.gather(batch["id"]).tolist()]
        for _ in range(count)
    ]


@several_ranks
def test_shuffling_agrees_across_ranks_and_changes_each_epoch(ranks):
    def run():
        set_seed(0, device_specific=True)
        accelerator = Accelerator()
        generator = torch.Generator().manual_seed(accelerator.process_index)
        settings = [
            {"shuffle": True},
            {"shuffle": True, "generator": generator},
            {"shuffle": True, "num_workers": 1, "persistent_workers": True},
            {"sampler": WeightedRandomSampler([1] * 12, 12, replacement=False)},
            {"sampler": Shuffled(random.shuffle)},
            {"sampler": Shuffled(np.random.default_rng().shuffle)},
        ]
        for options in settings:
            first, second, third = epochs(accelerator, DataLoader(Rows(12), 2, **options), 3)
            assert sorted(first) == sorted(second) == list(range(12)), options
            assert first != second != third, options
        assert len(set(gather_object([torch.rand(()).item()]))) == ranks

    on_ranks(ranks, run)


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_stream_that_shuffles_as_it_goes_agrees_across_ranks(dispatch):
    class Drawn(Stream):
        def __iter__(self):
            left = list(super().__iter__())
            while left:
                yield left.pop(random.randrange(len(left)))

    def run():
        set_seed(0, device_specific=True)
        config = DataLoaderConfiguration(dispatch_batches=dispatch)
        return epochs(Accelerator(dataloader_config=config), DataLoader(Drawn(12), 2))

    first, second = on_ranks(2, run)[0]
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_ranks_seeded_alike_keep_the_order_and_the_draws_of_one_process():
    def run():
        set_seed(5)
        return epochs(Accelerator(), DataLoader(Rows(12), 2, shuffle=True)), torch.rand(()).item()

    set_seed(5)
    loader = DataLoader(Rows(12), 4, shuffle=True)
    expected = [[*itertools.chain(*ids(loader))] for _ in range(2)], torch.rand(()).item()
    assert on_ranks(2, run) == [expected] * 2


def test_a_seedable_sampler_depends_only_on_its_seed_and_the_epoch():
    config = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=7)
    loader = Accelerator(dataloader_config=config).prepare(DataLoader(Rows(9), 9, shuffle=True))
    orders = [
        torch.randperm(9, generator=torch.Generator().manual_seed(s)).tolist() for s in (7, 8)
    ]
    assert ids(loader) + ids(loader) == orders
    loader.set_epoch(0)
    assert ids(loader) == orders[:1]


def test_a_distributed_sampler_is_not_sharded_twice_and_follows_the_epoch():
    def run():
        accelerator = Accelerator()
        samplers = [DistributedSampler(Rows(12), 2, accelerator.process_index) for _ in range(2)]
        plain, loader = (DataLoader(Rows(12), 2, sampler=sampler) for sampler in samplers)
        loader = accelerator.prepare(loader)
        for epoch, is_told in [(0, False), (1, False), (1, True), (7, True), (8, False)]:
            plain.sampler.set_epoch(epoch)
            if is_told:
                loader.sampler.set_epoch(epoch)
            assert ids(loader) == ids(plain)
        assert (len(loader), loader.total_batch_size) == (3, 4)

    on_ranks(2, run)


def test_a_dataset_is_told_each_epoch_once_as_it_begins():
    class Staged(Rows):
        def set_epoch(self, epoch):
            told.append(epoch)

    told, loader = [], Accelerator().prepare(DataLoader(Staged(2)))
    ids(loader)
    next(iter(loader))
    ids(loader)
    assert told == [0, 1, 2]


def test_only_rank_0_reads_a_dispatched_dataset():
    class Secret(Stream):
        def __iter__(self):
            assert Accelerator().is_main_process
            return super().__iter__()

    assert on_ranks(2, lambda: ids(Accelerator().prepare(DataLoader(Secret(5), 2)))) == [
        [[0, 1], [4, 0]],
        [[2, 3], [1, 2]],
    ]


def test_hugging_face_datasets():
    def run():
        import datasets

        accelerator = Accelerator()
        table = datasets.Dataset.from_dict({"id": list(range(12))})
        with accelerator.split_between_processes(table.select(range(3)), True) as part:
            assert list(part["id"]) == [[0, 1], [2, 2]][accelerator.process_index]
        streamed = table.to_iterable_dataset(3).shuffle(seed=0, buffer_size=4)
        loaders = DataLoader(table.with_format("torch"), 2, True), DataLoader(streamed, 2)
        return [epochs(accelerator, loader) for loader in loaders]

    for first, second in on_ranks(2, run)[0]:
        assert sorted(first) == sorted(second) == list(range(12))
        assert first != second


def test_what_cannot_be_divided_is_refused():
    def run():
        accelerator = Accelerator(split_batches=True)
        with pytest.raises(ConfigError, match="batch_size=3 equally among 2"):
            accelerator.prepare(DataLoader(Rows(6), 3))
        dataset = Rows(6 + accelerator.process_index)
        list(accelerator.prepare(DataLoader(dataset, 2, shuffle=True)))

    with pytest.raises(RankError, match="7 samples and rank 0's has 6"):
        on_ranks(2, run)


def test_a_prepared_loader_keeps_the_users_attributes_and_subclass():
    class Doubling(DataLoader):
        unit = "rows"

        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    loader = Accelerator().prepare(Doubling(range(3), 2))
    assert [batch.tolist() for batch in loader] == [[0, 2], [4]]
    assert (loader.unit, loader.batch_size, loader.total_dataset_length) == ("rows", 2, 3)
    loader.collate_fn = sum
    assert list(loader) == [2, 4]


def test_a_sized_loader_loads_no_batch_before_its_turn():
    loaded = []
    loader = Accelerator().prepare(DataLoader(range(3), collate_fn=loaded.extend))
    assert [len(loaded) for _ in loader] == [1, 2, 3]


@pytest.mark.parametrize("dataset", [Rows(7), Stream(7)])
def test_skipping_first_batches(dataset):
    plain = DataLoader(dataset, 2)
    for loader in plain, Accelerator().prepare(plain):
        rest = skip_first_batches(loader, 3)
        assert ids(rest) == ids(rest) == [[6]]
        assert isinstance(dataset, Stream) or len(rest) == 1
        assert ids(skip_first_batches(loader, 9)) == []
        assert ids(loader) == ids(plain)
    with pytest.raises(ConfigError, match="num_batches=-1"):
        skip_first_batches(plain, -1)


class Negated(TensorDataset):
    def __getitem__(self, index):
        return tuple(-part for part in super().__getitem__(index))


def test_indexing_whole_batches_changes_nothing():
    images = torch.randn(9, 3, 2, 2).to(memory_format=torch.channels_last)
    columns = images, torch.arange(9), torch.randn(2, 9).T
    whole = TensorDataset(*columns)
    quick = [whole, Subset(Subset(whole, [8, -2, 0, 3, 3]), [4, 0, 1]), Subset(whole, np.arange(5))]
    cases = [(DataLoader(dataset, 2, True), True) for dataset in quick]
    cases += [(DataLoader(Negated(*columns), 2), False), (DataLoader(whole, None), False)]
    cases += [(DataLoader(whole, 2, collate_fn=lambda rows: list(rows[0])), False)]
    for loader, is_quick in cases:
        assert tensors.suits(loader) == is_quick
        results = []
        for each in loader, Accelerator().prepare(loader):
            torch.manual_seed(0)
            results.append([*each, [torch.rand(1)]])
        torch.testing.assert_close(*results, rtol=0, atol=0, check_stride=True)
        assert type(results[0][0]) is type(results[1][0])


@pytest.mark.gpu
def test_batches_arrive_on_the_gpu_unchanged():
    accelerator, plain = Accelerator(), DataLoader(Rows(64), 5)
    for ours, theirs in zip(accelerator.prepare(plain), plain, strict=True):
        assert ours["x"].device == accelerator.device
        assert torch.equal(ours["x"].cpu(), theirs["x"])
        assert ours["text"] == theirs["text"]


class Refilling:
    """A batch sampler that has one list, and a budget of tokens."""

    batch_size = 64

    def __iter__(self):
        batch = []
        for batch[:] in [0, 1], [2, 3, 4], [5, 6], [7, 8, 9]:
            yield batch


def test_a_batch_sampler_may_reuse_its_list_and_count_tokens():
    def run(split):
        accelerator = Accelerator(split_batches=split)
        return ids(accelerator.prepare(DataLoader(Rows(10), batch_sampler=Refilling())))

    plain = ids(DataLoader(Rows(10), batch_sampler=Refilling()))
    assert run(False) == plain
    (first, left), (second, right) = on_ranks(2, lambda: (run(False), run(True)))
    assert (first, second) == (plain[::2], plain[1::2])
    assert [one + other for one, other in zip(left, right, strict=True)] == plain


class Dated:
    """A sampler whose one index is its epoch, of which it keeps no plain record."""

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.order = [epoch]

    def __iter__(self):
        return iter(self.order * 2)


@pytest.mark.parametrize("asked", [[5, 6, 7], [3, 3, 3], [0, 0, 0], [0, 1, 2]])
@pytest.mark.parametrize("habit", ["plain", "peeks before", "peeks after", "holds its iterator"])
@pytest.mark.parametrize("through_loader", [False, True])
def test_the_users_own_set_epoch_counts(asked, habit, through_loader):
    loader, seen = Accelerator().prepare(DataLoader(range(9), sampler=Dated())), []
    for epoch in asked:
        if habit == "peeks before":
            next(iter(loader))
        (loader if through_loader else loader.sampler).set_epoch(epoch=epoch)
        if habit == "peeks after":
            next(iter(loader))
        held = iter(loader)
        seen += [next(held).item(), next(held).item()][1:]
        if habit != "holds its iterator":
            del held
    assert seen == asked
    assert list(vars(pickle.loads(pickle.dumps(loader.sampler)))) == ["order"]


def test_a_sampler_and_a_dataset_each_keep_the_number_that_they_were_given():
    class Staged(Rows):
        def set_epoch(self, epoch):
            told.append(epoch)

    told, loader = [], Accelerator().prepare(DataLoader(Staged(9), sampler=Dated()))
    loader.sampler.set_epoch(7)
    loader.dataset.set_epoch(1)
    assert (ids(loader), told) == ([[7], [7]], [1])


def test_data_that_divides_itself_is_left_so_or_warned_of():
    def run():
        accelerator = Accelerator()
        rank = accelerator.process_index

        class Own:
            def __init__(self, **attributes):
                vars(self).update(attributes)

            def __iter__(self):
                return iter(range(rank, 8, 2))

        class OwnStream(Own, IterableDataset):
            pass

        class Asks(IterableDataset):
            def __init__(self, ask):
                self.ask = ask

            def __iter__(self):
                return iter(range(rank, 8, int(self.ask())))

        def outcome(dataset, **options):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                loader = accelerator.prepare(DataLoader(dataset, 2, **options))
                seen = sorted(i for batch in loader for i in accelerator.gather(batch).tolist())
            is_warned = any("divides them a second time" in str(each.message) for each in caught)
            return "warned" if is_warned else seen

        whole = list(range(8))
        assert outcome(whole, sampler=Own(rank=rank, world_size=2)) == whole
        assert outcome(OwnStream(rank=rank, num_replicas=2)) == whole
        assert outcome(whole, sampler=SubsetRandomSampler(whole)) == whole
        assert outcome(Asks(lambda: Accelerator().use_distributed)) != "warned"
        assert outcome(OwnStream(seed=rank, files=["a", "b"][:: 1 - 2 * rank])) != "warned"
        divided = [
            outcome(whole, sampler=Own()),
            outcome(range(200), sampler=SubsetRandomSampler(range(rank, 160, 2))),
            outcome(OwnStream(shard=rank)),
            outcome(OwnStream(files=["a", "b"][rank::2])),
            outcome(Asks(lambda: accelerator.num_processes)),
            outcome(Asks(torch.distributed.get_world_size)),
            outcome(Asks(lambda: os.getenv("WORLD_SIZE"))),
        ]
        if rank == 0:
            assert divided == ["warned"] * len(divided)
        warnings.filterwarnings("error", ".*divides them")  # For the worker, which inherits it.
        loader = DataLoader(Asks(torch.distributed.get_world_size), 2, num_workers=1)
        list(accelerator.prepare(loader))

    with pytest.raises(RankError, match=r"(?s)worker process 0.*asks how many ranks"):
        on_ranks(2, run)


def test_a_dataset_may_fill_one_buffer_again_and_again():
    class Refills(IterableDataset):
        def __iter__(self):
            batch = {"tensor": torch.empty(1), "array": np.empty(1), "list": [None]}
            for number in range(4):
                for field in batch.values():
                    field[0] = number
                yield batch

    def run(dispatch):
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(False, dispatch))
        loaders = [DataLoader(Refills(), None, collate_fn=each) for each in (None, lambda b: b)]
        return [
            [[int(field[0]) for field in batch.values()] for batch in accelerator.prepare(loader)]
            for loader in loaders
        ]

    expected = [[number] * 3 for number in range(4)]
    assert run(None) == [expected] * 2
    for rank, results in enumerate(on_ranks(2, lambda: run(True) + run(False))):
        assert results == [expected[rank::2]] * 4


class Holds(torch.utils.data.Dataset):
    def __init__(self, held):
        self.held = held

    def __len__(self):
        return len(self.held)

    def __getitem__(self, index):
        return index


def test_datasets_that_differ_between_ranks_are_warned_of():
    def run():
        import pandas as pd

        rank, names = Accelerator().process_index, [f"{n}.png" for n in range(8)]

        def warned(dataset, shuffle=False):
            accelerator = Accelerator()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                loader = accelerator.prepare(DataLoader(dataset, 2, shuffle))
                list(loader) if shuffle else accelerator.prepare(torch.nn.Linear(1, 1))
            return [str(each.message).split(". ")[0].split(" in ")[1] for each in caught]

        torch.manual_seed(rank)
        assert warned(TensorDataset(torch.randn(8))) == []
        assert warned(Holds([(f"/disk{rank}/{n}", random.random()) for n in names]), True) == []
        assert warned(Holds(pd.DataFrame({"file": names, "noise": rank}))) == []
        assert warned(range(4 + rank)) == ["length"]
        assert warned(names[rank::2]) == ["first samples"]
        assert warned(Holds([{"file": n} for n in names][rank::2]), True) == ["Holds.held"]
        assert warned(Holds(pd.DataFrame({"x": range(8)})[rank::2])) == ["Holds.held"]
        assert warned(TensorDataset(torch.ones(8).chunk(2)[rank])) == ["TensorDataset.tensors"]
        assert warned(torch.utils.data.random_split(range(99), [90, 9])[0]) == ["Subset.indices"]

    on_ranks(2, run)
