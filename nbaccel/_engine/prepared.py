"""Keeps the order of what is prepared, and lets a cell that runs again replace what it prepared."""

import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import sources


@dataclass(eq=False)
class _Entry:
    role: str
    given: Any
    prepared: Any
    cell: str
    place: int
    """Checkpoints number things by this order."""
    names: set[str] = field(default_factory=set)
    """The notebook's variables that were seen to hold it."""
    is_replacement: bool = False
    """Whether it has the place of the one that had its name before."""

    @property
    def kind(self) -> str:
        return kind_of(self.role, self.given)


def kind_of(role: str, value: Any) -> str:
    """Only things of one kind replace each other. Registered objects can be anything."""
    return type(value).__qualname__ if role == "objects" else role


class PreparedRegistry:
    """Fills the lists of a `TrainingState`.

    An entry leaves when nothing else refers to it and a later cell has added one of its kind,
    which takes its place. A script is one cell, so there nothing ever leaves.
    """

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._entries: list[_Entry] = []
        self._places = itertools.count()
        self._latest: dict[str, str] = {}
        """The last cell that added to each kind."""
        self._vacant: dict[str, list[int]] = {}
        self._cell = ""
        self.is_settled = True
        """False from an addition until `settle`, since names are assigned only in between."""

    def find(self, value: Any) -> Any:
        """What `value` has been prepared as, or `None`."""
        prepared = (e for e in self._entries if e.role != "objects")
        return next((e.prepared for e in prepared if value is e.given or value is e.prepared), None)

    def expect(self, kinds: Iterable[str]) -> None:
        """Make room for new entries of these `kinds`."""
        self._cell, accumulation = sources.running_cell(), self._training.accumulation
        for kind in kinds:
            if self._latest.setdefault(kind, self._cell) != self._cell:
                self._latest[kind], self._vacant[kind] = self._cell, []
                if kind in ("models", "optimizers") and not accumulation.sync_gradients:
                    accumulation.discard()  # The earlier cell's window is not the new model's.
        self.settle()

    def add(self, role: str, given: Any, prepared: Any) -> None:
        earlier = (e for e in self._entries if e.role == role and e.cell != self._cell)
        if not any(entry.prepared is prepared for entry in earlier):
            self._entries.append(_Entry(role, given, prepared, self._cell, next(self._places)))
            self._arrange()
            self.is_settled = False

    def settle(self) -> None:
        """Let go of what has been replaced."""
        self.is_settled = True
        if not (older := [e for e in self._entries if e.cell != self._latest[e.kind]]):
            return
        variables = list(vars(sys.modules["__main__"]).items())
        for entry in self._entries:
            entry.names.update(name for name, value in variables if value is entry.prepared)
        del variables
        for entry, kind in self._remove_unreferenced(older):
            replacements = (e for e in self._entries if e.kind == kind and e.names & entry.names)
            if (replacement := next(replacements, None)) is not None:
                replacement.place = min(replacement.place, entry.place)
                replacement.is_replacement = True
            else:
                self._vacant.setdefault(kind, []).append(entry.place)
        self._arrange()

    def _remove_unreferenced(self, entries: list[_Entry]) -> list[tuple[_Entry, str]]:
        watched = [(e, e.kind, _weakly(e.given), _weakly(e.prepared)) for e in entries]
        for entry in entries:
            self._entries.remove(entry)
            entry.given = entry.prepared = None
        try:
            self._publish()
            gc.collect()  # The ranks must agree on what is left, whenever each last collected.
        finally:
            for entry, _, given, prepared in watched:
                entry.given, entry.prepared = given(), prepared()
                if entry.prepared is not None:
                    entry.given = entry.prepared if entry.given is None else entry.given
                    self._entries.append(entry)
            self._publish()
        return [(entry, kind) for entry, kind, _, _ in watched if entry.prepared is None]

    def _arrange(self) -> None:
        for kind, vacant in self._vacant.items():
            of_kind = (e for e in self._entries if e.kind == kind and not e.is_replacement)
            new = [entry for entry in of_kind if entry.cell == self._latest[kind]]
            places = sorted([*vacant, *(entry.place for entry in new)])
            for entry, place in zip(new, places, strict=False):
                entry.place = place
            vacant[:] = places[len(new) :]
        self._publish()

    def _publish(self) -> None:
        self._entries.sort(key=lambda entry: entry.place)
        training = self._training
        for role in ("models", "optimizers", "schedulers", "loaders", "objects"):
            getattr(training, role)[:] = [e.prepared for e in self._entries if e.role == role]
        training.accumulation.updates.slots[:] = [each._slot for each in training.optimizers]
        training.strategy.track(training.models)

    def clear(self) -> None:
        """Let go of everything prepared. Registered objects stay."""
        self._entries = [entry for entry in self._entries if entry.role == "objects"]
        self._vacant.clear()
        self._training.accumulation.clear()
        self._training.strategy.clear()
        self._publish()


def _weakly(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
