"""Large arguments that stay the same are not copied again, and are never stale."""

import os

import numpy as np
import pytest
import torch

from nbaccel._driver import calls
from nbaccel._serialization import memory, packing, tensor_cache, unpacking
from nbaccel._serialization.shared_objects import SharedObjects

MIB = 1 << 20


@pytest.fixture(autouse=True)
def small_values_count_as_large(monkeypatch):
    monkeypatch.setattr(tensor_cache, "_LEAST", 4 * MIB)


def sent(*args):
    """What a rank would get, and which files it would map."""
    payload = calls.pack(len, args, {}, SharedObjects(), 1).payload
    values, _ = unpacking.in_rank(payload, SharedObjects(), {}, torch.device("cpu"))
    return values[1], {os.fstat(file.fileno()).st_ino for file in payload.attachments}


@pytest.mark.parametrize(
    "write",
    [
        lambda tensor: tensor.numpy().put(-1, 7),
        lambda tensor: tensor.data[MIB // 2].fill_(7),
        lambda tensor: tensor.untyped_storage().__setitem__(0, 7),
    ],
)
def test_only_what_has_been_written_is_copied_again(write):
    steady, edited = np.arange(MIB), torch.zeros(MIB + 1)
    (_, before), files = sent(steady, edited)
    assert sent(steady, edited)[1] == files and len(files) == 2
    write(edited)
    (same, after), later = sent(steady, edited)
    assert len(files & later) == 1
    assert torch.equal(after, edited) and after.any() and not before.any()
    np.testing.assert_array_equal(same, steady)


def test_a_write_by_another_thread_during_the_copy_does_not_reach_a_later_launch(monkeypatch):
    (buffer, equal), write = torch.zeros(4 * MIB).chunk(2), memory.write

    def write_while_it_is_filled(file, data, position):
        if len(data) > 10_000:
            buffer.fill_(7)
        write(file, data, position)

    monkeypatch.setattr(memory, "write", write_while_it_is_filled)
    (_, twin), _ = sent(buffer, equal)
    [later], _ = sent(torch.zeros(2 * MIB))
    assert not twin.any() and not later.any()


def test_copies_make_way_for_a_launch_that_is_too_large_to_keep(monkeypatch):
    def available_memory():
        return 80 * MIB - sum(copy.size for copy in tensor_cache._copies.values())

    monkeypatch.setattr(tensor_cache, "available_memory", available_memory)
    monkeypatch.setattr(packing, "available_memory", available_memory)
    first = torch.ones(16 * MIB, dtype=torch.uint8)
    assert sent(first)[1]
    [copy], files = sent(torch.ones(70 * MIB, dtype=torch.uint8))
    assert copy.all() and not files


def test_equal_tensors_stay_apart_and_a_ranks_write_does_not_reach_the_next_launch():
    twins = torch.ones(MIB), torch.ones(MIB)
    (one, other), files = sent(*twins)
    one.zero_()
    (again, _), later = sent(*twins)
    assert other.all() and again.all() and files == later


def test_a_models_weights_share_a_file_that_a_small_launch_leaves():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(20)))
    [_], files = sent(model)
    sent(torch.ones(3))
    [copy], later = sent(model)
    assert len(files) == 1 and files == later
    torch.testing.assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [torch.ones, np.ones])
def test_a_copy_is_freed_with_the_memory_that_it_is_of(make):
    whole = make(2 * MIB)
    sent(whole[1:])
    assert len(tensor_cache._copies) == 1
    del whole
    assert not tensor_cache._copies


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(tensor_cache, "_copies", {})
    monkeypatch.setattr(tensor_cache, "available_memory", lambda: 400 * MIB)
    assert tensor_cache.choose_files([101 * MIB, 60 * MIB, 50 * MIB, 30 * MIB]) == [0, 1, 0, 2]
    assert tensor_cache.choose_files([5 * MIB] * 10 + [0]) == [1, 2, 3, 4, 5, 6, 7, 8, 8, 8, 0]
    first, second = torch.ones(MIB), torch.zeros(MIB)
    sent(first), sent(second)
    assert len(tensor_cache._copies) == 1


def test_copies_give_way_to_a_long_pickle_that_needs_their_memory(monkeypatch):
    sent(original := torch.ones(MIB))
    monkeypatch.setattr(packing._File, "_UNCHECKED", 0)
    monkeypatch.setattr(packing, "available_memory", lambda: 0 if tensor_cache._copies else 1 << 40)
    assert sent(text := "x" * MIB)[0] == (text,) and original.all()
