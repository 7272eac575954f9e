"""The few primitives through which ranks talk, and their `torch.distributed` form."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from nbaccel._runtime import groups, sources
from nbaccel._runtime.raw import as_bytes
from nbaccel._runtime.topology import Topology, on_machine
from nbaccel.errors import ConfigError, DeadlockError

T = TypeVar("T")
ReduceOp = Literal["sum", "max", "min"]
REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}

# A shared value up to this size is sent with the name of its call, and takes no round of its own.
_INLINE = 4096
# Most messages fit in this many bytes with their length, and so take one round.
_FIRST_ROUND = 512
_LENGTH = 8


class Communicator(ABC):
    """Makes this rank's collective calls, whatever the back end.

    The tensor primitives trust that every rank passes the same shape and dtype. `exchange` is how
    callers make sure of it. They take tensors on any device and leave their arguments unchanged.
    """

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self.topology = topology
        self.device = device

    @property
    def backend(self) -> str | None:
        """The name of what carries the device's tensors, if anything does."""
        return "xla" if self.device.type == "xla" else None

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked along a new first dimension."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        """Every rank's `tensor`, combined element by element."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """The `tensor` of rank `source`."""

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, of any length, without waiting for the device."""
        framed = len(data).to_bytes(_LENGTH, "little") + data
        parts = self._round(framed[:_FIRST_ROUND], _FIRST_ROUND)
        ends = [_LENGTH + int.from_bytes(part[:_LENGTH], "little") for part in parts]
        if max(ends) > _FIRST_ROUND:
            rest = self._round(framed[_FIRST_ROUND:], max(ends) - _FIRST_ROUND)
            parts = [head + tail for head, tail in zip(parts, rest, strict=True)]
        return [part[_LENGTH:end] for part, end in zip(parts, ends, strict=True)]

    def _round(self, data: bytes, size: int) -> list[bytes]:
        mine = _tensor_of(data.ljust(size, b"\0"))
        return [row.tobytes() for row in self.all_gather(mine).numpy()]

    def exchange(self, call: str, value: T) -> list[T]:
        """Every rank's `value`, by rank. `call` says what for, in the user's terms: `gather()`."""
        if self.topology.world_size == 1:
            return [value]
        messages = [pickle.loads(m) for m in self.all_gather_bytes(pickle.dumps((call, value)))]
        calls = [name for name, _ in messages]
        if len(set(calls)) > 1:
            # Every rank has seen the mismatch, so all of them come here.
            places = self.all_gather_bytes(sources.user_call().where.encode())
            raise DeadlockError(_mismatch(calls, [place.decode() for place in places]))
        return [value for _, value in messages]

    def barrier(self, call: str = "wait_for_everyone()") -> None:
        self.exchange(call, None)

    def share(self, call: str, value: T, source: int = 0) -> T:
        """The `value` of rank `source`, which may be large."""
        if self.topology.world_size == 1:
            return value
        is_source = self.topology.rank == source
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if is_source else b""
        told = self.exchange(call, data if len(data) < _INLINE else len(data))[source]
        if isinstance(told, int):
            buffer = _tensor_of(data) if is_source else _empty(told)
            told = self.broadcast(buffer, source).numpy().tobytes()
        return value if is_source else cast(T, pickle.loads(told))

    def exchange_among(self, ranks: int, value: T) -> list[T]:
        """`exchange` for only the first `ranks` ranks. The others take no part."""
        if ranks == 1:
            return [value]
        raise ConfigError(
            "This back end cannot gather from only some ranks: use even_batches=True."
        )


def _tensor_of(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _empty(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _mismatch(calls: Sequence[str], places: Sequence[str]) -> str:
    width = max(map(len, calls))
    rows = (
        f"  rank {rank}{on_machine(rank)}  {call:<{width}}  {place}"
        for rank, (call, place) in enumerate(zip(calls, places, strict=True))
    )
    return "\n".join(
        [
            "the ranks are waiting for different things.",
            *rows,
            "Every rank must make the same collective calls in the same order.",
            "Is one of these under `if accelerator.is_main_process:`?",
        ]
    )


class LocalCommunicator(Communicator):
    """A job of one rank, which needs no process group."""

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.detach().clone().unsqueeze(0)

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        return tensor.detach().clone()

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        return tensor.detach().clone()


class TorchCommunicator(Communicator):
    """Host data goes over the control group, and device tensors over the default group."""

    def __init__(
        self,
        topology: Topology,
        device: torch.device,
        backend: str | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        super().__init__(topology, device)
        self._backend, self._timeout = backend, timeout
        groups.make_on_demand(self.world)

    @property
    def backend(self) -> str:
        planned = self._backend or groups.backend_for(self.device)
        config = dist.get_backend_config() if dist.is_initialized() else planned
        by_device = dict(each.rpartition(":")[::2] for each in config.split(","))
        return by_device.get(self.device.type, config)

    def world(self) -> dist.ProcessGroup:
        """The default group as it is now."""
        return groups.world(self.device, self._backend, self._timeout)

    def _control(self) -> dist.ProcessGroup:
        self.world()
        return groups.control(self.device)

    def _group_for(self, tensor: Tensor) -> dist.ProcessGroup:
        return self._control() if tensor.device.type == "cpu" else self.world()

    def exchange_among(self, ranks: int, value: T) -> list[T]:
        group, me = self._control(), self.topology.rank
        data = _tensor_of(pickle.dumps(value))
        length = _tensor_of(len(data).to_bytes(_LENGTH, "little"))
        peers = [peer for peer in range(ranks) if peer != me]
        sending = [
            dist.isend(part, group=group, group_dst=peer)
            for peer in peers
            for part in (length, data)
        ]
        values = [value] * ranks
        for peer in peers:
            dist.recv(size := _empty(_LENGTH), group=group, group_src=peer)
            body = _empty(int.from_bytes(size.numpy().tobytes(), "little"))
            dist.recv(body, group=group, group_src=peer)
            values[peer] = pickle.loads(body.numpy().tobytes())
        for work in filter(None, sending):
            work.wait()
        return values

    def all_gather(self, tensor: Tensor) -> Tensor:
        mine = as_bytes(tensor)
        rows = mine.new_empty((self.topology.world_size, len(mine)))
        if not len(mine):
            return tensor.new_empty((len(rows), *tensor.shape))
        dist.all_gather(list(rows), mine, group=self._group_for(tensor))
        return rows.view(tensor.dtype).view(len(rows), *tensor.shape)

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, REDUCE_OPS[op], group=self._group_for(tensor))
        return result

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        if result.numel():
            dist.broadcast(as_bytes(result), group=self._group_for(tensor), group_src=source)
        return result
