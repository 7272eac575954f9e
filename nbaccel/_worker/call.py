"""The launcher's task: call the user's function, and pack what it returns."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbaccel._runtime import device_queue, optimizer_steps, recovery
from nbaccel._serialization.packing import ToKernel
from nbaccel._serialization.payload import Payload
from nbaccel._strategies import unsharding
from nbaccel._worker import drawing, regrouping
from nbaccel._worker.rank import Rank
from nbaccel._worker.writes import Writes


@dataclass(frozen=True)
class Returned:
    payload: Payload | None
    """`None` if the function returned `None`, or if this rank's value is not wanted."""
    trained: tuple[int, ...]
    """The tokens of the kernel's models that an optimizer has stepped."""
    written: frozenset[str] = frozenset()
    """The kernel's variables that the function has written into."""
    brought: frozenset[str] = frozenset()
    """Those of them that are in the payload."""


@dataclass(frozen=True)
class Call:
    payload: Payload
    """It ends with the function, its arguments, its keywords, and the values to watch by name."""
    wanted: bool = True
    in_background: bool = False
    """Whether it may be paused, and any kernel may come for its result."""
    item: int | None = None
    """Which one of the arguments to pass, where many runs share a payload."""

    def run(self, rank: Rank, /) -> Returned:
        if self.in_background:
            rank.known = frozenset()
            rank.pauses.count_updates()
            optimizer_steps.track()
            regrouping.track_replicated_modules()
        with unsharding.in_launch(self.wanted):
            return self._call(rank)

    def _call(self, rank: Rank) -> Returned:
        (*_, function, args, kwargs, watched), entered = rank.unpack(self.payload)
        args = args if self.item is None else [args[self.item]]
        witness = _Witness([each for each in entered if isinstance(each, torch.nn.Module)])
        writes = Writes(watched)
        with drawing.figures_shown():
            value = function(*args, **kwargs)
        trained = tuple(
            token for m in witness.trained if (token := rank.shared.token(m)) is not None
        )
        written = writes.found()
        # After an interrupt, the wanted rank's weights may be damaged and this one's whole.
        wanted = self.wanted or (rank.interrupted and device_queue.is_asynchronous(rank.device))
        # Making a sharded model whole takes every rank.
        if value is None or not (wanted or recovery.strategies_that_cannot_regroup()):
            return Returned(None, trained, frozenset(written))
        packer = ToKernel(rank.shared, rank.known)
        packer.add("result", value)
        packed = packer.memo.copy() if written else {}
        brought = frozenset(
            n for n, parts in written.items() if all(id(p) in packed for p in parts)
        )
        return Returned(packer.finish() if wanted else None, trained, frozenset(written), brought)


class _Witness:
    """Sees which of `models` are trained."""

    def __init__(self, models: list[torch.nn.Module]) -> None:
        self.trained: list[torch.nn.Module] = []
        self._models = models
        self._seen: WeakSet[torch.optim.Optimizer] = WeakSet()
        if models:
            register_optimizer_step_post_hook(self._on_step)

    def _on_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and optimizer not in self._seen:
            self._seen.add(optimizer)
            stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
            self.trained += [m for m in self._models if stepped & set(map(id, m.parameters()))]
