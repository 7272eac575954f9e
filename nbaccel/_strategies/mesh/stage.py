"""Runs one stage of a model through the model's own `forward`, with no tracing.

Every stage runs that code from the top. A unit of an earlier stage gives what it gave there, and
the first unit of a later stage ends the call. Of the earlier outputs, only those that a later
stage needs are sent. The others are `Absent`, which is also how a first pass finds the needed ones.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbaccel._runtime import nested, torch_compat
from nbaccel._strategies.absent import Absent, present
from nbaccel._strategies.mesh.stages import Split, Unit
from nbaccel._strategies.shards import is_dtensor
from nbaccel.errors import ConfigError

Key = tuple[str, int, int]
"""A unit's name, how often it had been called before, and the place of a tensor in its output."""

_PLAIN = (type(None), bool, int, float, str)


class Spec:
    """What another rank is told of a tensor. Not a dataclass, which `nested` would enter."""

    def __init__(self, tensor: Tensor, key: Any = None) -> None:
        self.shape, self.dtype, self.key = tuple(tensor.shape), tensor.dtype, key
        self.requires_grad = tensor.requires_grad


class Message(NamedTuple):
    """What one stage hands the next."""

    calls: list[tuple[str, Any]]
    """Each unit that has been called so far, and its output with a `Spec` for each tensor."""
    tensors: dict[Key, Tensor]


@dataclass
class _Run:
    received: Message
    wanted: Collection[Key]
    seed: int
    needs: set[Key] | None
    trains: bool
    sent: Message = field(default_factory=lambda: Message([], {}))
    counts: Counter[str] = field(default_factory=Counter)
    replayed: Any = None
    first: Unit | None = None
    """The unit at which the stage before stopped."""


class _Boundary(Exception):
    """The model has come to a later stage."""


class Stage:
    def __init__(
        self, model: nn.Module, split: Split, index: int, count: int, device: torch.device
    ) -> None:
        self.index, self.is_first, self.is_last = index, index == 0, index == count - 1
        self._model, self._device = model, device
        self._run: _Run | None = None
        # After FSDP's hooks, which act on the very tensors that a block returns.
        for unit in split.units:
            before, after = (torch.compiler.disable(hook) for hook in (self._before, self._after))
            unit.module.register_forward_pre_hook(
                functools.partial(before, unit), prepend=True, with_kwargs=True
            )
            unit.module.register_forward_hook(functools.partial(after, unit))
            if unit.stage != index:
                vars(unit.module)["forward"] = self._replay
                torch_compat.set_compiled_call(unit.module, None)
        forward = functools.partial(self._forward, model.forward)
        vars(model)["forward"] = functools.wraps(model.forward)(forward)

    def run(
        self,
        call: Callable[[], Any],
        received: Message,
        wanted: Collection[Key],
        seed: int,
        needs: set[Key] | None = None,
    ) -> Any:
        """The model's output on the last stage, and on the others a `Message` with the `wanted`.

        Given `needs`, it adds to them what is missing from `received`, and goes on with zeros.
        """
        run = self._run = _Run(received, wanted, seed, needs, torch.is_grad_enabled())
        Absent.on_demand = self._demand
        try:
            self._reseed(run)
            output = call()
        finally:
            self._run = Absent.on_demand = None
        if self.is_last:
            return output
        return Message(run.sent.calls, dict(zip(run.sent.tensors, output, strict=True)))

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (run := self._run) is None:
            return self._model(*args, **kwargs)
        try:
            output = forward(*args, **kwargs)
        except _Boundary:
            pass
        else:
            if self.is_last:
                return nested.apply(present, output)
        return list(run.sent.tensors.values())  # As the model's output, so that FSDP sees them.

    def _before(self, unit: Unit, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (run := self._run) is None:
            if unit.stage == self.index:
                return None  # Its activations are being computed again, in the backward pass.
            raise ConfigError(
                f"{unit.name} is on stage {unit.stage} of the pipeline, and this is stage "
                f"{self.index}. Call the prepared model itself, and not a part of it."
            )
        if unit.stage > self.index:
            raise _Boundary
        earlier = run.received.calls[len(run.sent.calls) :][:1]
        if not earlier:
            run.first = run.first or unit
        if [name for name, _ in earlier] != [unit.name] * (unit.stage < self.index):
            raise _out_of_order(unit, run.first)
        if unit.stage < self.index:
            return None
        is_cut_off = run.trains and not torch.is_grad_enabled() and unit.is_block
        if is_cut_off and any(tensor.requires_grad for tensor in nested.tensors(args)):
            raise ConfigError(
                f"{unit.name} runs without gradients, as under reentrant activation checkpointing, "
                "which a pipeline cannot follow. Pass use_reentrant=False."
            )
        return nested.apply(present, (args, kwargs))

    def _replay(self, *_args: Any, **_kwargs: Any) -> Any:
        run = self._run
        assert run is not None

        def value(spec: Any) -> Any:
            if not isinstance(spec, Spec):
                return spec
            if (tensor := run.received.tensors.get(spec.key)) is None:
                return Absent(spec, self._device, frozenset([spec.key]))
            if spec.key in run.wanted or not tensor.is_floating_point():
                run.sent.tensors[spec.key] = tensor
            return tensor.clone()  # The model may change it in place.

        run.replayed = nested.apply(value, run.received.calls[len(run.sent.calls)][1])
        return run.replayed

    def _after(self, unit: Unit, _module: nn.Module, _args: Any, output: Any) -> Any:
        if (run := self._run) is None:
            return None
        if unit.stage == self.index:
            outline = None if self.is_last else self._record(run, unit, output)
        else:
            # The user's own hooks have had their say on the stage that computed it.
            outline, output = run.received.calls[len(run.sent.calls)][1], run.replayed
        run.sent.calls.append((unit.name, outline))
        self._reseed(run)
        return output

    def _record(self, run: _Run, unit: Unit, output: Any) -> Any:
        outline = []
        for place, leaf in enumerate(map(present, nested.leaves(output))):
            if not isinstance(leaf, (Tensor, *_PLAIN)) or is_dtensor(leaf):
                raise ConfigError(
                    f"{unit.name} returns a {type(leaf).__name__}, which cannot pass between "
                    "stages. Only tensors, numbers and containers of them can."
                )
            if isinstance(leaf, Tensor):
                key = unit.name, run.counts[unit.name], place
                if key in run.wanted or not leaf.is_floating_point():
                    run.sent.tensors[key] = leaf.clone()
                leaf = Spec(leaf, key)
            outline.append(leaf)
        run.counts[unit.name] += 1
        return nested.with_leaves(output, outline)

    def _reseed(self, run: _Run) -> None:
        """Dropout between the units is drawn on several stages, and must come out the same."""
        seed = run.seed + len(run.sent.calls)
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(seed)

    def _demand(self, value: Absent) -> Tensor:
        assert self._run is not None
        if weights := frozenset(source for source in value.sources if isinstance(source, str)):
            Absent(value, value.device, weights).refuse()
        if self._run.needs is None:
            raise ConfigError(
                f"This stage needs the output of {min(value.sources)[0]}, which it did not at the "
                "model's first call. In a pipeline, the path through the blocks cannot vary."
            )
        self._run.needs.update(value.sources)
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)


def _out_of_order(unit: Unit, first: Unit | None) -> ConfigError:
    if first is None or first is unit:
        return ConfigError(
            f"The stages of the pipeline take different paths through the model, at {unit.name}."
        )
    loose = [each.name for each in (first, unit) if not each.is_block]
    return ConfigError(
        f"The model calls {first.name}, of stage {first.stage}, before {unit.name}, of stage "
        f"{unit.stage}. Stages follow the order in which modules are declared, so declare them in "
        "the order of their use"
        + (f", or pass pp_shared_modules={loose} to ParallelismConfig." if loose else ".")
    )
