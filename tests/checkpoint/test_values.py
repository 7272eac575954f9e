"""Whatever a `state_dict()` returns comes back with the same types and the same bits."""

import dataclasses
import io
import itertools
import json
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nbaccel import CheckpointError
from nbaccel._checkpoint import reader, tensorfile, writer
from nbaccel._checkpoint.ranks import Ranks
from nbaccel._runtime.topology import Topology
from tests.checkpoint.support import assert_same

ALONE = Ranks(Topology(), lambda value: [value])
DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "complex128",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e4m3fnuz",
        "float8_e8m0fnu",
    ]
]


def round_trip(folder, value, trusted=False):
    """Through files, and through the JSON that holds a rank's own small state."""
    saving = writer.Save(folder, ALONE)
    saving.prepare(lambda _: writer.Sections({"common": value}, {"own": value}))
    saving.finish()
    reader.verify(folder, ALONE)
    saved = reader.NativeCheckpoint(folder, torch.device("cpu"), trusted=trusted)
    return saved.get("common"), saved.get("own")


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    size = int(np.prod(shape)) * dtype.itemsize
    data = torch.tensor(list(draw(st.binary(min_size=size, max_size=size))), dtype=torch.uint8)
    if not size:
        return torch.empty(shape, dtype=dtype)
    tensor = (data % 2 if dtype is torch.bool else data).view(dtype).view(shape)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


keys = st.none() | st.integers() | st.text(st.characters()) | st.binary() | st.tuples(st.integers())
leaves = (
    keys
    | st.booleans()
    | st.floats()
    | st.complex_numbers()
    | tensors()
    | st.sampled_from([*DTYPES, torch.device("cuda:1"), Path("a/b"), range(1, 9, 2)])
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    | st.sampled_from([np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("")])
    | st.sets(keys)
    | st.frozensets(keys)
    | st.lists(st.integers(0, 9)).map(Counter)
    | st.lists(st.integers(0, 9)).map(torch.Size)
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(deque)
        | st.dictionaries(keys | st.just("type"), inner)
        | st.dictionaries(keys, inner).map(OrderedDict)
    ),
    max_leaves=8,
)


@settings(max_examples=150)
@given(tree=trees)
def test_any_tree_comes_back_the_same(tmp_path_factory, tree):
    for copy in round_trip(tmp_path_factory.mktemp("tree"), tree):
        assert_same(copy, tree)


@pytest.mark.filterwarnings("ignore:.*([Ss]parse|quantize).*")
def test_unusual_tensors_come_back_the_same(tmp_path):
    dense = torch.arange(12.0).view(3, 4)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([0, 1, 2])
    tree = {
        "every dtype": [torch.ones(3).to(dtype) for dtype in DTYPES],
        "conjugate": torch.tensor([1 + 2j, 3j]).conj(),
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "expanded": torch.arange(3).expand(2, 3),
        "uncoalesced": torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,)),
        "compressed": [dense.to_sparse_csr(), dense.to_sparse_csc()],
        "quantized": torch.quantize_per_tensor(dense, 0.3, 2, torch.quint8),
        "by channel": torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
    }
    for copy in round_trip(tmp_path, tree):
        assert_same(copy, tree)
        assert not copy["uncoalesced"].is_coalesced()


def test_containers_keep_their_settings(tmp_path):
    copy, _ = round_trip(tmp_path, [deque([1], maxlen=3), defaultdict(list, a=[1])])
    assert (copy[0].maxlen, copy[1]["a"], copy[1]["new"]) == (3, [1], [])


def test_a_shared_tensor_is_stored_once_and_stays_shared(tmp_path):
    shared = torch.randn(100_000)
    for copy in round_trip(tmp_path, [shared, shared.detach(), shared[:5]]):
        assert copy[0] is copy[1]
        assert torch.equal(copy[2], shared[:5])
    (file,) = tmp_path.glob("*.safetensors")
    assert 400_020 < file.stat().st_size < 401_000


def test_memory_format_is_kept(tmp_path):
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert [copy.stride() for copy in round_trip(tmp_path, tensor)] == [tensor.stride()] * 2


def test_keys_that_print_alike_keep_their_own_tensors(tmp_path):
    tree = {1: torch.ones(1), "1": torch.zeros(1), "a/b": torch.ones(2), "a": {"b": torch.ones(3)}}
    assert_same(round_trip(tmp_path, tree)[0], tree)


@dataclasses.dataclass
class Toucher:
    """Makes a file when it is unpickled."""

    path: Path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_opened_only_on_request(tmp_path):
    value = {"odd": Toucher(tmp_path / "ran")}
    with pytest.warns(UserWarning, match=r"common/odd \(a Toucher\)"):
        with pytest.raises(CheckpointError, match=r"common/odd.*weights_only"):
            round_trip(tmp_path, value)
        assert not (tmp_path / "ran").exists()
        round_trip(tmp_path, value, trusted=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (threading.Lock(), "common/x/0 is a lock"),
        (torch.empty(1, device="meta"), "x/0 is on the meta"),
    ],
)
def test_what_cannot_be_saved_is_named_and_leaves_nothing(tmp_path, value, message):
    with pytest.raises(CheckpointError, match=message):
        round_trip(tmp_path, {"x": [value]})
    assert not list(tmp_path.iterdir())


def test_the_safetensors_library_reads_what_we_write():
    state = {
        str(dtype): torch.arange(5).to(dtype) for dtype in (torch.bool, torch.half, torch.long)
    }
    state |= {"scalar": torch.tensor(2.5), "turned": torch.randn(2, 3).T}
    file = io.BytesIO()
    file.writelines(tensorfile.chunks(state))
    loaded = safetensors.torch.load(file.getvalue())
    assert_same({key: loaded[key] for key in state}, state)


def test_the_json_is_strict(tmp_path):
    round_trip(tmp_path, [float("nan"), float("inf")])
    for path in tmp_path.glob("*.json"):
        assert json.loads(path.read_text(), parse_constant=pytest.fail)


@given(st.lists(st.integers(0, 30)), st.integers(1, 20))
def test_files_are_filled_in_order_up_to_the_limit(sizes, limit):
    runs = tensorfile.split(dict(enumerate(sizes)), limit)
    assert [name for run in runs for name in run] == list(range(len(sizes)))
    totals = [sum(sizes[name] for name in run) for run in runs]
    assert all(total <= limit or len(run) == 1 for total, run in zip(totals, runs, strict=True))
    assert all(a + b > limit for a, b in itertools.pairwise(totals))
