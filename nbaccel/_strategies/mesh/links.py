"""Carries activations to the next stage, and their gradients back."""

import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from nbaccel._engine.mesh import GroupCommunicator
from nbaccel._runtime import nested
from nbaccel._strategies.mesh.stage import Message, Spec

NOTHING = Message([], {})
_FRAME = 4096
"""The bytes of a header's first message, which holds its length, and all of a usual one."""


class Links:
    """Shapes go ahead of each microbatch, through the host, so they may change at any time.

    What goes both ways between two stages goes as one batch. NCCL would deadlock otherwise.
    """

    def __init__(self, stages: GroupCommunicator) -> None:
        self._stages, self._me = stages, stages.topology.rank
        self._has_next = self._me + 1 < stages.topology.world_size

    def with_previous(self, gradients: Sequence[Tensor] = (), *, receive: bool) -> Message:
        """Send `gradients` back, and take the next microbatch."""
        if not self._me:
            return NOTHING
        calls, specs = self._read_header() if receive else ([], [])
        tensors = {spec.key: self._empty(spec) for spec in specs}
        self._send_and_receive(self._me - 1, gradients, list(tensors.values()))
        for spec in specs:
            tensors[spec.key].requires_grad_(spec.requires_grad)
        return Message(calls, tensors)

    def with_next(self, message: Message | None, outputs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Send `message` on, and take the gradients of an earlier one's `outputs`."""
        if not self._has_next:
            return []
        if message is not None:
            specs = [Spec(tensor, key) for key, tensor in message.tensors.items()]
            self._write_header((message.calls, specs))
        gradients = [self._empty(output) for output in outputs]
        self._send_and_receive(self._me + 1, list((message or NOTHING).tensors.values()), gradients)
        return gradients

    def from_last(self, output: Any) -> Any:
        """The last stage's `output`, on every stage."""
        stages, last = self._stages, self._stages.topology.world_size - 1
        outline = nested.apply(lambda x: Spec(x) if isinstance(x, Tensor) else x, output)
        told = stages.share("forward()", b"" if self._has_next else _dumps(outline), last)
        mine = iter(nested.tensors(output))

        def take(leaf: Any) -> Any:
            if not isinstance(leaf, Spec):
                return leaf
            tensor = self._empty(leaf) if self._has_next else next(mine).to(stages.device)
            return stages.broadcast(tensor, last)

        return nested.apply(take, pickle.loads(told) if self._has_next else outline)

    def _empty(self, like: Any) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=self._stages.device)

    def _send_and_receive(
        self, peer: int, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> None:
        group, device = self._stages.on_device, self._stages.device
        sends = [(dist.isend, tensor.detach().to(device).contiguous()) for tensor in outgoing]
        calls = [
            dist.P2POp(call, tensor, group=group, group_peer=peer)
            for call, tensor in (*sends, *((dist.irecv, tensor) for tensor in incoming))
            if tensor.numel()
        ]
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()

    def _write_header(self, value: Any) -> None:
        body = _dumps(value)
        whole = (len(body).to_bytes(8, "little") + body).ljust(_FRAME)
        for part in filter(None, (whole[:_FRAME], whole[_FRAME:])):
            tensor = torch.frombuffer(bytearray(part), dtype=torch.uint8)
            dist.send(tensor, group=self._stages.host, group_dst=self._me + 1)

    def _read_header(self) -> Any:
        whole = self._read(_FRAME)
        if (missing := 8 + int.from_bytes(whole[:8], "little") - _FRAME) > 0:
            whole += self._read(missing)
        return pickle.loads(whole[8:])

    def _read(self, size: int) -> bytearray:
        tensor = torch.frombuffer(part := bytearray(size), dtype=torch.uint8)
        dist.recv(tensor, group=self._stages.host, group_src=self._me - 1)
        return part


def _dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):  # A class of the notebook's, or a local one.
        return bytes(cloudpickle.dumps(value))
