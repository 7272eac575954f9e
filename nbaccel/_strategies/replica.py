"""One rank's copy of a model, whose gradients are averaged however they were computed."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from nbaccel._display.columns import listed
from nbaccel._engine.models import Route
from nbaccel._engine.options import DistributedDataParallelKwargs
from nbaccel._engine.precision import Precision
from nbaccel._runtime import collectives, nested, recovery, torch_compat, wrappers
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.torch_compat import DDP_IGNORES
from nbaccel._strategies import hooks
from nbaccel.errors import ConfigError

_NOT_FOR_TORCH = ("comm_hook", "comm_wrapper", "comm_state_option")

_newest: WeakValueDictionary[int, "Replica"] = WeakValueDictionary()


def replicated_models() -> list[nn.Module]:
    """The living models that `prepare` has replicated, oldest first."""
    return [replica.model for replica in list(_newest.values())]


class _MethodRunner(nn.Module):
    """What DDP wraps, so that it can run any of the model's methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        setattr(self, DDP_IGNORES, [f"model.{name}" for name in getattr(model, DDP_IGNORES, ())])

    def forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)


@dataclass
class _Passes:
    """What DDP has seen. Autograd holds on to this, so it must not refer to the model."""

    is_armed: bool = False
    """Whether DDP will reduce the next backward pass. It reduces one for each forward pass."""
    forwards: int = 0
    """How many there have been since the last gradient arrived."""
    arrivals: int = 0
    was_reduced: bool = False
    """Whether DDP was armed when the last gradient arrived."""
    arrived: set[int] = field(default_factory=set)
    """The watched parameters that have had a gradient since the last forward pass."""
    is_ours: bool = False
    """Whether `accelerator.backward` is running, which says where a pass begins and ends."""
    may_be_unseen: bool = False
    """Whether this loop may make backward passes that DDP knows nothing of."""

    def arrive(self, number: int, _gradients: object) -> None:
        if self.forwards:
            self.arrived.clear()
        if not self.is_ours:
            self.may_be_unseen = True
            self.is_armed &= number not in self.arrived  # Or this is a second pass.
        self.arrived.add(number)
        self.arrivals += 1
        self.forwards, self.was_reduced = 0, self.is_armed


class Replica(Route):
    """DDP reduces during the backward pass. What it cannot see is reduced before the update."""

    def __init__(
        self,
        model: nn.Module,
        precision: Precision,
        communicator: Communicator,
        options: DistributedDataParallelKwargs,
    ) -> None:
        super().__init__(model, precision)
        self._communicator, self._options = communicator, options
        self._local = False
        self._passes = _Passes()
        self._accumulators: list[Node] = []
        self._hooks: list[RemovableHandle] = []
        self._is_first_update = True
        self._arrivals_at_update: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self.ddp: DistributedDataParallel | None = None
        if earlier := _newest.get(id(model)):
            earlier._retire()
        _newest[id(model)] = self
        self._require_same_model()
        self._build()
        recovery.on_failure(self._distrust_last_pass)

    def _distrust_last_pass(self) -> None:
        """Its reducer may be replaced, and a new one knows nothing of that forward pass."""
        self._passes.is_armed = self._passes.was_reduced = False

    def _has_lost_its_group(self) -> bool:
        return self.ddp is not None and self.ddp.process_group is not dist.group.WORLD

    def _require_same_model(self) -> None:
        mine = [(name, tuple(p.shape), p.requires_grad) for name, p in self._named()]
        told = self._communicator.exchange("prepare()", [entry[1:] for entry in mine])
        if any(each != told[0] for each in told):
            pairs = enumerate(zip(*told, strict=False))
            at = next((n for n, entries in pairs if len(set(entries)) > 1), min(map(len, told)))
            rows = (
                f"shape {each[at][0]}, requires_grad={each[at][1]}" if at < len(each) else "none"
                for each in told
            )
            name = mine[at][0] if at < len(mine) else f"parameter {at}"
            raise collectives.refuse("prepare()", name, "the ranks built different models.", rows)

    def _named(self) -> list[tuple[str, nn.Parameter]]:
        ignored = getattr(self.model, DDP_IGNORES, ())
        named = [(name, p) for name, p in self.model.named_parameters() if name not in ignored]
        if lazy := [name for name, p in named if nn.parameter.is_lazy(p)]:
            raise ConfigError(f"{lazy[0]} has no shape yet. Run the model once before prepare().")
        return named

    def _build(self) -> None:
        named = self._named()
        self._names = [name for name, p in named if p.requires_grad]
        self._tracked = [p for _, p in named if p.requires_grad]
        self._frozen = [p for _, p in named if not p.requires_grad]
        self._order: list[int] | None = None
        if not self._tracked:
            return
        arguments = {k: v for k, v in self._options.to_kwargs().items() if k not in _NOT_FOR_TORCH}
        places = {p.device for _, p in named}
        if len(places) == 1 and self._communicator.device.type != "cpu":
            arguments["device_ids"] = [p for p in places if p.type != "cpu"] or None
        with warnings.catch_warnings():
            # Its successor is not in every torch that we run on, and means something else.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            self.ddp = DistributedDataParallel(_MethodRunner(self.model), **arguments)
        hooks.register(self.ddp, self._options)
        self._accumulators = [get_gradient_edge(parameter).node for parameter in self._tracked]
        self._is_first_update = True
        self._watch_all()

    def _watch_all(self) -> None:
        """Note the arrival of gradients at every parameter, from now on."""
        for number in range(len(self._hooks), len(self._accumulators)):
            arrive = partial(self._passes.arrive, number)
            self._hooks.append(self._accumulators[number].register_prehook(arrive))

    def _watch_only(self, count: int) -> None:
        while len(self._hooks) > count:
            self._hooks.pop().remove()

    def _retire(self) -> None:
        """Take this reducer's hooks off the parameters."""
        if self.ddp is not None:
            torch_compat.remove_autograd_hooks(self.ddp)
        self._watch_only(0)
        self.ddp, self._accumulators = None, []
        self._passes = _Passes(arrivals=self._passes.arrivals)

    def attribute(self, name: str) -> Any:
        # What code written for a bare DDP module reaches for.
        if name == "module":
            return self.model
        if name == "no_sync":
            return self.no_sync
        if self.ddp is None or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.ddp, name)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._local = self._local, True
        try:
            yield
        finally:
            self._local = before

    def forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._has_lost_its_group():
            self._retire()
            self._communicator.barrier("forward()")  # Makes the new group, if no one has.
            self._build()
        trains = torch.is_grad_enabled()
        # DDP would wait for ever for a parameter that has been frozen since `prepare`.
        ddp = self.ddp if not trains or all(p.requires_grad for p in self._tracked) else None
        if trains and (ddp is not None or any(p.requires_grad for p in self._tracked)):
            self._passes.forwards += 1
            self._passes.is_armed = ddp is not None and not self._local
            self._passes.was_reduced &= self._passes.is_armed
        if ddp is None:
            return self.cast(call, *args, **kwargs)
        if trains:
            self._require_all_used()
        ddp.require_backward_grad_sync = not self._local
        return ddp(self.cast, call, *args, **kwargs)

    def method(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Only its result shows whether this is training. `save_pretrained` on one rank is not.
        result = self.cast(call, *args, **kwargs)
        if not torch.is_grad_enabled() or all(t.grad_fn is None for t in nested.tensors(result)):
            return result
        # DDP copies rank 0's buffers, which autograd may have saved by now.
        with torch_compat.preserve_versions(tuple(self.model.buffers())):
            return self.forward(lambda: result)

    def _require_all_used(self) -> None:
        assert self.ddp is not None
        try:
            torch_compat.check_reducer_finalized(self.ddp)
        except RuntimeError as error:
            found = re.search(r"did not receive grad for rank \d+:([\d ]*)", str(error))
            names = [self._names[int(index)] for index in found[1].split()] if found else []
            names = names or [
                n for n, p in zip(self._names, self._tracked, strict=True) if p.grad is None
            ]
            raise RuntimeError(
                f"These parameters got no gradient on rank {self._communicator.topology.rank}, so "
                f"the ranks cannot average theirs: {listed(names, most=20)}.\n"
                "Freeze them with `requires_grad_(False)`. If only some steps use them, pass "
                "`kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)]` "
                "to Accelerator."
            ) from None

    def before_backward(self, loss: Tensor, keeps_graph: bool) -> None:
        passes, ddp = self._passes, self.ddp
        if ddp is None or self._has_lost_its_group():
            return
        passes.is_ours = True
        if keeps_graph or (passes.was_reduced and not passes.forwards):
            passes.may_be_unseen = True  # This pass or the next may add to averaged gradients.
            self._watch_all()
        if not passes.forwards:
            passes.is_armed = False
        elif passes.forwards > 1 and passes.is_armed and ddp.find_unused_parameters:
            # DDP takes as unused whatever the last call alone did not use.
            ddp.reducer.prepare_for_backward([loss])

    def after_backward(self) -> None:
        self._passes.is_ours = False
        self._passes.is_armed &= self._passes.forwards > 0

    def finish(self, optimizer: Optimizer) -> None:
        """Average the gradients that DDP has not: those of `model.encoder(x)`, for instance."""
        if self._local:
            return
        passes = self._passes
        is_seen = passes.was_reduced and passes.arrivals != self._arrivals_at_update.get(optimizer)
        self._arrivals_at_update[optimizer] = passes.arrivals
        passes.is_armed &= passes.forwards > 0
        if self.ddp is not None and not self._has_lost_its_group():
            self._require_all_used()
            if passes.may_be_unseen:
                self._watch_all()
            elif self._is_first_update and not self.ddp.find_unused_parameters:
                # In a plain loop one parameter speaks for all, and costs next to nothing.
                self._watch_only(1)
        self._is_first_update = False
        missed = [p for p in self._frozen + ([] if is_seen else self._tracked) if p.requires_grad]
        if missed:
            own = set(map(id, wrappers.parameters_of(optimizer)))
            if missed := [p for p in missed if id(p) in own]:
                self._average(missed)
                if not is_seen:  # A static graph may never use the first parameter.
                    self._watch_all()

    @torch.no_grad()
    def _average(self, parameters: list[nn.Parameter]) -> None:
        communicator = self._communicator
        mine = [None if p.grad is None else p.grad.is_sparse for p in parameters]
        told = communicator.exchange("optimizer.step()", mine)
        kinds: dict[torch.dtype, list[tuple[nn.Parameter, bool]]] = {}
        for parameter, forms in zip(parameters, zip(*told, strict=True), strict=True):
            if set(forms) != {None}:
                kinds.setdefault(parameter.dtype, []).append((parameter, any(forms)))
        for group in kinds.values():
            dense = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p, _ in group]
            flat = torch.cat([gradient.reshape(-1) for gradient in dense]) / len(told)
            means = communicator.all_reduce(flat).split([gradient.numel() for gradient in dense])
            for (parameter, is_sparse), gradient, mean in zip(group, dense, means, strict=True):
                gradient.copy_(mean.view(gradient.shape))
                parameter.grad = gradient.to_sparse(1) if is_sparse else gradient

    def _ddp_if_order_matters(self) -> DistributedDataParallel | None:
        """With three ranks or more, the rounding of a sum depends on its place in a bucket."""
        if self.ddp is None or self._communicator.topology.world_size < 3 or self.ddp.static_graph:
            return None
        return self.ddp

    def settle_buckets(self) -> None:
        """Do now what DDP would at its second forward pass. Every rank calls this."""
        ddp = self._ddp_if_order_matters()
        if ddp is not None and torch_compat.bucket_rebuilder(ddp.reducer)():
            torch_compat.set_rebuilt_buckets(ddp, True)

    def bucket_order(self) -> list[int] | None:
        """The order that DDP has settled on, if it has."""
        if (ddp := self._ddp_if_order_matters()) is None:
            return None
        is_sparse = any(getattr(module, "sparse", False) for module in ddp.modules())
        if is_sparse or not torch_compat.has_rebuilt_buckets(ddp):
            return None
        if self._order is None:  # Asking costs as much memory as the gradients.
            numbers = {id(parameter): number for number, parameter in enumerate(self._tracked)}
            buckets = torch_compat.empty_buckets(ddp.reducer)
            self._order = [numbers[id(p)] for bucket in buckets for p in bucket.parameters()]
        return self._order

    def adopt_bucket_order(self, order: list[int] | None) -> None:
        """Have DDP see gradients arrive in `order` once, as it did in the run that was saved."""
        ddp = self.ddp
        if ddp is None or ddp.find_unused_parameters or len(order or ()) != len(self._tracked):
            return
        if torch_compat.has_rebuilt_buckets(ddp) or not all(p.requires_grad for p in self._tracked):
            return
        was_unseen = self._passes.may_be_unseen
        with torch.enable_grad():
            self.forward(lambda: None)
            for number in order or ():
                parameter = self._tracked[number]
                parameter.backward(torch.zeros_like(parameter))
        for parameter in self._tracked:
            parameter.grad = None
        self._distrust_last_pass()
        self._passes.may_be_unseen = was_unseen
