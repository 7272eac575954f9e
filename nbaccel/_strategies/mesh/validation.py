"""At a model's first call, compares what it computes divided with what it computes whole.

A plan or a model that does not suit being divided seldom fails. It gives other numbers.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from nbaccel._engine.mesh import Mesh
from nbaccel._runtime import nested, raw, rng
from nbaccel._strategies.mesh.context import Sequences
from nbaccel._strategies.mesh.tensor import TensorParallel
from nbaccel.errors import ConfigError

_TOKENS_PER_RANK = 3
Call = Callable[[], Any]


def require_same_inputs(inputs: Any, mesh: Mesh) -> None:
    digest = xxhash.xxh3_64()
    for tensor in nested.tensors(inputs):
        digest.update(raw.as_bytes(tensor.detach().cpu()).numpy().tobytes())
    told = mesh.model_copy().exchange("forward()", (mesh.place.cp, digest.digest()))
    if len(set(told)) > mesh.shape.cp:
        raise ConfigError(
            "Ranks that share one copy of the model were given different inputs. Take batches "
            "from a prepared loader, or choose them by data_parallel_rank and "
            "data_parallel_shard_rank, and not by process_index."
        )


def check_plan(model: nn.Module, call: Call, tensor: TensorParallel, mesh: Mesh) -> None:
    with _evaluating(model, mesh):
        with tensor.whole():
            whole, again = _floats(call()), _floats(call())
        pairs = list(zip(_floats(call()), whole, again, strict=True))
    if _any_differs(pairs, model, mesh):
        raise ConfigError(
            "Divided by its tp_plan, the model computes something else. Between a colwise layer "
            "and its rowwise one a rank has only some of the features, so nothing there may mix "
            "them or assume their number: split heads with view(..., -1, head_size). Where that "
            "cannot be, use colwise_gather_output and rowwise_split_input."
        )


def check_sequences(
    model: nn.Module, call: Call, inputs: Any, sequences: Sequences, mesh: Mesh
) -> None:
    """On a few tokens, since the whole sequence may not fit."""
    buffers = {id(buffer): buffer.shape[dim] for buffer, dim, _ in sequences.wholes}
    others = [tensor for tensor in nested.tensors(inputs) if id(tensor) not in buffers]
    sizes = {size for tensor in others for size in tensor.shape[1:]}
    lengths = {*buffers.values(), *(length * mesh.shape.cp for length in buffers.values())}
    can = len(others) < len(nested.tensors(inputs)) and sizes.isdisjoint(lengths)
    if not all(mesh.communicator.exchange("forward()", can)):
        warnings.warn(
            "The model's inputs are not the buffers of maybe_context_parallel(), so it could not "
            "be checked that dividing them changes no result. Pass it the buffers themselves.",
            stacklevel=1,
        )
        return
    part = min(_TOKENS_PER_RANK, *buffers.values())

    def own(whole: Tensor, like: Tensor) -> Tensor:
        cut = [n for n, size in enumerate(like.shape) if size == part != whole.shape[n]]
        return whole.narrow(cut[0], part * mesh.place.cp, part) if cut else whole

    try:
        with _evaluating(model, mesh):
            sequences.show(part * mesh.shape.cp, divided=False)
            whole, again = _floats(call()), _floats(call())
            sequences.show(part * mesh.shape.cp, divided=True)
            found = zip(_floats(call()), whole, again, strict=True)
    finally:
        sequences.show(None, divided=True)
    pairs = [(mine, own(a, mine), own(b, mine)) for mine, a, b in found if mine.ndim]
    if _any_differs([each for each in pairs if each[0].shape == each[1].shape], model, mesh):
        raise ConfigError(
            "With its sequences divided, the model computes something else. Tokens may meet only "
            "in torch.nn.functional.scaled_dot_product_attention, called by that name, and not in "
            "pooling or a convolution. Positions must come in as one of the buffers, and not from "
            "the length of the input."
        )


@contextmanager
def _evaluating(model: nn.Module, mesh: Mesh) -> Iterator[None]:
    device = mesh.communicator.device
    modes, state = {m: m.training for m in model.modules()}, rng.capture(device)
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        rng.restore(state, device)
        for module, mode in modes.items():
            module.training = mode


def _floats(output: Any) -> list[Tensor]:
    return [tensor for tensor in nested.tensors(output) if tensor.is_floating_point()]


def _any_differs(found: list[tuple[Tensor, Tensor, Tensor]], model: nn.Module, mesh: Mesh) -> bool:
    """Whether, on any rank, the first of a triple is further from the second than rounding and the
    model's own noise, which the third shows, can explain.
    """
    device = mesh.communicator.device
    is_half = any(p.is_floating_point() and p.element_size() < 4 for p in model.parameters())
    tolerance = 0.2 if is_half or torch.is_autocast_enabled(device.type) else 0.01

    def differs(mine: Tensor, whole: Tensor, again: Tensor) -> bool:
        if mine.shape != whole.shape:
            return True
        mine, whole, again = mine.float(), whole.float(), again.float()
        return bool(whole.equal(again) and mine.dist(whole) > tolerance * whole.norm())

    return any(mesh.communicator.exchange("forward()", any(differs(*each) for each in found)))
