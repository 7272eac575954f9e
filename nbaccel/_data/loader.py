"""The loader that `prepare` returns: it counts epochs, and can resume in the middle of one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from torch.utils.data import DataLoader

from nbaccel._data import divided, loops, rows
from nbaccel._data.feeding import Feed
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._data.passes import Passes
from nbaccel._data.reading import Reader
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.wrappers import Proxy
from nbaccel._timing import stopwatch
from nbaccel.errors import ConfigError


class PreparedLoader(Proxy, DataLoader[Any]):
    """Gives this rank its share of a loader's batches. Other attributes are that loader's."""

    _passes: Passes
    _skip: int | None = None
    """How many steps each pass leaves out, if `skip_first_batches` made this."""

    def __init__(
        self,
        loader: DataLoader[Any],
        communicator: Communicator,
        options: DataLoaderConfiguration,
        feed: Feed = iter,
        on_start: Callable[[], None] | None = None,
    ) -> None:
        passes = Passes(Reader(loader, communicator, options), feed, on_start)
        vars(self).update(_nbaccel_wrapped=loader, _passes=passes)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._nbaccel_wrapped, name, value)

    def __len__(self) -> int:
        return max(self._passes.reader.steps() - (self._skip or 0), 0)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._iterate(loops.here().tick())

    def _iterate(self, opened: int) -> Iterator[Any]:
        with closing(self._passes.run(self._skip, opened)) as batches, suppress(StopIteration):
            while True:
                yield stopwatch.next_batch(next, batches, rows.size_of)

    @property
    def total_batch_size(self) -> int | None:
        """Samples in each step, over all ranks."""
        reader = self._passes.reader
        size = reader.rules.share_size
        return size and size * reader.communicator.topology.world_size

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch given last was the last of its epoch."""
        loop = self._passes.loop
        return bool(loop and loop.at_end)

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. Without this, each pass has the number after the last one's."""
        self._passes.set_epoch(epoch)

    def realign(self) -> None:
        """After a failure, go on as the rank that had come furthest. Every rank calls this."""
        self._passes.realign()

    def state_dict(self) -> dict[str, Any]:
        """Where this rank is: its epoch, and its position in a pass that has not finished."""
        return self._passes.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        self._passes.load_state_dict(state)


def identity(loader: Any) -> object:
    """What the loops over `loader` have as their `loader`."""
    if not isinstance(loader, PreparedLoader):
        raise ConfigError(f"loader= takes a prepared DataLoader, not a {type(loader).__name__}.")
    return loader._passes.identity


def compare_datasets(loaders: Iterable[PreparedLoader], communicator: Communicator) -> None:
    """Every rank calls this. A pass in order cannot, since one rank may take it alone."""
    fingerprints = [loader._passes.reader.fingerprint for loader in loaders]
    divided.compare_datasets(fingerprints, communicator, "prepare()")


def without_first(loader: PreparedLoader, steps: int) -> Iterable[Any]:
    """A view of `loader` whose passes start `steps` further in."""
    if not isinstance(steps, int) or steps < 0:
        raise ConfigError(f"num_batches={steps!r} is not a number of batches to skip.")
    rest = object.__new__(PreparedLoader)
    # A loader that nothing refers to may be dropped from checkpoints.
    vars(rest).update(vars(loader), _skip=(loader._skip or 0) + steps, _whole=loader)
    return rest
