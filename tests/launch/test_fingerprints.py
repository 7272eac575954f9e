"""Finding what has changed in a value, and making the same change in a copy."""

import collections
import copy
import dataclasses
import functools
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nbaccel._serialization import edits
from nbaccel._serialization.fingerprints import Reader, differences
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.magics._records import Recorder
from nbaccel.magics._sharing.delivery import VariableSender
from nbaccel.magics._sharing.tracking import Sharing
from nbaccel.magics._tasks.receiving import ForgetKernel


def take(value):
    return Reader().take(value)


def follow(before, ours, theirs):
    """Make in `theirs` what has happened to `ours`."""
    found = list(differences(before, take(ours)))
    for path, action in found:
        value = None if action == "remove" else copy.deepcopy(edits.look_up(ours, path))
        edits.apply(theirs, path, action, value) if path else edits.refill(theirs, value)
    return found


atoms = st.none() | st.booleans() | st.integers(0, 2) | st.floats() | st.text("ab", max_size=1)
keys = st.sampled_from("abcd")
trees = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(lambda fields: SimpleNamespace(**fields))
    ),
    max_leaves=8,
)


def containers(value):
    value = vars(value) if isinstance(value, SimpleNamespace) else value
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from containers(part)


def mutate(root, data):
    for _ in range(data.draw(st.integers(1, 4))):
        target = data.draw(st.sampled_from(list(containers(root))))
        is_dict = isinstance(target, dict)
        place = data.draw(keys if is_dict else st.integers(0, len(target)))
        if data.draw(st.booleans()):
            target.pop(place, None) if is_dict else target.__delitem__(slice(place, place + 1))
        if data.draw(st.booleans()):
            new = data.draw(trees)
            target.__setitem__(place, new) if is_dict else target.insert(place, new)


def spelled(value):
    """`repr`, but blind to the order of attributes."""
    if isinstance(value, SimpleNamespace):
        return "object", spelled(dict(sorted(vars(value).items())))
    if isinstance(value, dict):
        return [(key, spelled(part)) for key, part in value.items()], "dict"
    return (type(value), *map(spelled, value)) if isinstance(value, list | tuple) else repr(value)


@given(trees, trees, st.data())
def test_a_copy_follows_any_edits_and_keeps_its_own_to_other_parts(first, second, data):
    ours = [[first], [second]]
    theirs, before = copy.deepcopy(ours), take(ours)
    agreed = take(theirs)
    mutate(ours[0], data)
    mutate(theirs[1], data)
    expected, changed = spelled([ours[0], theirs[1]]), take(theirs)
    found = follow(before, ours, theirs)
    assert spelled(theirs) == expected
    assert not any(edits.touches(agreed, changed, path) for path, _ in found)
    for path, _ in found:
        agreed = edits.graft(agreed, take(theirs), path)
    assert all(path[0] == ("index", 1) for path, _ in differences(agreed, take(theirs), False))


@dataclasses.dataclass(slots=True)
class Slotted:
    k: int = 1
    j: int = 1


def test_a_dataclass_with_slots_is_merged_by_field():
    ours, theirs = Slotted(), Slotted(j=3)
    before, ours.k = take(ours), 2
    follow(before, ours, theirs)
    assert theirs == Slotted(2, 3)


def ring():
    nodes = [SimpleNamespace(k=1) for _ in range(9)]
    for node in nodes:
        node.others = list(nodes)
    return nodes


def frame():
    return pd.DataFrame({"a": [1, 2], "s": ["x", "y"], "c": pd.Categorical(["u", "v"])})


@pytest.mark.parametrize(
    ("make", "change", "look"),
    [
        (lambda: np.zeros((3, 4))[:, ::2], "v[2, 1] = 1", "v.tolist()"),
        (lambda: np.zeros((3, 4)).T, "v[2, 1] = 1", "v.tolist()"),
        (lambda: np.zeros((), "M8[s]"), "v[()] = 1", "v.tolist()"),
        (lambda: np.array([{}, 1]), "v[0]['k'] = 1", "v.tolist()"),
        (lambda: np.ma.array([1, 2], mask=[0, 0]), "v[0] = np.ma.masked", "v.tolist()"),
        (lambda: torch.zeros(2, 3).bfloat16().t(), "v.data[1, 1] = 1", "v.tolist()"),
        (lambda: torch.zeros(6)[::2], "v.data[2] = 1", "v.tolist()"),
        (lambda: torch.zeros(()), "v.numpy()[()] = 1", "v.item()"),
        (lambda: torch.zeros(2), "v.resize_(0)", "v.shape"),
        (lambda: torch.eye(2).to_sparse(), "v.mul_(2)", "v.to_dense().tolist()"),
        (lambda: torch.Generator(), "v.manual_seed(1)", "v.initial_seed()"),
        (lambda: np.random.default_rng(0), "v.random()", "v.bit_generator.state"),
        (lambda: nn.LSTM(2, 2), "v.bias_hh_l0.data.zero_()", "v.bias_hh_l0.tolist()"),
        (lambda: nn.BatchNorm1d(1), "v.double()", "v.weight.dtype, v.running_mean.dtype"),
        (lambda: nn.LazyLinear(2), "v(torch.ones(3))", "type(v), v.in_features"),
        (lambda: nn.Sequential(nn.ReLU()), "v.insert(0, nn.Tanh())", "repr(v)"),
        (frame, "v.loc[0, 's'] = 'z'", "v.to_dict()"),
        (frame, "v.loc[0, 'c'] = 'v'", "v.to_dict()"),
        (frame, "v.insert(0, 'first', 0); del v['a']", "list(v)"),
        (frame, "v.index = [5, 6]", "v.to_dict()"),
        (frame, "v.columns = list('xyz')", "list(v)"),
        (lambda: pd.Series([1, 2]), "v[0] = 5", "v.tolist()"),
        (lambda: collections.OrderedDict(a=1, b=2), "v.move_to_end('a')", "list(v)"),
        (lambda: collections.deque([1], 2), "v.append(2)", "list(v)"),
        (lambda: {(1, 2): {3}}, "v[1, 2].add(4)", "v"),
        (lambda: dict.fromkeys(range(5000), 0), "v[4000] = 1", "v"),
        (lambda: ["x" * 500], "v[0] = 'x' * 499 + 'y'", "v"),
        (lambda: functools.partial(dict, k=1), "v.keywords['k'] = 2", "v()"),
        (Slotted, "v.k = 2", "v.k"),
        (ring, "v[-1].k = 2", "v[0].others[-1].k"),
    ],
)
def test_a_change_is_found_in_every_kind_of_value(make, change, look):
    ours = [make()]
    theirs, before = pickle.loads(pickle.dumps(ours)), take(ours)
    assert follow(before, ours, theirs) == []
    old = copy.deepcopy(eval(look, {"v": ours[0]}))
    exec(change, {"v": ours[0], "np": np, "nn": nn, "torch": torch})
    follow(before, ours, theirs)
    assert eval(look, {"v": theirs[0]}) == eval(look, {"v": ours[0]}) != old


def test_a_square_array_differs_from_its_transpose():
    ours, theirs = ({"confusion": np.arange(4).reshape(2, 2)} for _ in range(2))
    before = take(ours)
    ours["confusion"] = ours["confusion"].T
    follow(before, ours, theirs)
    assert theirs["confusion"].tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("shares_files", [True, False])
def test_a_write_to_a_mapped_file_is_a_change_for_ranks_on_another_machine(tmp_path, shares_files):
    np.zeros(4).tofile(tmp_path / "table")
    table, shared = np.memmap(tmp_path / "table", float, "r+"), SharedObjects(shares_files)
    token, sender = shared.enter(table), VariableSender(Sharing({}, {}), shared, 1)
    before = sender.record([table])[token].fingerprint
    table[0] = 1
    assert any(differences(before, sender.record([table])[token].fingerprint)) != shares_files


@pytest.mark.parametrize("shares_files", [True, False])
def test_kept_ranks_still_know_where_they_are_when_another_kernel_attaches(shares_files):
    rank = SimpleNamespace(shared=SharedObjects(shares_files), kept={}, namespace={})
    ForgetKernel().run(rank)
    assert rank.shared.shares_files == shares_files


def test_a_tensor_whose_memory_has_been_freed_is_not_read():
    tensor = torch.ones(1 << 20)
    before = take(tensor)
    tensor.untyped_storage().resize_(0)
    assert [path for path, _ in differences(before, take(tensor))] == [(("data", None),)]


def test_a_trial_that_the_ranks_call_in_the_kernel_has_no_changes_to_send():
    trial = pytest.importorskip("optuna").create_study().ask()

    def record():
        return [Recorder(SharedObjects()).record(v).fingerprint.summary() for v in (trial, [trial])]

    before = record()
    trial.suggest_float("x", 0, 1)
    assert record() == before
