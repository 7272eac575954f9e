"""Lets XLA's replicas talk through the host.

On the device, every new shape would cost a compilation, and a collective would run only once each
replica had asked for its result: reading it on the main process alone would hang.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
from torch import Tensor
from torch.distributed import FileStore, PrefixStore, TCPStore
from torch_xla.core import xla_model

from nbaccel._runtime import groups, recovery
from nbaccel._runtime.communicator import REDUCE_OPS, Communicator, ReduceOp
from nbaccel._runtime.raw import as_bytes
from nbaccel._runtime.topology import Topology


class HostCommunicator(Communicator):
    """Has a gloo group outside torch's registry, which holds one rank for a whole process."""

    _group: Any

    def __init__(self, topology: Topology, device: torch.device) -> None:
        super().__init__(topology, device)
        with _store(topology, device) as store:
            place = topology.rank, topology.world_size
            self._group = dist.ProcessGroupGloo(store, *place, groups.TIMEOUT)
            groups.wait(self._group.barrier())
        groups.unregistered.add(self._group)
        recovery.cannot_regroup(self, "XLA")

    def all_gather(self, tensor: Tensor) -> Tensor:
        mine = _on_host(tensor)
        rows = mine.new_empty((self.topology.world_size, *mine.shape))
        if mine.numel():
            groups.wait(self._group.allgather([list(map(as_bytes, rows))], [as_bytes(mine)]))
        return rows.to(tensor.device)

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        result = _on_host(tensor)
        groups.wait(self._group.allreduce(result, REDUCE_OPS[op]))
        return result.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        result = _on_host(tensor)
        if result.numel():
            groups.wait(self._group.broadcast(as_bytes(result), source))
        return result.to(tensor.device)


@contextmanager
def _store(me: Topology, device: torch.device) -> Iterator[Any]:
    """The launcher's store. `torch_xla.launch` has none, so there rank 0 names a folder."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        client = TCPStore(host, port, timeout=groups.TIMEOUT, wait_for_workers=False)
        yield PrefixStore("nbaccel/xla", client)
        return

    def named(numbers: list[int]) -> str:
        return os.path.join(tempfile.gettempdir(), "-".join(map(str, ["nbaccel", *numbers])))

    numbers = [secrets.randbits(20) if me.rank == 0 else 0 for _ in range(4)]
    if me.rank == 0:
        os.mkdir(named(numbers), 0o700)
    shared = torch.tensor(numbers, dtype=torch.int32).to(device)
    xla_model.all_reduce("sum", [shared])
    yield FileStore(os.path.join(named(_on_host(shared).tolist()), "store"))
    if me.rank == 0:
        shutil.rmtree(named(numbers))


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.device.type == "xla":
        torch_xla.sync()  # Otherwise the work that leads to it would be done again later.
    return tensor.detach().to("cpu", copy=True).contiguous()
