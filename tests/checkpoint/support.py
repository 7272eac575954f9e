"""A small training job with every source of randomness, and exact comparison of nested state."""

import json
from collections import deque

import numpy as np
import torch
from torch import nn


def assert_same(actual, expected, path="value"):
    """Same types, same order, same bits."""
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, torch.Tensor):
        facts = [(t.dtype, t.shape, t.layout) for t in (actual, expected)]
        assert facts[0] == facts[1], path
        assert _bits(actual) == _bits(expected), path
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert actual.tobytes() == expected.tobytes(), path
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple | deque):
        assert len(actual) == len(expected), path
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_same(one, other, f"{path}/{index}")
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), path
    else:
        assert actual == expected, path


def _bits(tensor):
    if tensor.is_quantized:
        return _bits(tensor.int_repr()), _bits(tensor.dequantize())
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    return flat.view(torch.uint8).tolist()


class Box:
    """The least that can be registered for checkpointing."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def network(seed=0, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.3), nn.Linear(width, 1))


def prepared(accelerator, seed=0, steps=0):
    """A model, an optimizer and a scheduler, `steps` updates into training."""
    model = network(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    advance(accelerator, model, optimizer, scheduler, steps)
    return model, optimizer, scheduler


def advance(accelerator, model, optimizer, scheduler, steps):
    for _ in range(steps):
        accelerator.backward(model(torch.randn(6, 4)).square().mean())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def files_in(folder):
    return sorted(
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
    )


def savers(folder):
    """How many ranks' states the checkpoint holds."""
    [state] = folder.glob("nbaccel-*-state.json")
    return len(json.loads(state.read_text())["ranks"])


def savers_in(root):
    return {folder.name: savers(folder) for folder in root.iterdir() if folder.is_dir()}
