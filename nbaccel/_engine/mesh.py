"""The ranks as a grid, with a communicator along each of its dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from nbaccel._config.mesh_shape import MeshShape
from nbaccel._runtime import groups, torch_compat
from nbaccel._runtime.communicator import Communicator, LocalCommunicator, TorchCommunicator
from nbaccel._runtime.topology import Topology

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")

_JOINED = {
    "dp": ("dp_replicate", "dp_shard"),
    "dp_shard_cp": ("dp_shard", "cp"),
    "dp_cp": ("dp_replicate", "dp_shard", "cp"),
}
"""Accelerate's names for several dimensions together."""

_made: WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]] = WeakKeyDictionary()
"""By default group, so that each new `Accelerator` does not add groups."""


class GroupCommunicator(TorchCommunicator):
    """Some of the ranks, numbered from 0 among themselves."""

    def __init__(self, everyone: Communicator, host: dist.ProcessGroup, on_device: Any) -> None:
        me = Topology(host.rank(), host.size(), host.rank(), host.size())
        Communicator.__init__(self, me, everyone.device)
        self._backend = self._timeout = None
        self.host, self.on_device = host, on_device

    def _control(self) -> dist.ProcessGroup:
        return self.host

    def _group_for(self, tensor: Tensor) -> dist.ProcessGroup:
        return self.host if tensor.is_cpu else self.on_device


class Mesh:
    """Its first use makes process groups, for which every rank must come."""

    def __init__(self, shape: MeshShape, communicator: Communicator) -> None:
        self.shape, self.communicator = shape, communicator
        self.place = shape.place_of(communicator.topology.rank)

    def _once(self, key: Any, make: Callable[[], T]) -> T:
        made = _made.setdefault(default_group(self.communicator), {})
        if (key := (self.shape, self.communicator.device.type, key)) not in made:
            made[key] = make()
        return cast(T, made[key])

    def _grid(self, sizes: dict[str, int]) -> "DeviceMesh":
        from torch.distributed.device_mesh import init_device_mesh

        kind, shape = self.communicator.device.type, tuple(sizes.values())
        make = partial(init_device_mesh, kind, shape, mesh_dim_names=tuple(sizes))
        return self._once(tuple(sizes), make)

    @property
    def device_mesh(self) -> "DeviceMesh":
        self._dimensions()
        return self._grid(self.shape._asdict())

    def _dimensions(self) -> dict[str, "DeviceMesh"]:
        def make() -> dict[str, "DeviceMesh"]:
            mesh = self._grid(self.shape._asdict())
            joined = {n: torch_compat.flatten_mesh(mesh[parts], n) for n, parts in _JOINED.items()}
            return {name: mesh[name] for name in MeshShape._fields} | joined

        return self._once("dimensions", make)

    @property
    def of_weights(self) -> "DeviceMesh":
        """The mesh with `cp` counted into `dp_shard`: ranks that divide a sequence have different
        gradients too, and so can shard the weights.
        """
        sizes = self.shape._asdict()
        if self.shape.cp > 1:
            sizes["dp_shard"] *= sizes.pop("cp")
        return self._grid(sizes)

    def along(self, name: str) -> Communicator:
        """The ranks that differ from this one only in that dimension of `device_mesh`."""

        def make() -> Communicator:
            lines = self.shape.lines(*_JOINED.get(name, (name,)))
            return self._among(lines, lambda: self._dimensions()[name].get_group())

        return self._once(name, make)

    def model_copy(self) -> Communicator:
        """The ranks that work on this one's batch. It carries host data only."""
        return self._once("copy", lambda: self._among(self.shape.lines("pp", "cp", "tp"), None))

    def between_stages(self, stages: Sequence[int]) -> Communicator:
        """This rank's peers in those stages of the pipeline. It is alone if it is in none."""
        if len(stages) == self.shape.pp:
            return self.along("pp")
        lines = [[line[stage] for stage in stages] for line in self.shape.lines("pp")]
        return self._among(lines, lambda: self._once(("device", *stages), lambda: _own(lines)))

    def _among(self, lines: list[list[int]], on_device: Callable[[], Any] | None) -> Communicator:
        device = self.communicator.device
        if len(lines[0]) > 1:
            host = self._once(str(lines), lambda: _own(lines, "gloo"))
            other = host if on_device is None or device.type == "cpu" else on_device()
            if host is not None:
                return GroupCommunicator(self.communicator, host, other)
        return LocalCommunicator(Topology(), device)


def _own(lines: list[list[int]], backend: str | None = None) -> dist.ProcessGroup | None:
    made = [dist.new_group(line, groups.TIMEOUT, backend) for line in lines]
    return next((group for group in made if isinstance(group, dist.ProcessGroup)), None)


def default_group(communicator: Communicator) -> dist.ProcessGroup:
    """torch's sharding needs one even when there is one rank."""
    if isinstance(communicator, TorchCommunicator):
        return communicator.world()
    if not dist.is_initialized():
        backend = groups.backend_for(communicator.device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD is not None
    return dist.group.WORLD
