"""Gives the ranks of one model copy the same batches."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from nbaccel._data import divided
from nbaccel._engine.mesh import Mesh
from nbaccel._runtime import nested
from nbaccel.errors import ConfigError


def of_first_rank(batches: Iterator[Any], mesh: Mesh) -> Iterator[Any]:
    """Each rank loads its own, so that its loader keeps count, and then takes the first rank's.

    The same samples are not enough: augmentation and masking draw at random.
    """
    peers = mesh.model_copy()
    while True:
        mine = list(islice(batches, 1))
        first: list[Any] = peers.share(
            "the loader", [] if peers.topology.rank else nested.on_host(mine)
        )
        if len(first) != len(mine):
            raise ConfigError(
                "This loader gives different numbers of batches to the ranks of one model copy. "
                "Give them the same dataset, and seed its sampler alike."
            )
        if not first:
            return
        yield first[0] if peers.topology.rank else mine[0]


def require_divided_by_copy(loader: DataLoader[Any], mesh: Mesh) -> None:
    """One that the user has divided among all ranks would lose the samples of most."""
    me = mesh.along("dp").topology
    part = divided.divider(loader, mesh.communicator.topology)
    part = getattr(part, "_distributed", None) or part
    parts = getattr(part, "num_replicas", None) or getattr(part, "world_size", None)
    if part is not None and (parts, getattr(part, "rank", None)) != (me.world_size, me.rank):
        raise ConfigError(
            f"This loader is divided into {parts} parts already, and the mesh has {me.world_size} "
            f"data-parallel rank(s). Leave the dividing to prepare, or on this rank use "
            f"num_replicas={me.world_size} and rank={me.rank}."
        )
