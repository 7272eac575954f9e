"""Times every DataLoader and DDP module, whichever library made it, on the rank's stopwatch."""

import functools
from typing import Any

from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from nbaccel._data import rows
from nbaccel._runtime import store_barrier, torch_compat
from nbaccel._timing import stopwatch
from nbaccel._timing.stopwatch import LOADING, WAITING, Spending, Stopwatch


def install() -> None:
    iterator = torch_compat.LoaderIterator
    take, build = iterator.__next__, DistributedDataParallel.__init__

    @functools.wraps(take)
    def __next__(self: Any) -> Any:
        return stopwatch.next_batch(take, self, rows.size_of)

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        if (own := stopwatch.of_this_thread()) is not None:
            _time_gradient_exchange(self, own)

    iterator.__next__ = __next__
    DistributedDataParallel.__init__ = __init__  # type: ignore[method-assign]
    _count_as(LOADING, DataLoader, "__iter__")
    _count_as(WAITING, DistributedDataParallel, torch_compat.DDP_BUFFER_SYNC)
    for name in ("wait_for_keys", "wait_for_change"):
        _count_as(WAITING, store_barrier, name)


def _count_as(activity: int, owner: object, name: str) -> None:
    if (plain := getattr(owner, name, None)) is None:
        return

    def timed(*args: Any, **kwargs: Any) -> Any:
        with Spending(activity):
            return plain(*args, **kwargs)

    timed.__code__ = timed.__code__.replace(co_name=name)
    setattr(owner, name, functools.update_wrapper(timed, plain))


def _time_gradient_exchange(ddp: DistributedDataParallel, own: Stopwatch) -> None:
    """DDP waits in a callback that it queues with the last gradient. Ours go on each side of it."""

    def begin_wait() -> None:
        if own.activity != WAITING:
            torch_compat.after_backward(functools.partial(own.switch, own.switch(WAITING)))

    def on_gradient(_: object) -> None:
        torch_compat.after_backward(begin_wait)

    trained = [each for each in ddp.parameters() if each.requires_grad]
    # The reducer keeps these nodes alive. Either parameter may be unused in a step.
    for parameter in {*trained[:1], *trained[-1:]}:
        get_gradient_edge(parameter).node.register_prehook(on_gradient)
