from itertools import chain, cycle, islice

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, TensorDataset

from nbaccel._data.metrics import kept_rows
from nbaccel._data.origins import Layout
from nbaccel._data.sharding import Batch, Rules, shard
from nbaccel._data.splitting import part_for
from tests.data.support import Rows, SizedStream


@st.composite
def cases(draw):
    ranks, split = draw(st.integers(1, 5)), draw(st.booleans())
    size = draw(st.integers(1, 4)) * (ranks if split else 1)
    rules = Rules(ranks, size, split, even=draw(st.booleans()), drop_last=draw(st.booleans()))
    return rules, BatchSampler(range(draw(st.integers(0, 45))), size, rules.drop_last)


def rounds_of(batches, rules, **options):
    return list(shard((Batch(batch, len(batch)) for batch in batches), rules, **options))


def batches_of(rounds, rank):
    return [shares[rank].batch.data for shares, _ in rounds if rank < len(shares)]


def real(rounds):
    shares = (share for each in rounds for share in each.shares)
    return [index for (data, size), padding in shares for index in data[: size - padding]]


@given(cases())
def test_without_their_padding_the_rounds_are_the_batches_of_one_process(case):
    rules, sampler = case
    whole = BatchSampler(sampler.sampler, rules.batch_size * rules.per_round, rules.drop_last)
    rounds = rounds_of(sampler, rules)
    assert [real([each]) for each in rounds] == list(whole)
    assert [each.last for each in rounds] == [n == len(whole) - 1 for n in range(len(whole))]
    for rank in range(rules.ranks):
        assert len(batches_of(rounds, rank)) == rules.steps(
            len(sampler), rank, len(sampler.sampler)
        )


@given(cases())
def test_each_rank_gets_what_accelerate_gives_it(case):
    rules, sampler = case
    rounds = rounds_of(sampler, rules)
    for rank in range(rules.ranks if rules.ranks > 1 else 0):
        theirs = BatchSamplerShard(sampler, rules.ranks, rank, rules.split, rules.even)
        assert batches_of(rounds, rank) == list(theirs)


@given(cases(), st.integers(0, 6))
def test_skipping_and_knowing_the_length_change_nothing_else(case, skip):
    rules, sampler = case
    expected = rounds_of(sampler, rules)[skip:]
    assert rounds_of(sampler, rules, skip=skip * rules.per_round) == expected
    assert rounds_of(sampler, rules, skip=skip * rules.per_round, length=len(sampler)) == expected


@given(st.lists(st.integers(1, 6), max_size=9), st.integers(1, 4), st.booleans())
def test_batches_of_any_sizes_are_dealt_evenly(sizes, ranks, split):
    indices = iter(range(sum(sizes)))
    rounds = rounds_of([list(islice(indices, size)) for size in sizes], Rules(ranks, split=split))
    assert real(rounds) == list(range(sum(sizes)))
    assert all(len(each.shares) == ranks for each in rounds)


@given(cases())
def test_the_rows_kept_from_a_whole_epoch_are_each_sample_once_in_order(case):
    rules, sampler = case
    rounds, ranks = rounds_of(sampler, rules), range(rules.ranks)
    shares = [[each.shares[rank] for each in rounds if rank < len(each.shares)] for rank in ranks]
    layouts = [Layout([(batch.size, padding) for batch, padding in own]) for own in shares]
    rows = [list(chain(*batches_of(rounds, rank))) for rank in ranks]
    joined, counts = list(chain(*rows)), [*map(len, rows)]
    assert [joined[row] for row in kept_rows(layouts, counts)] == list(range(len(real(rounds))))
    assert kept_rows(layouts, [count + 1 for count in counts]) is None


def test_an_endless_order_is_dealt_lazily():
    rounds = shard((Batch([index], 1) for index in cycle(range(3))), Rules(2, 1))
    assert real(islice(rounds, 2)) == [0, 1, 2, 0]


@given(st.lists(st.integers()), st.integers(1, 5))
def test_parts_join_into_the_whole_and_pad_to_one_length(items, ranks):
    parts = [part_for(items, rank, ranks) for rank in range(ranks)]
    assert list(chain(*parts)) == items
    assert len(parts[0]) - len(parts[-1]) <= 1
    for rank, part in enumerate(parts):
        missing = len(parts[0]) - len(part)
        assert part_for({"a": items}, rank, ranks, pad=True) == {"a": part + items[-1:] * missing}


class Files:
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return f"{index + 1}.png"


@pytest.mark.parametrize("dataset", [TensorDataset(torch.arange(7)), Rows(7), Files()])
def test_a_dataset_that_takes_one_index_at_a_time_is_split_by_samples(dataset):
    for rank, pad, indices in [
        (0, False, [0, 1, 2, 3]),
        (1, False, [4, 5, 6]),
        (1, True, [4, 5, 6, 6]),
    ]:
        part = part_for(dataset, rank, 2, pad)
        assert repr([part[i] for i in range(len(part))]) == repr([dataset[i] for i in indices])


def test_an_iterable_dataset_cannot_be_split():
    with pytest.raises(TypeError, match=r"map-style dataset .* not a SizedStream"):
        part_for(SizedStream(7), 0, 2)
