"""Lets XLA's replicas talk through the host.

On the device, every new shape would cost a compilation, and a collective would run only once each
replica had asked for its result: reading it on the main process alone would hang.
"""

import os
import secrets
import shutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch_xla.core import xla_model

from nbaccel._runtime import groups, recovery
from nbaccel._runtime.communicator import Communicator, ReduceOp
from nbaccel._runtime.topology import Topology

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


class HostCommunicator(Communicator):
    """Has a gloo group outside torch's registry, which holds one rank for a whole process."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        super().__init__(topology, device)
        folder = self._shared_folder()
        store = FileStore(os.path.join(folder, "store"))
        self._group: Any = dist.ProcessGroupGloo(
            store, topology.rank, topology.world_size, groups.TIMEOUT
        )
        self._group.barrier().wait()
        if topology.rank == 0:
            shutil.rmtree(folder)
        groups.unregistered.add(self._group)
        recovery.cannot_regroup(self, "XLA")

    def _shared_folder(self) -> str:
        def named(numbers: list[int]) -> str:
            return os.path.join(tempfile.gettempdir(), "-".join(map(str, ["nbaccel", *numbers])))

        numbers = [0] * 4
        if self.topology.rank == 0:
            numbers = [secrets.randbits(20) for _ in numbers]
            os.mkdir(named(numbers), 0o700)
        mine = torch.tensor(numbers, dtype=torch.int32).to(self.device)
        xla_model.all_reduce("sum", [mine])
        return named(_on_host(mine).tolist())

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        lengths = self.all_gather(torch.tensor(len(data))).tolist()
        padded = bytearray(data.ljust(max(1, *lengths), b"\0"))
        rows = self.all_gather(torch.frombuffer(padded, dtype=torch.uint8)).numpy()
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    def all_gather(self, tensor: Tensor) -> Tensor:
        mine = _on_host(tensor)
        rows = mine.new_empty((self.topology.world_size, *mine.shape))
        if mine.numel():
            self._group.allgather([list(map(_as_bytes, rows))], [_as_bytes(mine)]).wait()
        return rows.to(tensor.device)

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        result = _on_host(tensor)
        self._group.allreduce(result, _OPS[op]).wait()
        return result.to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        result = _on_host(tensor)
        if result.numel():
            self._group.broadcast(_as_bytes(result), source).wait()
        return result.to(tensor.device)


def _on_host(tensor: Tensor) -> Tensor:
    if tensor.device.type == "xla":
        torch_xla.sync()  # Otherwise the work that leads to it would be done again later.
    return tensor.detach().to("cpu", copy=True).contiguous()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
