"""A tensor cut one way can be put together another."""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from nbaccel._strategies import shards


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_flat_ranges_saved_by_some_ranks_fill_those_of_others(shape, data):
    whole = torch.arange(torch.Size(shape).numel())

    def ranges():
        cuts = data.draw(st.lists(st.integers(0, len(whole)), max_size=4))
        return itertools.pairwise(sorted([0, *cuts, len(whole)]))

    saved = [shards.of_flat_range(shape, start, whole[start:stop]) for start, stop in ranges()]
    assert all(len(part.blocks) <= max(1, 2 * len(shape) - 1) for part in saved)
    stored = shards.Stored(tuple(shape), whole.dtype, sum((part.blocks for part in saved), ()))
    assert torch.equal(stored.read(), whole.view(shape))
    for start, stop in ranges():
        mine = torch.full((stop - start,), -1)
        stored.fill(shards.of_flat_range(shape, start, mine))
        assert torch.equal(mine, whole[start:stop])
