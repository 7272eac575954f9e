"""The tracker that needs no library: one JSON object a line."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from nbaccel._tracking.base import LibraryTracker, to_builtin


class JSONLinesTracker(LibraryTracker):
    """Appends to `logging_dir/run_name/metrics.jsonl`, with the configuration in `config.json`."""

    name = "jsonl"
    requires_logging_directory = True

    def __init__(self, run_name: str, logging_dir: str | os.PathLike[str]) -> None:
        self.path = Path(logging_dir, run_name, "metrics.jsonl")
        self._file: IO[bytes]

    @property
    def tracker(self) -> Path:
        """The file that is written."""
        return self.path

    def start(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a line is on its way to the disk even if the rank is then killed.
        self._file = self.path.open("a+b", buffering=0)
        if self._file.tell():
            self._file.seek(-1, os.SEEK_END)
            if self._file.read(1) != b"\n":
                # A run that was cut off in mid-line must not spoil this one's first.
                self._file.write(b"\n")

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.path.with_name("config.json").write_text(json.dumps(_strict(values), indent=2) + "\n")

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        if kwargs:
            raise TypeError(f"The jsonl tracker takes no log_kwargs, but got {sorted(kwargs)}.")
        line = json.dumps(_strict({"_step": step, "_time": round(time.time(), 3), **values}))
        self._file.write(f"{line}\n".encode())

    def finish(self) -> None:
        self._file.close()


def _strict(value: Any) -> Any:
    """`value` in JSON's own terms, which have no NaN or infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _strict(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(inner) for inner in value]
    return _strict(to_builtin(value))
