"""Takes bars and logged values to the rank's sink, or draws them in a kernel that runs alone."""

import atexit
import multiprocessing
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nbaccel._display import endings, record, surface
from nbaccel._display.rate_limit import TokenBucket
from nbaccel._display.reports import Ending, Metrics, Progress
from nbaccel._runtime import events, topology

if TYPE_CHECKING:
    from nbaccel._display.view import View


@dataclass
class Call:
    """What one rank has going in the present call or cell."""

    bars_made: Counter[int] = field(default_factory=Counter)
    """For each place in the code, how many bars were made there."""
    unsent: dict[Callable[[], None], None] = field(default_factory=dict)
    """Functions that send what has been held back, in order."""
    overdue: dict[Callable[[], None], None] = field(default_factory=dict)
    """The like, which another thread may call while the rank is stalled."""
    over: bool = False
    left_bars: deque[tuple[endings.Exit, Progress]] = field(
        default_factory=lambda: deque(maxlen=32)
    )
    """The latest bars whose loops were left early, perhaps by an error that is still on its way."""
    ending: Ending | None = None
    """What the bars that are still open have come to, once the call has raised."""

    def send_unsent(self) -> None:
        for send_now in list(self.unsent):
            send_now()


# By rank, since on older TPUs two ranks are threads of one process.
_calls: dict[int, Call] = {}
ranks_share_batches = False
"""As on a mesh. The newest `Accelerator` sets it."""


def call() -> Call:
    rank = topology.current().rank
    if rank not in _calls:
        _calls[rank] = Call()
        if not events.has_sink():
            _kernel_view.expect_end()
    return _calls[rank]


def note_failure(error: BaseException) -> None:
    """Call it while `error` has its frames, which may hold open bars."""
    if going := _calls.get(topology.current().rank):
        going.ending = endings.of(error)
        for place, report in list(going.left_bars):
            if place.was_by(error):
                send(replace(report, ending=going.ending))


def end_call() -> None:
    """Send whatever was held back, and begin afresh."""
    rank = topology.current().rank
    if ending := _calls.get(rank):
        try:
            ending.send_unsent()
        finally:
            ending.over = True
            del _calls[rank]


def send_overdue(rank: int) -> None:
    if going := _calls.get(rank):
        for send_now in list(going.overdue):
            send_now()


def can_draw() -> bool:
    """Whether events will be seen. If not, a bar should write to the terminal by itself."""
    return events.has_sink() or _in_kernel()


def send(event: Progress | Metrics) -> None:
    if events.has_sink():
        events.emit(event)
    elif _in_kernel():
        _kernel_view.show(event)
    elif isinstance(event, Metrics):
        record.latest = record.own.setdefault(event.source, record.Record())
        record.latest.add(topology.current().rank, event)


def _in_kernel() -> bool:
    # A loader's worker inherits the shell but not its connection.
    return surface.kernel_shell() is not None and multiprocessing.parent_process() is None


class _KernelView:
    """The view of a cell in which bars or an `Accelerator` run in the kernel itself."""

    def __init__(self) -> None:
        self._view: View | None = None
        self._waiting: deque[Progress | Metrics] = deque()
        self._drawing = threading.Lock()
        self._endings = TokenBucket(per_second=2, burst=10)
        self._expecting = False

    def expect_end(self) -> None:
        if not self._expecting:
            self._expecting = True
            atexit.register(end_call)
            if shell := surface.kernel_shell():
                shell.events.register("post_run_cell", self._end_cell)

    def show(self, event: Progress | Metrics) -> None:
        self._waiting.append(event)
        # The garbage collector may close a bar in the middle of drawing, so never wait here.
        if self._drawing.acquire(blocking=False):
            try:
                while self._waiting:
                    self._draw(self._waiting.popleft())
            finally:
                self._drawing.release()

    def _draw(self, event: Progress | Metrics) -> None:
        from nbaccel._display.view import View

        view = self._view = self._view or View([0], records=record.own)
        view.bypassed()
        view.handle(0, event)
        # Nothing ticks between events, so a bar that has ended must not wait for its turn.
        if isinstance(event, Progress) and event.closed and self._endings.take():
            view.flush()
        else:
            view.tick()

    def _end_cell(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        try:
            if error is not None:
                note_failure(error)
            end_call()
        finally:
            with self._drawing:
                view, self._view = self._view, None
                if view is not None:
                    view.close(error is not None, isinstance(error, KeyboardInterrupt))


_kernel_view = _KernelView()
