"""The result of an estimate: its figures, and their tables in a notebook or a terminal."""

from dataclasses import dataclass

from nbaccel._bigmodel.estimate.arithmetic import Precision, Setup, Strategy, Task, Usage
from nbaccel._bigmodel.estimate.meshes import MeshUsage
from nbaccel._bigmodel.sizes import format_size
from nbaccel._display import markup
from nbaccel._display.columns import aligned

_TASKS = {"inference": "Inference", "full": "Full tuning", "lora": "LoRA"}
_STRATEGIES = {
    "single": "One device",
    "split": "Split",
    "ddp": "DDP",
    "zero1": "ZeRO-1",
    "zero2": "ZeRO-2",
    "zero3": "ZeRO-3",
    "fsdp": "FSDP",
}
_PARTS = ("weights", "gradients", "optimizer", "activations")
_FITS, _DOES_NOT = "yes", "no"
_COLOURS = {_FITS: markup.GREEN, _DOES_NOT: markup.RED}


@dataclass(frozen=True, repr=False)
class MemoryEstimate:
    """The memory that a model needs on each device. It displays as tables.

    Example:
        >>> estimate["lora", "int4", "single"].peak
        >>> pandas.DataFrame(estimate.rows)
    """

    name: str
    parameters: int
    device: str
    """What the rows were compared with."""
    setup: Setup
    rows: tuple[Usage, ...]
    meshes: tuple[MeshUsage, ...] = ()
    """On several devices: for each way to train, the simplest mesh that fits, or the smallest."""

    def mesh(self, task: Task = "full", precision: Precision = "mixed") -> MeshUsage:
        """One of `meshes`, as in `ParallelismConfig(**estimate.mesh("full", "bf16").sizes)`."""
        for row in self.meshes:
            if (row.task, row.precision) == (task, precision):
                return row
        raise KeyError(f"{(task, precision)!r} is not among the (task, precision) of `meshes`.")

    def __getitem__(self, key: tuple[Task, Precision, Strategy]) -> Usage:
        for row in self.rows:
            if (row.task, row.precision, row.strategy) == key:
                return row
        raise KeyError(f"{key!r} is not among the (task, precision, strategy) of `rows`.")

    def __repr__(self) -> str:
        tables = ["\n".join([caption, *aligned(rows, 1)]) for caption, rows in self._tables()]
        return "\n\n".join([self._title(), *tables, "\n".join(self._notes())])

    def _repr_html_(self) -> str:
        parts = [f"<b>{markup.escape(self._title())}</b>"]
        for caption, (head, *body) in self._tables():
            rows = ["".join(_cell("th", text, n) for n, text in enumerate(head))]
            rows += ["".join(_cell("td", text, n) for n, text in enumerate(row)) for row in body]
            parts.append(
                f'<div style="margin-top:10px">{markup.escape(caption)}</div>'
                f'<table style="margin:4px 0;border-collapse:collapse;table-layout:auto">'
                f"{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
            )
        return markup.frame("".join(parts) + markup.quiet("\n".join(self._notes())))

    def _title(self) -> str:
        return f"{self.name}: {self.parameters:,} parameters"

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        strategies = [s for s in _STRATEGIES if any(row.strategy == s for row in self.rows)]
        parts = _PARTS if any(row.activations for row in self.rows) else _PARTS[:-1]
        contents = [["", *(part.capitalize() for part in parts)]]
        peaks = [["", *(_STRATEGIES[strategy] for strategy in strategies)]]
        for single in (row for row in self.rows if row.strategy == "single"):
            label = f"{_TASKS[single.task]}, {single.precision}"
            sizes = [getattr(single, part) for part in parts]
            contents.append([label, *(format_size(size) if size else "" for size in sizes)])
            verdicts = {
                str(row.strategy): f"{format_size(row.peak)} {_FITS if row.fits else _DOES_NOT:3}"
                for row in self.rows
                if (row.task, row.precision) == (single.task, single.precision)
            }
            peaks.append([label, *(verdicts.get(strategy, "") for strategy in strategies)])
        room = f"{self.setup.num_devices} x {self.device}, {format_size(self.setup.capacity)} each"
        meshes = [["", "ParallelismConfig", "Peak"]] + [
            [
                f"{_TASKS[row.task]}, {row.precision}",
                ", ".join(f"{name}={size}" for name, size in row.sizes.items()),
                f"{format_size(row.peak)} {_FITS if row.fits else _DOES_NOT:3}",
            ]
            for row in self.meshes
        ]
        return [
            ("What one device would hold", contents),
            (f"Peak on each device, and whether it fits ({room})", peaks),
            *([("On a mesh: by default the simplest that fits", meshes)] if self.meshes else []),
        ]

    def _notes(self) -> list[str]:
        notes = [
            f"Optimizer: {self.setup.optimizer}. LoRA: rank {self.setup.lora_rank}, on each linear "
            "layer. mixed: fp32 weights, 16-bit arithmetic."
        ]
        if not any(row.activations for row in self.rows):
            notes.append("Activations are not counted: give a sample batch to include them.")
        return notes


def _cell(tag: str, text: str, column: int) -> str:
    size, _, verdict = text.rstrip().rpartition(" ")
    content = markup.escape(text)
    if verdict in _COLOURS:
        mark = "&#10003;" if verdict == _FITS else "&#10007;"
        content = f'{size} <b style="color:{_COLOURS[verdict]}" title="fits: {verdict}">{mark}</b>'
    style = f"text-align:{'right' if column else 'left'};padding:2px 10px;white-space:nowrap"
    return f'<{tag} style="{style}">{content}</{tag}>'
