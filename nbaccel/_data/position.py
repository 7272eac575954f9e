"""A rank's position in one pass over a loader, and its form in a checkpoint."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from nbaccel._data.reading import Reader, Start, length_of
from nbaccel._runtime.rng import GlobalStates


@dataclass
class Position:
    """How a pass began, and how far it has got."""

    epoch: int
    host: GlobalStates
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
    ahead: deque[tuple[GlobalStates, list[Any]]] = field(default_factory=deque)
    """The generators' states before each batch that is loaded and not yet given."""

    @property
    def start(self) -> Start:
        return Start(self.epoch, self.host.seed(self.epoch), self.skip)

    @property
    def progress(self) -> tuple[int, bool]:
        return self.steps, self.at_end

    def consumed(self, reader: Reader) -> int:
        """How many of the user's loader's batches lie behind it, over all ranks."""
        return self.skip + self.steps * reader.rules.per_round

    def state_dict(self, reader: Reader) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "random": self.host.stored(),
            "generators": self.generators,
            "skip": self.skip,
            "steps": self.steps,
            "at_end": self.at_end,
            "ahead": [[host.stored(), states] for host, states in self.ahead],
            **_layout(reader),
            "interleaved": reader.interleaved,
            "divided": _is_in_blocks(reader),
            "workers": reader.loader.num_workers,
            "samples": length_of(reader.loader.dataset),
        }

    @classmethod
    def from_state_dict(cls, saved: dict[str, Any], reader: Reader) -> "Position":
        """With another batch size or number of ranks, it is the same number of samples in."""
        load = GlobalStates.from_stored
        host, layout = load(saved["random"]), _layout(reader)
        position = cls(saved["epoch"], host, saved["generators"], at_end=saved["at_end"])
        if layout.items() <= saved.items():
            position.skip, position.steps = saved["skip"], saved["steps"]
            position.ahead.extend((load(h), states) for h, states in saved["ahead"])
            return position
        samples, each = _samples_behind(saved, reader)
        # Rounded down, so that no sample is missed, unless there is none left.
        position.skip = -(-samples // each) if position.at_end else samples // each
        return position


def mismatch(saved: dict[str, Any], reader: Reader) -> str | None:
    """Why `reader` cannot go on with just the samples that were left at `saved`, if it cannot."""
    loader, layout = reader.loader, _layout(reader)
    behind, each = _samples_behind(saved, reader)
    if saved["at_end"] or not behind:
        return None
    samples = length_of(loader.dataset)
    if saved.get("samples", samples) != samples:
        return f"its dataset had {saved['samples']} samples, not {samples}"
    is_resized = saved["batch_size"] != layout["batch_size"]
    if isinstance(loader.dataset, IterableDataset):
        then, now = max(saved.get("workers", loader.num_workers), 1), max(loader.num_workers, 1)
        if then != now or (now > 1 and is_resized):
            return "an iterable dataset's order changes with its workers and their batch size"
    if is_resized and type(loader.batch_sampler) is not BatchSampler:
        return "a batch sampler's order may change with its batch size"
    if saved["ranks"] != layout["ranks"] and (saved.get("divided") or _is_in_blocks(reader)):
        return "this loader divides its own samples, which it did among other ranks"
    if behind % each:
        return f"its {behind} samples are no whole number of this loader's batches"
    return None


def _is_in_blocks(reader: Reader) -> bool:
    return reader.is_divided and not reader.interleaved


def _samples_behind(saved: dict[str, Any], reader: Reader) -> tuple[int, int]:
    """How many samples lie behind `saved`, and how many one batch of `reader` passes."""
    samples = (saved["skip"] + saved["steps"] * saved["per_round"]) * (saved["batch_size"] or 1)
    samples *= saved["ranks"] if saved["interleaved"] else 1
    ranks = reader.communicator.topology.world_size if reader.interleaved else 1
    return samples, (reader.rules.batch_size or 1) * ranks


def _layout(reader: Reader) -> dict[str, Any]:
    rules, ranks = reader.rules, reader.communicator.topology.world_size
    return {"per_round": rules.per_round, "batch_size": rules.batch_size, "ranks": ranks}
