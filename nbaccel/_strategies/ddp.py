"""A whole copy of each model on every rank, through `DistributedDataParallel`."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nbaccel._engine import models
from nbaccel._engine.options import DistributedDataParallelKwargs, DistributedType, find
from nbaccel._engine.strategy import Context, Strategy
from nbaccel._runtime import groups, wrappers
from nbaccel._runtime.communicator import Communicator
from nbaccel._strategies.replica import Replica
from nbaccel.errors import ConfigError

_TYPES = {
    "cpu": DistributedType.MULTI_CPU,
    "xpu": DistributedType.MULTI_XPU,
    "npu": DistributedType.MULTI_NPU,
}


class DataParallel(Strategy):
    """With one rank, it adds nothing to the defaults."""

    @classmethod
    def distributed_type(cls, communicator: Communicator) -> DistributedType:
        if communicator.topology.world_size == 1:
            return DistributedType.NO
        return _TYPES.get(communicator.device.type, DistributedType.MULTI_GPU)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = find(context.handlers, DistributedDataParallelKwargs)
        self._replicas: list[Replica] = []

    def prepare_model(self, model: nn.Module, place: bool) -> nn.Module:
        if self.communicator.topology.world_size == 1 or isinstance(model, DistributedDataParallel):
            groups.announce_world()  # The user may have made it since this Accelerator.
            return super().prepare_model(model, place)
        if (size := getattr(model, "_tp_size", None) or 1) > 1:
            raise ConfigError(
                f"transformers has divided this model among {size} ranks, which need the same "
                f"batches. Give Accelerator a ParallelismConfig(tp_size={size})."
            )
        if place:
            model.to(self.device)
        replica = Replica(self.transform(model), self.precision, self.communicator, self._options)
        return models.routed(replica)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[object]:
        if isinstance(route := models.route_of(model), Replica):
            return route.no_sync()
        if isinstance(own := wrappers.unprepared(model), DistributedDataParallel):
            return own.no_sync()
        return nullcontext()

    @contextmanager
    def join(self, prepared: Sequence[Any]) -> Iterator[None]:
        if self.communicator.topology.world_size == 1:
            yield
            return
        joinables = [found for found in map(_joinable, prepared) if found is not None]
        # Ranks that have run out add no gradient, so they must not count in its mean.
        with Join(joinables, divide_by_initial_world_size=False) if joinables else nullcontext():
            yield
        for joinable in joinables:
            Join([joinable], enable=False)  # Or each later step would still wait for stragglers.

    def backward(self, loss: Tensor, last: bool, **kwargs: Any) -> None:
        keeps_graph = bool(kwargs.get("retain_graph") or kwargs.get("create_graph"))
        try:
            for replica in self._replicas:
                replica.before_backward(loss, keeps_graph)
            super().backward(loss, last, **kwargs)
        finally:
            for replica in self._replicas:
                replica.after_backward()

    def finish_gradients(self, optimizer: Optimizer) -> None:
        for replica in self._replicas:
            replica.finish(optimizer)

    def before_save(self) -> None:
        for replica in self._replicas:
            replica.settle_buckets()

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        buckets = [replica.bucket_order() for replica in self._replicas]
        return {**super().state_dict(parameters), "buckets": buckets}

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        for replica, order in zip(self._replicas, state["buckets"], strict=False):
            replica.adopt_bucket_order(order)
        super().load_state_dict(state, parameters)

    def track(self, prepared: Sequence[nn.Module]) -> None:
        self._replicas = [r for r in map(models.route_of, prepared) if isinstance(r, Replica)]


def _joinable(prepared: Any) -> Any:
    route = models.route_of(prepared)
    return route.ddp if isinstance(route, Replica) else wrappers.unprepared(prepared)
