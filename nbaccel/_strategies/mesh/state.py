"""The state of a model and an optimizer on a mesh, with the keys and shapes of one process."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from nbaccel._engine.mesh import Mesh
from nbaccel._runtime import nested, torch_compat, wrappers
from nbaccel._strategies import shards
from nbaccel._strategies.absent import Absent
from nbaccel._strategies.shards import Shards, Stored
from nbaccel._strategies.state import ModelState, OptimizerState, parameter_numbers

Stages = tuple[int, ...]

_lowest_ranks: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def as_shards(value: Tensor, stages: Stages, mesh: Mesh) -> Tensor | Shards:
    """This rank's part of a tensor that `stages` have, unless every rank has all of it."""
    first = stages[0] * math.prod(mesh.shape[1:])  # the lowest rank that has any
    if isinstance(value, Absent):
        return _outline(value)
    if shards.is_dtensor(value):
        mine = shards.of_dtensor(value)
        is_replica = mine.is_replica or _lowest_rank(value.device_mesh) != first
        return dataclasses.replace(mine, is_replica=is_replica)
    if len(stages) == mesh.shape.pp:
        return value
    blocks = Stored.of(value.detach()).blocks if value.numel() else ()
    return Shards(tuple(value.shape), value.dtype, blocks, mesh.communicator.topology.rank != first)


def _lowest_rank(device_mesh: Any) -> int:
    if device_mesh not in _lowest_ranks:  # torch builds `mesh` anew each time.
        _lowest_ranks[device_mesh] = int(device_mesh.mesh.min())
    return _lowest_ranks[device_mesh]


def _outline(tensor: Tensor) -> Shards:
    return Shards(tuple(tensor.shape), tensor.dtype, ())


class MeshModelState(ModelState):
    def __init__(self, module: nn.Module, stages: dict[str, Stages], mesh: Mesh) -> None:
        super().__init__(module)
        self._stages, self._mesh = stages, mesh

    def get(self) -> dict[str, Any]:
        state, live, made = super().get(), self._live(), dict[int, Any]()
        for key in [key for key in state if key in self._stages]:
            if (weight := id(live[key])) not in made:
                made[weight] = as_shards(state[key], self._stages[key], self._mesh)
            state[key] = made[weight]
        return state

    def put(self, saved: dict[str, Any], **options: Any) -> None:
        absent = {k: v for k, v in self._live().items() if isinstance(v, Absent) and k in saved}
        own = type(saved)({**saved, **absent})
        if (versions := getattr(saved, torch_compat.VERSIONS, None)) is not None:
            setattr(own, torch_compat.VERSIONS, versions)
        super().put(own, **options)


class MeshOptimizerState(OptimizerState):
    def __init__(
        self, optimizer: Optimizer, stages_of: Callable[[Tensor], Stages], mesh: Mesh
    ) -> None:
        super().__init__(optimizer)
        self._stages_of, self._mesh = stages_of, mesh
        self._of_all_stages: dict[int, Any] = {}

    def parameters(self) -> list[Tensor]:
        return wrappers.parameters_of(self.optimizer)

    def _own(self, state: dict[str, Any]) -> dict[int, tuple[Tensor, Any]]:
        owners = zip(parameter_numbers(state), self.parameters(), strict=True)
        return {
            number: (parameter, state["state"][number])
            for number, parameter in owners
            if number in state["state"] and not isinstance(parameter, Absent)
        }

    def compare_stages(self) -> None:
        """Learn what state the other stages have, which `get` lists. Every rank calls this."""

        def outline(leaf: Any) -> Any:
            return _outline(leaf) if _is_large(leaf) else nested.on_host(leaf)

        own = self._own(self.optimizer.state_dict())
        mine = {number: nested.apply(outline, state) for number, (_, state) in own.items()}
        told = self._mesh.along("pp").exchange("save_state()", mine)
        self._of_all_stages = {number: each[number] for each in told for number in each}

    def get(self) -> dict[str, Any]:
        state, merged = self.optimizer.state_dict(), dict(self._of_all_stages)
        for number, (parameter, own) in self._own(state).items():
            stages = self._stages_of(parameter)
            parts = (
                as_shards(x, stages, self._mesh) if _is_large(x) else x for x in nested.leaves(own)
            )
            merged[number] = nested.with_leaves(own, parts)
        return {**state, "state": dict(sorted(merged.items()))}

    def put(self, saved: dict[str, Any]) -> None:
        own = {number: state for number, (_, state) in self._own(saved).items()}
        super().put({**saved, "state": own})

    def whole(self) -> dict[Tensor, Any]:
        """The state by parameter, in host memory. Every rank calls this."""
        self.compare_stages()
        state = self.get()
        owners = dict(zip(parameter_numbers(state), self.parameters(), strict=True))

        def join(leaf: Any) -> Any:
            return shards.whole(leaf, self._mesh.communicator)

        return {
            owners[number]: nested.apply(join, each, shards.is_sharded)
            for number, each in state["state"].items()
        }


def _is_large(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0
