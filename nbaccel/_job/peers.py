"""The protocol between the machines of a job, whether each runs a kernel or `nbaccel launch`.

A launch, a cell or an attempt at a script is a round, which the machines count alike. In its
record, each posts the failures that it has seen, the last round that it has ended, and its ranks'
state while none of them moves.
"""

import base64
import io
import logging
import pickle
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from nbaccel._job.diagnosis import Gone, Standstill
from nbaccel._protocol.messages import Snapshot
from nbaccel._rendezvous.node_status import NodeStatus
from nbaccel._runtime import sources
from nbaccel._runtime.flight_recorder import Channel, Operation
from nbaccel._runtime.sources import Frame

_log = logging.getLogger("nbaccel.job")

_FAILURES_REMEMBERED = 20
_LONGEST_REPORT = 8_000
_CONFIRMATIONS = 3
"""How often every other machine must look again, and find no change, for a standstill to count."""


@dataclass(frozen=True)
class Failure:
    """Why a job ended, as every machine can read it."""

    summary: str
    """What `nbaccel launch` says."""
    detail: str = ""
    """What a notebook on another machine says, if not the same."""
    time: float = 0.0
    status: int = 1
    """What `nbaccel launch` exits with."""
    echo: bool = False
    """Whether it may only follow from a failure elsewhere."""
    deadlock: bool = False
    final: bool = False
    """Whether starting again is of no use."""
    signal: int = 0
    """The one that stopped a launcher, and is to be given to every rank."""


def cause(failures: Iterable[Failure]) -> Failure | None:
    """The first real failure. Echoes are known by their kind, since machines' clocks differ."""
    return min(failures, key=lambda f: (not f.signal, f.echo, not f.deadlock, f.time), default=None)


class Peers:
    """This machine's line to the others. One that is silent for `patience` seconds is lost."""

    def __init__(self, status: NodeStatus, patience: float) -> None:
        self.machines, self.round = status.machines, 0
        self._status, self._patience = status, patience
        self._reports: list[tuple[int, dict[str, Any]]] = []
        self._standstill: tuple[Standstill | None, str | None] = (None, None)
        self._looks = 0
        self._unchanged: tuple[object, list[int]] = (None, [])

    @property
    def name(self) -> str:
        return self._status.name(self._status.number)

    @property
    def where(self) -> str:
        """Words to follow the name of something that happened on this machine."""
        return f" on {self.name}" if self.machines > 1 else ""

    def begin(self) -> None:
        self.round += 1

    def report(self, failure: Failure) -> None:
        """Tell every machine. The failure's time is by `time.monotonic`."""
        wall = failure.time and failure.time - time.monotonic() + time.time()
        summary, detail = failure.summary[:_LONGEST_REPORT], failure.detail[:_LONGEST_REPORT]
        posted = asdict(replace(failure, time=wall, summary=summary, detail=detail))
        self._reports = [*self._reports[-_FAILURES_REMEMBERED:], (self.round, posted)]
        self._status.post(failures=self._reports)

    def finish(self) -> None:
        """Say that this machine's ranks are through with the round."""
        _log.debug("%s has ended round %d", self.name, self.round)
        self._status.post(ended=self.round)

    def failures(self) -> list[Failure]:
        """All that is known to have gone wrong in this round, on any machine."""
        posts = (each for r in self._status.records.values() for each in r.get("failures", ()))
        found = [
            Failure(**post) for number, post in posts if number == self.round or post["signal"]
        ]
        for number, has_left in self._lost().items():
            how = "has stopped its ranks" if has_left else "stopped answering"
            found.append(Failure(f"{self._status.name(number)} {how}.", final=True))
        return found

    def is_settled(self) -> bool:
        """Whether there is no more to hear of this round from the other machines."""
        return not self._awaited() or bool(self._lost()) or self._status.records[0]["left"]

    def _awaited(self) -> list[int]:
        records, me = self._status.records.items(), self._status.number
        return [n for n, record in records if n != me and record.get("ended", 0) < self.round]

    def _lost(self) -> dict[int, bool]:
        records, awaited = self._status.records, self._awaited()
        silent = self._status.silent(self._patience)
        if left := [number for number in awaited if records[number]["left"]]:
            return dict.fromkeys(left, True)
        if not awaited or records[0]["left"]:
            return {}
        # Without machine 0 no more can be heard, even if it has ended the round.
        return {number: False for number in silent if number in (0, *awaited)}

    def exchange(self, here: Standstill | None) -> list[Standstill] | None:
        """Post this machine's standstill. Returns the others', once all have lasted together."""
        if here != self._standstill[0]:
            self._standstill = (here, _encode(here) if here else None)
        self._looks += 1
        self._status.post(standstill=[self.round, self._looks, self._standstill[1]])
        records, me = self._status.records.items(), self._status.number
        posts = [r.get("standstill", (0, 0, None)) for n, r in sorted(records) if n != me]
        texts = [text if number == self.round else None for number, _, text in posts]
        looks = [count for _, count, _ in posts]
        if (state := (self.round, self._standstill[1], texts)) != self._unchanged[0]:
            self._unchanged = (state, looks)
        since = zip(looks, self._unchanged[1], strict=True)
        if here is None or any(now - first < _CONFIRMATIONS for now, first in since):
            return None
        return [_decode(text) for text in texts if text] if all(texts) else None


def _encode(standstill: Standstill) -> str:
    pickler = pickle.Pickler(buffer := io.BytesIO())
    # Another machine has neither this one's cells nor, perhaps, its paths.
    pickler.dispatch_table = {Frame: lambda frame: (Frame, sources.portable(frame))}
    pickler.dump(standstill)
    return base64.b64encode(buffer.getvalue()).decode()


class _PlainData(pickle.Unpickler):
    """Anyone who can reach the store can write to it, so only these classes are built."""

    def find_class(self, module: str, name: str) -> type:
        for kind in (Standstill, Snapshot, Gone, Frame, Channel, Operation):
            if (kind.__module__, kind.__name__) == (module, name):
                return kind
        raise pickle.UnpicklingError(f"another machine sent a {module}.{name}")


def _decode(text: str) -> Standstill:
    standstill: Standstill = _PlainData(io.BytesIO(base64.b64decode(text))).load()
    return standstill
