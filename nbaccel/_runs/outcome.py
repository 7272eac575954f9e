"""How a run, or a call on it, has ended, in a form that any kernel can open."""

import json
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbaccel import errors
from nbaccel._display import surface
from nbaccel._job import reports
from nbaccel._job.rank_state import RankState
from nbaccel._runs import files
from nbaccel._runs.folder import RunFolder, Status
from nbaccel._runtime import sources
from nbaccel._serialization import unpacking
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.errors import NbaccelError, RankError, RunError


@dataclass(frozen=True)
class Error:
    kind: str
    """The name of a class in `nbaccel.errors`."""
    message: str
    traceback: str = ""
    rank: int = 0
    raised: Mapping[int, tuple[str, Payload | None]] = field(default_factory=dict)
    """The last line of each rank's own exception, and that exception."""

    @classmethod
    def of(cls, error: NbaccelError, states: Sequence[RankState] = ()) -> "Error":
        failed = {s.rank: (s.failure.headline, s.failure.exceptions) for s in states if s.failure}
        own = error.errors if isinstance(error, RankError) else {}
        raised = {rank: failed.get(rank, (str(own[rank]), None)) for rank in own}
        rank = error.rank if isinstance(error, RankError) else 0
        return cls(type(error).__name__, str(error), error._remote_traceback, rank, raised)

    def build(self, shared: SharedObjects) -> NbaccelError:
        own = {
            r: reports.rebuild(packed, line, shared) for r, (line, packed) in self.raised.items()
        }
        kind = getattr(errors, self.kind)
        error: NbaccelError
        if kind is RankError:
            error = errors._like_original(self.message, self.rank, own)
        else:
            error = (
                kind(self.message, self.rank) if issubclass(kind, RankError) else kind(self.message)
            )
        error._remote_traceback = self.traceback
        if sources.ipython_shell() is None:
            error.__cause__ = own.get(self.rank)  # Python prints its traceback; IPython prints ours
        return error


@dataclass(frozen=True)
class Outcome:
    status: Status
    values: Mapping[int, Payload | None] = field(default_factory=dict)
    """By rank, the one that counts first. `None` is for a value of `None`."""
    error: Error | None = None
    notes: Sequence[str] = ()

    @classmethod
    def refusal(cls, message: str, status: Status = "failed") -> "Outcome":
        return cls(status, error=Error(RunError.__name__, message))

    def result(self, shared: SharedObjects, all_ranks: bool) -> Any:
        """Raises if there was an error."""
        if self.error is not None:
            raise self.error.build(shared)
        note = surface.current().note
        values = [unpacking.result(each, rank, shared, note) for rank, each in self.values.items()]
        return values if all_ranks else values[0]


def save(outcome: Outcome, folder: RunFolder) -> None:
    """The payloads first, so that a reader finds all of it or nothing."""

    def store(payload: Payload | None, name: str) -> dict[str, Any] | None:
        if payload is None:
            return None
        path, number = folder.path / f"{name}.payload", payload.file.fileno()
        if not path.exists():  # An earlier try may have got this far.
            with files.written_atomically(path) as file:
                file.write(mmap.mmap(number, 0, access=mmap.ACCESS_READ))
        return {
            "file": path.name,
            "size": os.fstat(number).st_size,
            "contents_at": payload.contents_at,
            "definitions": store(payload.definitions, f"{name}-definitions"),
            "tokens": sorted(map(str, payload.tokens)),
        }

    error = None
    if outcome.error:
        raised = outcome.error.raised.items()
        error = vars(outcome.error) | {
            "raised": {r: [line, store(packed, f"error-{r}")] for r, (line, packed) in raised}
        }
    values = {rank: store(packed, f"result-{rank}") for rank, packed in outcome.values.items()}
    with files.written_atomically(folder.outcome) as file:
        file.write(
            json.dumps(vars(outcome) | {"values": values, "error": error}, indent=1).encode()
        )


def load(folder: RunFolder) -> Outcome:
    """Raises `FileNotFoundError` if there is none."""

    def fetch(entry: Mapping[str, Any] | None) -> Payload | None:
        if entry is None:
            return None
        path = folder.path / entry["file"]
        if not path.exists() or path.stat().st_size != entry["size"]:
            raise RunError(f"{path} is missing or has been cut short, so the result is damaged.")
        tokens = frozenset(map(int, entry["tokens"]))
        definitions = fetch(entry["definitions"])
        return Payload(files.open_own(path), entry["contents_at"], definitions, tokens)

    try:
        stored = json.loads(folder.outcome.read_bytes())
    except ValueError as reason:
        raise RunError(f"{folder.outcome} is damaged: {reason}.") from None
    if error := stored["error"]:
        raised = {int(r): (line, fetch(entry)) for r, (line, entry) in error["raised"].items()}
        error = Error(**error | {"raised": raised})
    values = {int(rank): fetch(entry) for rank, entry in stored["values"].items()}
    return Outcome(stored["status"], values, error, stored["notes"])
