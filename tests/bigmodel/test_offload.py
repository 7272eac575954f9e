import copy
import gc
import importlib
import pickle
import subprocess
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from nbaccel import (
    Accelerator,
    CheckpointError,
    ConfigError,
    cpu_offload,
    disk_offload,
    dispatch_model,
    load_checkpoint_and_dispatch,
)
from nbaccel._bigmodel import fetching
from nbaccel._bigmodel.fetching import Announce, Fetcher
from nbaccel._bigmodel.streaming import StreamedTensor
from tests.bigmodel.support import IDS, empty, save, seeded

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")


@pytest.fixture
def streamed(file):
    """A model whose weights all have to be fetched, since the file holds another type."""
    model = load_checkpoint_and_dispatch(empty(), file, "disk", dtype=torch.float64)
    assert isinstance(model.scale, StreamedTensor)
    return model


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.split()[-1]
    raise AssertionError("the tensor is in no mapping")


@on_linux
def test_weights_on_the_disk_are_the_checkpoint_itself(file):
    before = file.read_bytes()
    model = load_checkpoint_and_dispatch(empty(), file, {"": "cpu", "blocks": "disk"})
    assert file_behind(model.blocks[0].up.weight) == str(file)
    assert file_behind(model.embed.weight) != str(file)
    model.blocks[0].up.weight.data.zero_()
    assert file.read_bytes() == before


def test_disk_offload_cleans_up_after_itself(resident, tmp_path):
    models = [disk_offload(seeded(), tmp_path), disk_offload(seeded(depth=1), tmp_path)]
    assert models[0].hf_device_map == {"": "disk"}
    assert torch.equal(models[0](IDS), resident(IDS))
    assert any(tmp_path.iterdir())
    del models
    gc.collect()
    assert not any(tmp_path.iterdir())
    with pytest.raises(ConfigError, match="offload_dir"):
        dispatch_model(resident, {"": "disk"})


def test_cpu_offload_runs_on_another_device_from_a_state_dict(other):
    def build():  # That device cannot take a view of a weight, as a linear layer does.
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3))

    reference, images = seeded(build), torch.rand(2, 3, 8, 8)
    model = cpu_offload(empty(build), other, state_dict=reference.state_dict())
    assert isinstance(model[0].weight, StreamedTensor)
    assert model[0].weight.device == other
    with torch.no_grad():
        torch.testing.assert_close(model(images), reference(images))


def test_a_model_can_be_placed_again(resident, streamed, tmp_path):
    expected = resident.double()(IDS)
    for device_map in ({"": "disk", "head": "cpu"}, {"": "cpu"}, {"": "disk"}, {"": "cpu"}):
        dispatch_model(streamed, device_map, offload_dir=tmp_path)
        assert torch.equal(streamed(IDS), expected)
    assert all(type(p) is nn.Parameter for p in streamed.parameters())
    assert not any(module._forward_pre_hooks for module in streamed.modules())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        lambda: nn.LSTM(16, 16, 2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 4, 3)),
    ],
    ids=["attention", "lstm", "weight norm"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_layers_that_read_weights_in_unusual_ways(tmp_path, build, dtype):
    reference, x = seeded(build), torch.rand(2, 5, 16, dtype=dtype)
    file = save(reference, tmp_path / "w.safetensors")
    model = load_checkpoint_and_dispatch(empty(build), file, "disk", dtype=dtype)
    with torch.no_grad():
        torch.testing.assert_close(model(x), reference.to(dtype)(x), rtol=0, atol=0)


def test_gradients_pass_through_offloaded_weights_without_keeping_them(resident, streamed):
    saved = []
    for model in (resident.double(), streamed):
        model.requires_grad_(False).scale.requires_grad_()
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            model(IDS).square().sum().backward()
    assert torch.equal(streamed.scale.grad, resident.scale.grad)
    matrices = [tensor for tensor in saved if tensor.shape in ((32, 64), (64, 32))]
    assert [type(matrix) for matrix in matrices] == [StreamedTensor] * 8


def test_an_update_to_a_fetched_weight_is_refused_and_not_lost(streamed):
    streamed(IDS).sum().backward()
    for foreach in (False, True):
        with pytest.raises(ConfigError, match="scale is offloaded"):
            torch.optim.SGD(streamed.parameters(), lr=1, foreach=foreach).step()
    with pytest.raises(ConfigError, match="scale is offloaded"):
        streamed.scale.data[0] = 1


def test_an_offloaded_model_can_be_saved_copied_and_read(resident, file, streamed, tmp_path):
    save_file(streamed.blocks.state_dict(), tmp_path / "again.safetensors")
    torch.testing.assert_close(
        load_file(tmp_path / "again.safetensors"), resident.blocks.state_dict()
    )
    mapped = load_checkpoint_and_dispatch(empty(), file, "disk")
    for model in (mapped, streamed):
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(clone(IDS), model(IDS))
            assert clone.head.weight is clone.embed.weight
            assert type(clone.scale) is nn.Parameter
    assert streamed.scale[3:5].tolist() == resident.scale[3:5].tolist()
    assert "offloaded_to='disk'" in repr(streamed.scale)


def test_converting_a_fetched_weight_is_refused_and_not_lost(resident, streamed):
    with pytest.raises(ConfigError, match="offloaded, so it cannot be converted"):
        streamed.float()
    assert torch.equal(streamed.double().cpu()(IDS), resident.double()(IDS))


@on_linux
def test_load_state_leaves_offloaded_weights_where_they_are(resident, file, tmp_path):
    def private_bytes():
        maps = psutil.Process().memory_maps()
        return sum(each.anonymous for each in maps if each.path == str(file))

    for dtype in (torch.float32, torch.float64):
        places = {"": "cpu", "blocks": "disk"}
        model = load_checkpoint_and_dispatch(empty(), file, places, dtype=dtype)
        accelerator = Accelerator(cpu=True)
        accelerator.prepare(model.requires_grad_(False))
        accelerator.save_state(tmp_path / "state")
        model.scale.zero_()
        accelerator.load_state(tmp_path / "state")
        assert torch.equal(model(IDS), resident.to(dtype)(IDS))
        assert private_bytes() == 0

    other = Accelerator(cpu=True)
    other.prepare(resident).blocks[0].up.bias.data.zero_()
    other.save_state(tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"other values for blocks.0.up.bias, .* Nothing was"):
        accelerator.load_state(tmp_path / "other")


class Watched:
    """A fetcher of four blocks, which records what is loaded and what is still alive."""

    def __init__(self):
        self.fetcher, self.changed = Fetcher(torch.device("cpu")), threading.Condition()
        self.loaded, self.alive = [], weakref.WeakValueDictionary()
        self.use = {
            name: self.fetcher.add(name, lambda name=name: self.load(name)) for name in "abcd"
        }

    def load(self, name):
        with self.changed:
            self.alive[name] = tensor = torch.ones(1)
            self.loaded.append(name)
            self.changed.notify_all()
        return tensor

    def is_ahead_with(self, name):
        with self.changed:
            return self.changed.wait_for(lambda: name in self.alive, 30)


def test_the_next_block_is_fetched_unasked_and_earlier_ones_are_dropped():
    watched = Watched()
    for current, following in ("ab", "bc", "cd", "da"):
        watched.use[current]()
        assert watched.is_ahead_with(following)
        assert set(watched.alive) == {current, following}
    assert watched.loaded == list("abcda")


@pytest.mark.gpu(1)
def test_a_fetch_under_way_does_not_reuse_memory_that_a_kernel_still_reads():
    device = torch.device("cuda:0")
    fetcher, queued = Fetcher(device), threading.Event()

    def slow():
        assert queued.wait(30)
        time.sleep(0.1)  # The first block is released meanwhile.
        return torch.zeros(1024, device=device)

    first = fetcher.add("a", lambda: torch.ones(1024, device=device))
    second = fetcher.add("b", slow)
    fetcher.add("c", lambda: torch.zeros(1, device=device))
    weight = first()
    torch.cuda._sleep(2_000_000_000)
    total = weight.sum()
    del weight
    queued.set()
    second()
    assert total.item() == 1024


def test_the_order_of_a_backward_pass_is_learnt():
    watched = Watched()
    for name in "abcdcb" * 2:
        watched.use[name]()
    for current, following in ("ab", "bc", "cd", "dc", "cb", "ba"):
        watched.use[current]()
        assert watched.is_ahead_with(following)


@on_linux
@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param("--layers 64 --width 1024 --above-imports 64", id="4 times the room"),
        pytest.param(
            "--layers 160 --width 2048 --total 512",
            id="5 times the whole",
            marks=pytest.mark.integration,
        ),
    ],
)
def test_a_model_several_times_larger_than_an_enforced_limit_runs(tmp_path, arguments):
    command = [sys.executable, "-m", "tests.bigmodel.under_limit", tmp_path, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.splitlines() == ["offloaded: same output", "resident: no memory"], (
        done.stderr
    )


@pytest.mark.parametrize("package", ["accelerate", "nbaccel"])
def test_models_with_chained_hooks_take_turns_on_the_device(package, other):
    offload = importlib.import_module(package).cpu_offload_with_hook
    first, second, x = nn.Linear(2, 3), nn.Linear(3, 1), torch.ones(2)
    expected = second(first(x))
    first, hook = offload(first, other)
    second, last = offload(second, other, prev_module_hook=hook)

    def places():
        return [model.weight.device.type for model in (first, second)]

    assert places() == ["cpu", "cpu"]
    middle = first(input=x)
    assert places() == ["lazy", "cpu"]
    torch.testing.assert_close(second(middle).cpu(), expected)
    assert places() == ["cpu", "lazy"]
    last.offload()
    last.remove()
    second(middle.cpu())
    assert places() == ["cpu", "cpu"]


def test_mapped_weights_are_fetched_ahead_only_while_the_disk_is_being_read(monkeypatch):
    entered, reads = [], iter([5, 5, 9, 9, None, None])
    monkeypatch.setattr(fetching, "_disk_reads", reads.__next__)
    announce = Announce(types.SimpleNamespace(enter=lambda _: entered.append(call)), "block")
    for call in range(6):  # noqa: B007
        announce(None, ())
    assert entered == [0, 2, 4, 5]
