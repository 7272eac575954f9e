import itertools
import warnings
from collections import namedtuple
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from nbaccel import Accelerator, ConfigError, DataLoaderConfiguration
from tests.data.support import Rows, SizedStream, Stream
from tests.engine.support import any_ranks, on_ranks, several_ranks

Pair = namedtuple("Pair", "first second")


def gathered(accelerator, loader):
    return [i for batch in loader for i in accelerator.gather_for_metrics(batch)["id"].tolist()]


@any_ranks
@pytest.mark.parametrize("dataset", [Rows, Stream, SizedStream])
def test_each_sample_is_seen_once_and_in_order_in_every_setting(ranks, dataset):
    def run():
        warnings.simplefilter("error")
        for count, *switches in itertools.product((0, 1, 2, 7, 12), *[(False, True)] * 4):
            split, dispatch, even, drop_last = switches
            config = DataLoaderConfiguration(split, dispatch, even)
            accelerator = Accelerator(dataloader_config=config)
            given = DataLoader(dataset(count), 2 * ranks if split else 2, drop_last=drop_last)
            loader, seen, steps = accelerator.prepare(given), [], 0
            is_dropped = drop_last and not split and 2 <= count < 2 * ranks
            is_reader = accelerator.is_main_process or not dispatch
            with pytest.warns(match="no step") if is_dropped and is_reader else nullcontext():
                for batch in loader:
                    whole, steps = accelerator.gather_for_metrics(batch), steps + 1
                    assert whole["text"] == [f"t{index}" for index in whole["id"].tolist()]
                    seen += whole["x"][:, 1].tolist()
            expected = list(range(count - count % (2 * ranks) if drop_last else count))
            # A rank that has no batch in the last step cannot be told of it.
            if even or accelerator.is_main_process:
                assert seen == expected, (count, switches)
            assert dataset is Stream or steps == len(loader), (count, switches)

    with warnings.catch_warnings():
        on_ranks(ranks, run)


@several_ranks
def test_other_ways_to_batch(ranks):
    ragged = [[4], [0, 1, 2], [3, 5], [6, 7, 8, 9], [10]]

    def pad_to_longest(samples):
        longest = max(sample["id"] for sample in samples) + 1
        return {
            "id": torch.tensor([s["id"] for s in samples]),
            "x": torch.ones(len(samples), longest),
        }

    def run():
        accelerator = Accelerator()

        def seen(loader):
            batches = accelerator.prepare(loader)
            return [i for b in batches for i in accelerator.gather_for_metrics(b["id"]).tolist()]

        assert seen(DataLoader(Rows(11), batch_sampler=ragged)) == [*itertools.chain(*ragged)]
        batched = [{"id": torch.tensor(indices)} for indices in ragged]
        assert seen(DataLoader(batched, batch_size=None)) == [*itertools.chain(*ragged)]
        assert seen(DataLoader(Stream(7), 2, collate_fn=pad_to_longest)) == list(range(7))
        with_workers = DataLoader(SizedStream(10), 2, num_workers=2)
        assert seen(with_workers) == [0, 2, 1, 3, 4, 6, 5, 7, 8, 9]
        for count in (1, 7, 8, 12):
            sampler = DistributedSampler(Rows(count), ranks, accelerator.process_index, False)
            assert seen(DataLoader(Rows(count), 2, sampler=sampler)) == list(range(count))
        accelerator = Accelerator(split_batches=True)
        assert seen(DataLoader(batched, batch_size=None)) == [*itertools.chain(*ragged)]

    on_ranks(ranks, run)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_any_nesting_with_an_entry_for_each_sample_is_trimmed(size):
    def values(numbers):
        tensor = torch.tensor(numbers)
        return {
            "tuple": (tensor, tensor.double()[:, None]),
            "list": [tensor, tensor > 1],
            "named": Pair(np.array(numbers), tuple(map(str, numbers))),
            "texts": ([str(n) for n in numbers], [f"{n}!" for n in numbers]),
            "tokens": [[n] * (n % 3) for n in numbers],
            "records": [{"id": n} for n in numbers],
            "boxes": [torch.full((n + 4,), n) for n in numbers],
            "nothing": None,
        }

    def run():
        warnings.simplefilter("error")
        accelerator = Accelerator()
        loader = accelerator.prepare(DataLoader(range(7), size))
        return [accelerator.gather_for_metrics(values(batch.tolist())) for batch in loader]

    expected = [values(batch.tolist()) for batch in DataLoader(range(7), 2 * size)]
    assert [repr(result) for result in on_ranks(2, run)] == [repr(expected)] * 2


def test_it_says_when_it_cannot_trim():
    def run():
        accelerator = Accelerator()
        for batch in (loader := accelerator.prepare(DataLoader(range(5), 2))):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = accelerator.gather_for_metrics({"sum": batch.sum(), "each": batch})
            assert len(caught) == loader.end_of_dataloader
        assert "value['sum']" in str(caught[0].message)
        assert caught[0].filename == __file__
        return {name: value.tolist() for name, value in result.items()}

    assert on_ranks(2, run) == [{"sum": [4, 3], "each": [4]}] * 2


def test_values_kept_until_after_the_loop_are_put_in_order():
    def run():
        accelerator = Accelerator()
        batches = list(accelerator.prepare(DataLoader(Rows(11), 2)))
        numbers = torch.cat([batch["id"] for batch in batches])
        texts = [text for batch in batches for text in batch["text"]]
        numbers, texts = accelerator.gather_for_metrics((numbers, texts))
        return numbers.tolist(), texts, accelerator.gather_for_metrics(torch.ones(1)).tolist()

    assert on_ranks(3, run) == [([*range(11)], [f"t{n}" for n in range(11)], [1, 1, 1])] * 3


def test_an_inner_loop_does_not_disturb_the_outer_one():
    def run():
        accelerator = Accelerator()
        outer, inner = accelerator.prepare(DataLoader(Rows(5), 2), DataLoader(Rows(3), 1))
        seen = []
        for batch in outer:
            assert gathered(accelerator, inner) == [0, 1, 2]
            seen += accelerator.gather_for_metrics(list(batch["id"]), True)
        return torch.stack(seen).tolist()

    assert on_ranks(2, run) == [[0, 1, 2, 3, 4]] * 2


def test_ragged_samples_that_look_like_fields_on_one_rank_are_still_samples():
    def run():
        accelerator, lengths = Accelerator(), []
        for batch in accelerator.prepare(DataLoader(range(5), 1)):
            gathered = accelerator.gather_for_metrics({"tokens": [torch.ones(n) for n in batch]})
            lengths += map(len, gathered["tokens"])
        return lengths

    assert on_ranks(2, run) == [list(range(5))] * 2


def test_after_a_loop_it_trims_or_says_that_it_cannot():
    def run():
        accelerator = Accelerator()
        padded, even = accelerator.prepare(DataLoader(range(5), 2), DataLoader(range(8), 2))

        def gather(value):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = accelerator.gather_for_metrics(value)
            return len(caught) or result.tolist()

        assert gather(list(padded)) == 1
        assert gather(torch.cat(list(itertools.islice(padded, len(padded))))) == list(range(5))
        assert gather(torch.cat(list(even))) == list(range(8))
        earlier, _ = torch.cat(list(padded)), list(even)
        assert gather(earlier) == 1

    on_ranks(2, run)


def test_among_several_loaders_it_finds_the_right_one_or_is_told():
    def run():
        warnings.simplefilter("error")
        accelerator = Accelerator()
        given = DataLoader(range(8), 2), DataLoader(range(5), 2), DataLoader(range(11), 2)
        even, padded, longer = accelerator.prepare(*given)

        def gather(value, **options):
            return accelerator.gather_for_metrics(value, **options).tolist()

        for step, batch in enumerate(even):
            assert gather(torch.cat(list(padded))) == list(range(5))
            assert gather(batch) == list(range(4 * step, 4 * step + 4))
        first, second = torch.cat(list(padded)), torch.cat(list(longer))
        assert (gather(first), gather(second)) == (list(range(5)), list(range(11)))
        first, second = torch.cat(list(padded)), torch.cat(list(even))
        next(iter(padded))
        assert gather(first, loader=given[1]) == list(range(5))
        assert gather(second, loader=even) == list(range(8))
        pairs = zip(even, padded, strict=True)
        next(pairs)
        one, other = next(pairs)
        with pytest.warns(UserWarning, match="which loader value comes from.*`loader=`"):
            gather(one)
        assert (gather(one, loader=even), gather(other, loader=padded)) == ([4, 5, 6, 7], [4])
        with pytest.raises(ConfigError, match="prepared DataLoader, not a DataLoader"):
            gather(one, loader=DataLoader(range(8)))

    on_ranks(2, run)
