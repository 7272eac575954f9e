"""A whole copy of each model on every TPU core, with gradients averaged inside XLA's graph."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbaccel._bigmodel.weights import list_weights
from nbaccel._config.settings import Settings
from nbaccel._data.feeding import one_ahead
from nbaccel._engine.options import DistributedType, InitProcessGroupKwargs
from nbaccel._engine.strategy import Context, Strategy
from nbaccel._runtime import nested, recovery, topology, torch_compat, wrappers
from nbaccel._runtime.communicator import Communicator, LocalCommunicator
from nbaccel._strategies import shards, state
from nbaccel._strategies.xla import chips, replicas
from nbaccel.errors import ConfigError

_replica = threading.local()


class Xla(Strategy):
    kind = DistributedType.XLA

    @classmethod
    def connect(cls, settings: Settings, group: InitProcessGroupKwargs) -> Communicator:
        communicator: Communicator | None = getattr(_replica, "communicator", None)
        if communicator is None:
            communicator = _replica.communicator = _connect()
        return communicator

    def __init__(self, context: Context) -> None:
        if context.settings.mixed_precision == "fp16":
            raise ConfigError('A TPU has no fp16. Use mixed_precision="bf16".')
        super().__init__(context)

    def prepare_model(self, model: nn.Module, place: bool) -> nn.Module:
        # Not `model.to`, which unties weights on this device.
        for weight in list_weights(model):
            old = weight.tensor
            weight.replace(
                self.communicator.broadcast(old).to(self.device if place else old.device)
            )
        recovery.cannot_regroup(model, "XLA")
        return super().prepare_model(model, place)  # Recurrent layers follow their weights in `to`.

    def feed(self, batches: Iterator[Any], non_blocking: bool) -> Iterator[Any]:
        sent = (nested.send_to_device(batch, self.device) for batch in batches)
        _mark_step()
        # The next is sent while the device works on the step just marked.
        for batch in one_ahead(sent):
            yield batch
            _mark_step()

    def finish_gradients(self, optimizer: Optimizer) -> None:
        from torch_xla.core import xla_model

        ranks = self.communicator.topology.world_size
        parameters = wrappers.parameters_of(optimizer)
        if ranks > 1 and (gradients := [p.grad for p in parameters if p.grad is not None]):
            xla_model.all_reduce("sum", gradients, scale=1 / ranks)

    @torch.no_grad()
    def clip_grad_norm_(
        self, parameters: Sequence[Tensor], max_norm: float, norm_type: float
    ) -> Tensor:
        # torch_xla's replacement for torch's reads the device for the infinity norm.
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, float(norm_type), foreach=False)
        self.scale_gradients(parameters, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        result = super().step(optimizer, closure)
        # Now, so that one rank may read the loss or a weight without the others.
        _mark_step()
        return result

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        _mark_step()
        weights = state.ModelState(wrappers.plain(model)).get()
        return shards.all_whole(weights, lambda v: v.cpu() if isinstance(v, Tensor) else v)


def _connect() -> Communicator:
    chips.require_library()
    if not torch_compat.xla_has_started():
        _start_alone()
    import torch_xla

    me, device = replicas.current(), torch_xla.device()
    if me != topology.current():
        topology.assign(me)  # `torch_xla.launch` started this replica.
    if me.world_size == 1:
        return LocalCommunicator(me, device)
    from nbaccel._strategies.xla.communicator import HostCommunicator

    return HostCommunicator(me, device)


def _start_alone() -> None:
    if topology.current().world_size > 1:
        raise ConfigError(
            "These ranks were not started for a TPU. Use notebook_launcher, %%distributed or "
            "`nbaccel launch --tpu`."
        )
    chips.available()
    replicas.start(0, chips.Chips(1))


def _mark_step() -> None:
    import torch_xla

    torch_xla.sync()
