"""Runs a loader's passes one after another, and decides where each one starts."""

import enum
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from nbaccel._data import loops, order, randomness, replay
from nbaccel._data.epochs import Epochs
from nbaccel._data.feeding import Feed
from nbaccel._data.loops import Loop
from nbaccel._data.position import Position, mismatch
from nbaccel._data.reading import Reader, length_of
from nbaccel._data.warn import warn
from nbaccel._runtime import recovery
from nbaccel._runtime.rng import GlobalStates

_NO_POSITION = (
    "To resume with no position, as Accelerate does, pass restore_loader_position=False to "
    "Accelerator or set NBACCEL_RESTORE_LOADER_POSITION=0."
)


class _Phase(enum.Enum):
    BETWEEN = enum.auto()
    """The next pass starts an epoch."""
    RESUMING = enum.auto()
    """The next pass goes on from a position that was loaded."""
    RUNNING = enum.auto()
    """A pass has begun, and has been neither finished nor left."""


class _Checkpoint(NamedTuple):
    """A state that was loaded in the middle of an epoch, kept so that a peek can be undone."""

    state: dict[str, Any]
    training_calls: int


class Passes:
    """The state of one prepared loader.

    A peek is a pass that is left after one batch with no training in it, as by
    `next(iter(loader))`. It uses up no loaded position, and no checkpoint resumes it.
    """

    def __init__(self, reader: Reader, feed: Feed, on_start: Callable[[], None] | None) -> None:
        self.reader, self._feed, self._on_start = reader, feed, on_start
        self.identity = object()
        self._home = loops.here()
        self._epochs = Epochs(reader.loader)
        self._phase = _Phase.BETWEEN
        self._position: Position | None = None
        """That of a pass which is running, was left early or was loaded."""
        self.loop: Loop | None = None
        """The latest pass, unless a failure or a loaded state has come since."""
        self._checkpoint: _Checkpoint | None = None
        self._training_calls_at_start = loops.here().training_calls
        self._was_loaded = self._ranks_may_differ = False
        self._lead: int | None = None
        """The fewest batches that a pass has given before it trained: more under a prefetcher."""
        self._untrained: int | None = None
        """How many batches have gone by since a position was resumed, until one trains."""
        recovery.on_failure(self._after_failure)

    def set_epoch(self, epoch: int) -> None:
        self._undo_peek()
        self._resume_only_if(epoch)
        self._epochs.name(epoch)

    def _resume_only_if(self, epoch: int) -> None:
        if self._phase is _Phase.RESUMING and self._position is not None:
            self._position.was_named = True
            if epoch > self._position.epoch:
                self._phase, self._position, self._checkpoint = _Phase.BETWEEN, None, None

    def run(self, skip: int | None, opened: int) -> Generator[Any, None, None]:
        """One pass, without its first `skip` steps; by default, those of a loaded checkpoint."""
        self._epochs.find_followers()
        # Any other pass is the same at every epoch number, and one rank may take it alone.
        if self._ranks_may_differ and (self._was_loaded or self._epochs.are_followed):
            self.realign()
        self._undo_peek()
        self._close()
        if (asked := self._epochs.asked) is not None:
            self._resume_only_if(asked)
        resumed = self._take_resumed(skip)
        if skip == 0 and resumed is not None and resumed.at_end:
            deque(self._pass(resumed, 0, opened), maxlen=0)  # The caller means the next epoch.
            resumed = None
        if resumed is None and self._on_start is not None:
            self._on_start()
        yield from self._pass(resumed, (skip or 0) * self.reader.rules.per_round, opened)
        is_empty = self.loop is not None and not self.loop.steps
        if is_empty and resumed and skip is None and not resumed.was_named:
            warn(
                f"This pass is empty: the checkpoint was saved at the last batch of epoch "
                f"{resumed.epoch}. If your loop counts this pass as the next epoch, it has lost "
                f"one: call `loader.set_epoch(epoch)` before each pass. {_NO_POSITION}"
            )

    def _take_resumed(self, skip: int | None) -> Position | None:
        if self._phase is not _Phase.RESUMING or (position := self._position) is None:
            self._checkpoint = None
            return None
        self._phase = _Phase.BETWEEN
        if skip is None or (skip == 0 and position.at_end):
            return position
        wanted = skip * self.reader.rules.per_round
        if wanted == position.consumed(self.reader):
            return position
        return Position(position.epoch, position.host, position.generators, wanted)

    def _pass(self, resumed: Position | None, skip: int, opened: int) -> Iterator[Any]:
        here, reader = loops.here(), self.reader
        position = resumed or Position(
            self._epochs.number, GlobalStates.now(), self._states(), skip
        )
        self._epochs.begin(position.epoch)
        length = None
        if length_of(reader.loader) is not None:
            length = reader.steps(position.consumed(reader))
        loop = Loop(self.identity, length, reader.interleaved, opened)
        if here is not self._home:
            self._home.elsewhere, self._home.elsewhere_time = loop, self._home.time
        self._phase, self._position, self.loop = _Phase.RUNNING, position, loop
        trained_before = here.training_calls
        if resumed and position.consumed(reader) and not position.at_end:
            self._untrained = 0
        try:
            loaded = replay.resume(reader, position) if resumed else reader.read(position.start)
            for batch, step in replay.record(reader, position, loaded, self._feed):
                here.advance(loop, step)
                try:
                    yield batch
                finally:
                    self._after_batch(loop)
            loop.is_exhausted, is_over, self._checkpoint = True, True, None
        except BaseException as reason:
            position.is_idle = here.training_calls == trained_before
            is_peek = isinstance(reason, GeneratorExit) and len(loop.steps) == 1
            has_trained = trained_before > self._training_calls_at_start
            is_over = position.is_idle and (is_peek or has_trained)
            raise
        finally:
            if self.loop is loop:
                self._close()
                self._position = None if is_over else self._position
            here.leave(loop)

    def _after_batch(self, loop: Loop) -> None:
        if self.loop is not loop or self._untrained is None:
            return
        if not loop.trained.first:
            self._untrained += 1
            return
        skipped, self._untrained = self._untrained + 1 - (self._lead or 1), None
        if skipped > 0:
            warn(
                f"load_state() put this loader back where it was, and then {skipped} of its "
                "batches went by with no backward(). If your loop skips the batches that were done "
                "before the checkpoint, it has skipped twice: leave that to the loader, or to "
                f"skip_first_batches(). {_NO_POSITION}"
            )

    def _least_lead(self) -> int | None:
        present = self.loop.trained.first if self.loop else None
        return min(filter(None, (self._lead, present)), default=None)

    def _close(self) -> None:
        if self._phase is _Phase.RUNNING and self.loop is not None:
            self._phase, self._lead = _Phase.BETWEEN, self._least_lead()
            is_one_look = len(self.loop.steps) == 1 and not self.loop.trained.first
            self._epochs.end(was_peek=is_one_look and not self.loop.is_exhausted)
            loops.here().leave(self.loop)

    def _undo_peek(self) -> None:
        if self._checkpoint is None or self.loop is None or len(self.loop.steps) != 1:
            return
        if self._checkpoint.training_calls == loops.here().training_calls:
            self._close()
            self._restore(self._checkpoint.state)

    def _after_failure(self) -> None:
        loops.here().leave_all()
        self._close()
        self.loop, self._ranks_may_differ = None, True

    def realign(self) -> None:
        """After a failure, go on as the rank that had come furthest. Every rank calls this."""
        if not self._ranks_may_differ:
            return
        position, is_resuming = self._position, self._phase is _Phase.RESUMING
        at = ((position.epoch, position.skip), position.progress) if position else (None, None)
        mine = (self._epochs.number, is_resuming, *at)
        told = self.reader.communicator.exchange(order.CALL, mine)
        epochs, resuming, beginnings, progress = zip(*told, strict=True)
        self._ranks_may_differ = False
        if max(epochs) != self._epochs.number:
            self._epochs.expect(max(epochs))
        if position is None or len(set(beginnings)) > 1:
            self._position = None
        elif max(progress) != position.progress:
            position.steps, position.at_end = max(progress)
            position.ahead.clear()
        if is_resuming and not (all(resuming) and self._position):
            self._phase = _Phase.BETWEEN

    def _states(self) -> list[Any]:
        return randomness.states_of(replay.generators(self.reader))

    def state_dict(self) -> dict[str, Any]:
        if self._phase is not _Phase.RUNNING:
            self._undo_peek()
        position = self._position
        # A loop that is left early is there to be resumed, unless it is a look at a few batches
        # in a run that trains.
        has_trained = loops.here().training_calls > self._training_calls_at_start
        if position is not None and position.is_idle and has_trained:
            position = None
        return {
            "epoch": self._epochs.number,
            "generators": self._states(),
            "pass": position and position.state_dict(self.reader),
            "lead": self._least_lead(),
            "read_ahead": self._is_read_ahead(),
        }

    def _is_read_ahead(self) -> bool:
        """Whether the latest pass trains at all but its first batches, or is another thread's."""
        if self.loop is None:
            return False
        uses = self.loop.trained
        is_steady = uses.latest - uses.first + 1 == uses.batches > 1
        return self.loop is self._home.elsewhere or (is_steady and self._least_lead() != 1)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epochs.forget_calls()
        self._restore(state)
        if self._position is not None and (doubt := mismatch(state["pass"], self.reader)):
            warn(
                f"The checkpoint was saved in the middle of an epoch, and {doubt}. Some samples "
                "of that epoch may be missed or repeated. Resume with the same loader and ranks, "
                "or from a checkpoint saved between epochs."
            )
        if self._position is not None and state.get("read_ahead"):
            warn(
                "The checkpoint was saved in a loop that seemed to read its loader ahead, as a "
                "prefetcher does. The batches that it had read and not trained on count as done, "
                "and will be missed. Loop over the prepared loader itself, or save between epochs."
            )

    def _restore(self, state: dict[str, Any]) -> None:
        self.loop, self._was_loaded, self._ranks_may_differ = None, True, False
        self._phase, self._position, self._checkpoint = _Phase.BETWEEN, None, None
        self._lead, self._untrained = state.get("lead"), None
        self.reader.restart_workers()
        self._epochs.expect(state["epoch"])
        randomness.set_states(replay.generators(self.reader), state["generators"])
        if state["pass"] is not None:
            self._position = Position.from_state_dict(state["pass"], self.reader)
            self._phase = _Phase.RESUMING
            self._checkpoint = _Checkpoint(state, loops.here().training_calls)
