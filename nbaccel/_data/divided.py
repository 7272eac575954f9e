"""Recognises data that gives each rank its own samples already, and must not be divided again."""

import heapq
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from numbers import Integral
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset

from nbaccel._data import randomness
from nbaccel._data.warn import warn
from nbaccel._runtime import sources
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.topology import Topology

_WARNING = (
    "{} If it gives each rank its own samples, `prepare` divides them a second time, and only rank "
    "0's are ever seen. Have it give every rank the whole dataset, or mark it as divided by giving "
    "it the attributes `rank` and `num_replicas`."
)
_DIFFERENT = (
    "The ranks' datasets differ in {}. `prepare` divides one dataset among the ranks, so samples "
    "are lost or repeated. Give every rank the same samples in the same order, and seed any split "
    "or shuffle alike. If each rank is to keep its own, do not prepare this loader."
)
_SAMPLES_COMPARED = 3
_COUNTS_RANKS = ("get_world_size", "num_processes")
_READS_VARIABLE = ("__getitem__", "get", "getenv")
_FILE_OF_TORCHS_LOADER = DataLoader.__init__.__code__.co_filename
_CALLS_WATCHED = 10_000
# Two random draws that should share this many indices share none once in 160,000 times.
_EXPECTED_OVERLAP = 12


def divider(loader: DataLoader[Any], me: Topology) -> Any:
    """The sampler or dataset, if any, that says that it divides the samples among the ranks."""
    samplers = {id(loader.sampler), id(loader.batch_sampler)}
    samplers.add(id(getattr(loader.batch_sampler, "sampler", None)))
    for part in randomness.parts(loader):
        replicas = getattr(part, "num_replicas", None) if hasattr(part, "rank") else None
        # A dataset may hold these for another purpose. A sampler has no other.
        place = getattr(part, "rank", None), getattr(part, "world_size", None)
        if replicas is None and id(part) in samplers and place == (me.rank, me.world_size):
            replicas = me.world_size
        # The second is the mark that `datasets.distributed.split_dataset_by_node` leaves.
        if (isinstance(replicas, int) and replicas > 1) or vars(part).get("_distributed"):
            return part
    return None


class Overlap:
    """Compares two ranks' draws of a sampler, until they share an index or never will."""

    def __init__(self, samples: int, ranks: int) -> None:
        self._samples, self._ranks = samples, ranks
        self._drawn: tuple[set[int], set[int]] = set(), set()
        self.is_settled = False

    def add(self, chunks: Iterable[list[Any]], is_last: bool) -> None:
        first, second = self._drawn
        for drawn, chunk in zip(self._drawn, chunks, strict=True):
            for item in chunk:
                indices = item if isinstance(item, list | tuple) else [item]
                drawn.update(int(index) for index in indices if isinstance(index, Integral))
        if not (first and second and first.isdisjoint(second)):
            self.is_settled = True
            return
        is_all = is_last and (len(first) + 1) * self._ranks > self._samples
        if is_all or len(first) * len(second) >= _EXPECTED_OVERLAP * self._samples:
            self.is_settled = True
            warn(_WARNING.format("This loader's sampler gives ranks 0 and 1 different samples."))


def fingerprint(dataset: Any, samples: int | None) -> dict[str, Any]:
    """What shows which samples a map-style `dataset` has, without loading one.

    Their numbers are left out: ranks may make up or augment theirs at random, which does no harm.
    """
    found = {"length": samples, "first samples": _first_texts(dataset, samples)}
    for part in randomness.parts(dataset):
        kind = type(part).__name__
        found |= {f"{kind}.{name}": _first_texts(v, samples) for name, v in vars(part).items()}
        if isinstance(part, Subset):
            found[f"{kind}.indices"] = [str(i) for i in islice(part.indices, _SAMPLES_COMPARED)]
        elif isinstance(part, TensorDataset):
            found[f"{kind}.tensors"] = [_first_texts(each, samples) for each in part.tensors]
    return found


def _first_texts(held: Any, samples: int | None) -> list[Any]:
    """Those in the first entries of `held`, if it has one for each sample, or where it starts."""
    library = type(held).__module__.partition(".")[0]
    if isinstance(held, Tensor):
        return [held.storage_offset()] if type(held) is Tensor and not held.is_sparse else []
    if library == "datasets" and hasattr(held, "with_format") and hasattr(held, "select"):
        return _texts(held.with_format("arrow")[:_SAMPLES_COMPARED].to_pylist())
    if library == "pandas" and hasattr(held, "iloc") and len(held) == samples:
        first = held.head(_SAMPLES_COMPARED)
        return [*map(str, first.index), *_texts(first.to_numpy().tolist())]
    is_list = type(held) in (list, tuple) and len(held) == samples
    return _texts(held[:_SAMPLES_COMPARED]) if is_list else []


def _texts(value: Any, depth: int = 3) -> list[str]:
    if isinstance(value, str | os.PathLike):
        return [os.path.basename(value)[:100]]  # Machines may keep one file in different folders.
    inner = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [text for each in islice(inner, 20 * bool(depth)) for text in _texts(each, depth - 1)]


def compare_datasets(mine: Sequence[dict[str, Any]], communicator: Communicator, call: str) -> None:
    """Warn if the `fingerprint` of any rank's dataset is not that of rank 0's."""
    first, *others = communicator.exchange(call, mine)
    for theirs in (each for each in others if len(each) == len(first)):
        for one, other in zip(first, theirs, strict=True):
            if names := [name for name in one if name in other and one[name] != other[name]]:
                warn(_DIFFERENT.format(names[0]))
                return


def compare_streams(dataset: Any, communicator: Communicator, call: str) -> None:
    """Warn if each rank's iterable `dataset` holds its rank, or a list of files of its own."""
    held: dict[str, Any] = {
        f"{type(part).__name__}.{name}": value if type(value) is int else _first_names(value)
        for part in randomness.parts(dataset)
        for name, value in vars(part).items()
        if (type(value) is int and "seed" not in name) or _lists_names(value)
    }
    told = communicator.exchange(call, held)
    for name in told[0]:
        values: list[Any] = [each.get(name) for each in told]
        first, second = values[:2]
        are_lists = isinstance(first, set) and isinstance(second, set)
        if values == list(range(len(told))) or (are_lists and first.isdisjoint(second)):
            warn(_WARNING.format(f"In this iterable dataset, {name} depends on the rank."))
            return


def _lists_names(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, str | os.PathLike) for item in (value[0], value[-1]))


def _first_names(names: Any) -> set[str]:
    """Those that come first in sorted order, which no shuffle changes."""
    return set(heapq.nsmallest(10, map(str, names)))


class WorldSizeProbe:
    """Warns if an iterable dataset asks how many ranks there are as it starts to be read.

    Only rank 0 may be able to read it, so the ranks' samples cannot be compared. Called as a
    `worker_init_fn`, it watches the loader's first worker.
    """

    def __init__(self, initialize: Callable[[int], None] | None = None) -> None:
        self._initialize, self._left = initialize, _CALLS_WATCHED

    def __call__(self, worker: int) -> None:
        if self._initialize is not None:
            self._initialize(worker)
        if worker == 0 and sys.getprofile() is None:
            sys.setprofile(self._on_call)

    def first_of(self, items: Iterable[Any]) -> Iterator[Any]:
        """`items`, watched while the first is made."""
        if is_free := sys.getprofile() is None:
            sys.setprofile(self._on_call)
        try:
            first = list(islice(source := iter(items), 1))
        finally:
            if is_free:
                sys.setprofile(None)
        yield from first
        del first
        yield from source

    def _on_call(self, frame: FrameType, event: str, _argument: Any) -> None:
        if event != "call":
            return
        self._left -= 1
        has_asked = _counts_ranks(frame)
        if has_asked or not self._left:
            sys.setprofile(None)
        if has_asked:
            warn(_WARNING.format("This iterable dataset asks how many ranks there are."))


def _counts_ranks(frame: FrameType) -> bool:
    """Whether `frame` looks up the number of ranks for a dataset, and not for torch or for us."""
    name = frame.f_code.co_name
    key = frame.f_locals.get("key") if name in _READS_VARIABLE else None
    if not (name in _COUNTS_RANKS or (isinstance(key, str) and key == "WORLD_SIZE")):
        return False
    callers = reversed(sources.stack(frame.f_back))
    caller = next(each.filename for each in callers if each.function not in _READS_VARIABLE)
    return not (sources.is_ours(caller) or caller == _FILE_OF_TORCHS_LOADER)
