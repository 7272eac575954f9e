"""The loader that `prepare` returns: it counts epochs, and can resume in the middle of one."""

import dataclasses
import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from nbaccel._data import loops, order, randomness
from nbaccel._data.epochs import Epochs
from nbaccel._data.loops import Loop, Step
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._data.randomness import Host
from nbaccel._data.reading import Reader, Start, length_of
from nbaccel._runtime import recovery
from nbaccel._runtime.communicator import Communicator
from nbaccel.errors import ConfigError

Feed = Callable[[Iterator[Any]], Iterator[Any]]


@dataclass
class _Place:
    """How a pass began, and how far it has got."""

    epoch: int
    host: Host
    generators: list[Any]
    skip: int = 0
    """How many of the user's loader's batches it left out."""
    steps: int = 0
    """How many batches this rank has been given since."""
    at_end: bool = False
    is_idle: bool = False
    """Whether it was left early with no training in it."""
    was_named: bool = False
    """Whether `set_epoch` has said that this is the epoch to go on with."""
    ahead: deque[tuple[Host, list[Any]]] = field(default_factory=deque)
    """The generators' states before each batch that is loaded and not yet given."""

    @property
    def progress(self) -> tuple[int, bool]:
        return self.steps, self.at_end


class PreparedLoader(DataLoader[Any]):
    """Gives this rank its share of a loader's batches. Other attributes are that loader's."""

    _OWN = frozenset(
        ("_reader", "_feed", "_on_start", "_epochs", "_place", "_resumes", "_loop", "_born")
    ) | {"_is_open", "_was_loaded", "_in_doubt", "_unused"}

    def __init__(
        self,
        loader: DataLoader[Any],
        communicator: Communicator,
        options: DataLoaderConfiguration,
        feed: Feed = iter,
        on_start: Callable[[], None] | None = None,
    ) -> None:
        self._reader = Reader(loader, communicator, options)
        self._feed, self._on_start = feed, on_start
        self._epochs = Epochs(loader)
        self._place: _Place | None = None
        self._resumes = False
        self._unused: tuple[dict[str, Any], int] | None = None
        """A loaded state, and the count of training calls then, until a pass makes use of it."""
        self._loop: Loop | None = None
        self._born = loops.here().training_calls
        self._is_open = self._was_loaded = self._in_doubt = False
        recovery.on_failure(self._after_failure)

    def _nbaccel_plain(self) -> DataLoader[Any]:
        return self._reader.loader

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._reader.loader], 0)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN:
            raise AttributeError(name)
        return getattr(self._reader.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            vars(self)[name] = value
        else:
            setattr(self._reader.loader, name, value)

    def __len__(self) -> int:
        return self._reader.steps()

    @property
    def total_batch_size(self) -> int | None:
        """Samples in each step, over all ranks."""
        size = self._reader.rules.share_size
        return size and size * self._reader.communicator.topology.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch given last was the last of its epoch."""
        return bool(self._loop and self._loop.steps and self._loop.steps[-1].last)

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. Without this, each pass has the number after the last one's."""
        self._undo_look()
        if self._resumes and self._place is not None:
            self._place.was_named = True
            if epoch > self._place.epoch:
                self._place, self._resumes, self._unused = None, False, None
        self._epochs.set(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self.batches()

    def batches(self, skip: int | None = None) -> Iterator[Any]:
        """One pass, without its first `skip` steps; by default, those of a loaded checkpoint."""
        here, reader = loops.here(), self._reader
        # Any other pass is the same at every epoch number, and one rank may take it alone.
        if self._in_doubt and (self._was_loaded or self._epochs.are_followed):
            self.realign()
        self._undo_look()
        resumed = self._resumed(skip)
        self._unused = self._unused if resumed else None
        self._close(here)
        if skip == 0 and resumed is not None and resumed.at_end:
            deque(self._pass(here, resumed, None), maxlen=0)  # The caller means the next epoch.
            resumed = None
        if resumed is None and self._on_start is not None:
            self._on_start()
        yield from self._pass(here, resumed, skip and skip * reader.rules.per_round)
        is_empty = self._loop is not None and not self._loop.steps
        if is_empty and resumed and skip is None and not resumed.was_named:
            warnings.warn(
                f"This pass is empty: the checkpoint was saved at the last batch of epoch "
                f"{resumed.epoch}. If your loop counts this pass as the next epoch, it has lost "
                "one: call `loader.set_epoch(epoch)` before each pass.",
                stacklevel=2,
            )

    def _undo_look(self) -> None:
        """`next(iter(loader))` between `load_state` and training does not use up the place."""
        if self._unused is not None and self._loop is not None and len(self._loop.steps) == 1:
            (state, calls), here = self._unused, loops.here()
            if calls == here.training_calls:
                self._close(here)
                self.load_state_dict(state)

    def _after_failure(self) -> None:
        self._close(loops.here())
        self._loop, self._in_doubt = None, True

    def realign(self) -> None:
        """After a failure, go on as the rank that had come furthest. Every rank calls this."""
        if not self._in_doubt:
            return
        place = self._place
        at = (None, None) if place is None else ((place.epoch, place.skip), place.progress)
        mine = (self._epochs.number, self._resumes, *at)
        told = self._reader.communicator.exchange(order.CALL, mine)
        epochs, resumes, beginnings, progress = zip(*told, strict=True)
        self._in_doubt, self._resumes = False, all(resumes)
        if max(epochs) != self._epochs.number:
            self._epochs.expect(max(epochs))
        if place is None or len(set(beginnings)) > 1:
            self._place, self._resumes = None, False
        elif max(progress) != place.progress:
            place.steps, place.at_end = max(progress)
            place.ahead.clear()

    def _resumed(self, skip: int | None) -> _Place | None:
        place, self._resumes = self._place if self._resumes else None, False
        if place is None or skip is None or (skip == 0 and place.at_end):
            return place
        wanted = skip * self._reader.rules.per_round
        if wanted == self._position(place):
            return place
        return _Place(place.epoch, place.host, place.generators, wanted)

    def _position(self, place: _Place) -> int:
        return place.skip + place.steps * self._reader.rules.per_round

    def _pass(self, here: loops.Loops, resumed: _Place | None, skip: int | None) -> Iterator[Any]:
        reader = self._reader
        place = resumed or self._fresh(skip or 0)
        self._epochs.set(place.epoch)
        length = None if length_of(reader.loader) is None else reader.steps(self._position(place))
        loop = Loop(length, reader.interleaved)
        self._place, self._loop, self._is_open = place, loop, True
        trained_before = here.training_calls
        coming: deque[Step] = deque()
        try:
            loaded = self._replayed(place) if resumed else reader.read(self._start(place))
            for batch in self._feed(self._noted(loaded, place, coming)):
                step = coming.popleft()
                if len(place.ahead) > len(coming):
                    place.ahead.popleft()
                place.steps, place.at_end = place.steps + 1, step.last
                here.advance(loop, step)
                yield batch
            here.completed, is_over, self._unused = loop, True, None
        except BaseException as reason:
            place.is_idle = here.training_calls == trained_before
            is_look = isinstance(reason, GeneratorExit) and len(loop.steps) == 1
            is_over = place.is_idle and (is_look or trained_before > self._born)
            if here.current is loop and loop.time == here.time and place.at_end:
                here.completed = loop  # As under `zip(range(len(loader)), loader)`.
            raise
        finally:
            if self._loop is loop:
                self._close(here)
                self._place = None if is_over and not self._resumes else self._place
            here.leave(loop)

    def _close(self, here: loops.Loops) -> None:
        if self._loop is not None and self._is_open:
            self._is_open = False
            here.leave(self._loop)
            self._epochs.expect(self._epochs.begun + 1)

    def _fresh(self, skip: int) -> _Place:
        states = randomness.states_of(self._generators())
        return _Place(self._epochs.number, Host.now(), states, skip)

    def _generators(self) -> list[Any]:
        return randomness.generators_of(self._reader.loader, self._reader.loader.collate_fn)

    def _loading_generators(self) -> list[Any]:
        """Those that loading a batch in this process may draw from."""
        if not self._reader.draws_as_it_loads:
            return []
        return randomness.generators_of(self.dataset, self._reader.loader.collate_fn)

    @staticmethod
    def _start(place: _Place) -> Start:
        return Start(place.epoch, place.host.seed(place.epoch), place.skip)

    def _replayed(self, place: _Place) -> Iterator[tuple[Any, Step]]:
        reader, loading = self._reader, self._loading_generators()
        if not reader.loader.num_workers:
            # Indices can be skipped unloaded. Workers' generators have to go through the batches.
            place.skip, place.steps = self._position(place), 0
        present = randomness.states_of(loading)
        randomness.set_states(self._generators(), place.generators)
        with place.host.in_force():
            loaded = reader.read(self._start(place))
            deque(islice(loaded, place.steps), maxlen=0)
        randomness.set_states(loading, present)
        return loaded

    def _noted(
        self, loaded: Iterator[tuple[Any, Step]], place: _Place, coming: deque[Step]
    ) -> Iterator[Any]:
        """The batches alone, for a feed that may take some ahead of their steps."""
        loading, draws = self._loading_generators(), self._reader.draws_as_it_loads
        taken_before, place.ahead = place.ahead, deque()
        while True:
            if taken_before:
                host, states = taken_before.popleft()
                randomness.set_states(loading, states)
                with host.in_force():
                    item = next(loaded, None)
                before = [(host, states)]
            else:
                is_early = draws and coming
                before = [(Host.now(), randomness.states_of(loading))] if is_early else []
                item = next(loaded, None)
            if item is None:
                return
            place.ahead.extend(before)
            coming.append(item[1])
            yield item[0]

    def state_dict(self) -> dict[str, Any]:
        """Where this rank is: its epoch, and its place in a pass that has not finished."""
        if not self._is_open:
            self._undo_look()
        place, rules = self._place, self._reader.rules
        state: dict[str, Any] = {
            "epoch": self._epochs.number,
            "generators": randomness.states_of(self._generators()),
            "pass": None,
        }
        # A loop that is left early is there to be resumed, unless it is a look at a few batches
        # in a run that trains.
        if place is not None and not (place.is_idle and loops.here().training_calls > self._born):
            state["pass"] = {
                "epoch": place.epoch,
                "random": place.host.stored(),
                "generators": place.generators,
                "skip": place.skip,
                "steps": place.steps,
                "at_end": place.at_end,
                "ahead": [[host.stored(), states] for host, states in place.ahead],
                "per_round": rules.per_round,
                "batch_size": rules.batch_size,
                "ranks": self._reader.communicator.topology.world_size,
                "interleaved": self._reader.interleaved,
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        self._loop, self._was_loaded, self._in_doubt = None, True, False
        self._reader.restart_workers()
        self._epochs.expect(state["epoch"])
        randomness.set_states(self._generators(), state["generators"])
        self._place = None if state["pass"] is None else self._loaded(state["pass"])
        self._resumes = self._place is not None
        self._unused = (state, loops.here().training_calls) if self._resumes else None

    def _loaded(self, saved: dict[str, Any]) -> _Place:
        reader, rules = self._reader, self._reader.rules
        ranks = reader.communicator.topology.world_size
        host = Host.from_stored(saved["random"])
        place = _Place(saved["epoch"], host, saved["generators"], at_end=saved["at_end"])
        same = (rules.per_round, rules.batch_size, ranks)
        if (saved["per_round"], saved["batch_size"], saved["ranks"]) == same:
            ahead = deque((Host.from_stored(host), states) for host, states in saved["ahead"])
            return dataclasses.replace(place, skip=saved["skip"], steps=saved["steps"], ahead=ahead)
        samples = (saved["skip"] + saved["steps"] * saved["per_round"]) * (saved["batch_size"] or 1)
        samples *= saved["ranks"] if saved["interleaved"] else 1
        each = (rules.batch_size or 1) * (ranks if reader.interleaved else 1)
        # Rounded down, so that no sample is missed, unless there is none left.
        place.skip = -(-samples // each) if place.at_end else samples // each
        return place


class _Rest(PreparedLoader):
    """A prepared loader whose passes start some steps in."""

    _OWN = frozenset(("_whole", "_skip"))

    def __init__(self, whole: PreparedLoader, skip: int) -> None:
        self._whole, self._skip = whole, skip

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN:
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            vars(self)[name] = value
        else:
            setattr(self._whole, name, value)

    def __len__(self) -> int:
        return max(len(self._whole) - self._skip, 0)

    def batches(self, skip: int | None = None) -> Iterator[Any]:
        return self._whole.batches(self._skip + (skip or 0))


def without_first(loader: PreparedLoader, steps: int) -> Iterable[Any]:
    if not isinstance(steps, int) or steps < 0:
        raise ConfigError(f"num_batches={steps!r} is not a number of batches to skip.")
    return _Rest(loader, steps)
