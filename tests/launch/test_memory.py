"""Laying tensors out in a file and building them again, wherever they lie in memory."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from nbaccel._ipc import descriptors
from nbaccel._serialization import memory

DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
# First byte, type, elements, step, and whether it is an array.
places = st.tuples(
    st.integers(0, 70), st.sampled_from(DTYPES), st.integers(1, 9), st.integers(1, 3), st.booleans()
)


def round_trip(views):
    file, layout = descriptors.anonymous_file(), memory.Layout(views, 3)
    for position, data in layout.contents():
        memory.write(file, data, position)
    reader = memory.Reader([file], layout.blocks, share=False)
    return [reader.build(window) for window in layout.windows]


@given(st.lists(places, min_size=1, max_size=4))
@example([(29, torch.int32, 4, 1, False)])  # as `from_pretrained` maps distilgpt2
def test_views_of_one_buffer_keep_their_values_at_any_address(chosen):
    buffer, views = bytearray(range(256)), []
    for offset, dtype, count, step, is_array in chosen:
        view = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)[::step]
        views.append(view.numpy() if is_array else view)
    for before, after in zip(views, round_trip(views), strict=True):
        assert type(after) is type(before)
        np.testing.assert_array_equal(after, before, strict=True)


def test_views_of_a_misaligned_tensor_stay_shared_and_become_aligned():
    whole = torch.frombuffer(bytearray(64), dtype=torch.float32, count=8, offset=1)
    whole, part = round_trip([whole, whole[2:]])
    part[0] = 5
    assert whole[2] == 5 and whole.data_ptr() % 4 == 0
