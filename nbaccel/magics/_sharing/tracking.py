"""Decides which of the kernel's variables each rank must be sent. The latest assignment wins."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

_NO_IDENTITY = (int, float, complex, str, bytes, frozenset, range, type(None), ModuleType)


@dataclass
class _Binding:
    """What a kernel's name was last seen to hold."""

    value: Callable[[], Any]
    stamp: int
    touched_in: int | None = None
    """The cell in which the ranks last got or assigned it."""


@dataclass(frozen=True)
class Copy:
    """How far a rank has followed a name."""

    stamp: int
    is_own: bool
    """Whether the rank has assigned it since."""


@dataclass
class Sharing:
    namespace: dict[str, Any]
    hidden: Mapping[str, Any]
    """What IPython itself has put there."""
    lasting: set[str] = field(default_factory=set)
    """The globals of the ranks' functions, which a library may call though no cell does."""
    repeated: set[str] = field(default_factory=set)
    """Names that were assigned the object that they already held, or pushed."""
    _bindings: dict[str, _Binding] = field(default_factory=dict)
    _copies: dict[int, dict[str, Copy]] = field(default_factory=lambda: defaultdict(dict))
    _cell: int = 0
    _as_of: Mapping[str, int] | None = None

    def has(self, name: str) -> bool:
        """Whether the user has a variable of this name in the kernel."""
        if name not in self.namespace or name.startswith("__") or not name.strip("_"):
            return False
        return self.hidden.get(name, self) is not self.namespace[name]

    def variables_by_address(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        for name, value in list(self.namespace.items()):
            is_constant = issubclass(type(value), _NO_IDENTITY) or value is _EMPTY
            if not is_constant and self.has(name):
                found[id(value)].append(name)
        return dict(found)

    def after_cell(self, assigned: Iterable[str]) -> None:
        """`assigned` is from the cell's text: `n = 5` assigns even if `n` was 5 already."""
        for name in assigned:
            binding = self._bindings.get(name)
            if binding and binding.touched_in != self._cell and self._holds(name):
                binding.stamp += 1
                self.repeated.add(name)
        for name in self._bindings:
            self.stamp(name)  # lets go of values that no variable holds any more
        self._cell += 1

    def _holds(self, name: str) -> bool:
        return self._bindings[name].value() is self.namespace.get(name, _ABSENT)

    def stamp(self, name: str) -> int:
        """A number that grows with each assignment in the kernel."""
        if name not in self._bindings or not self._holds(name):
            stamp = self._bindings[name].stamp + 1 if name in self._bindings else 1
            self._bindings[name] = _Binding(_reference(self.namespace.get(name, _ABSENT)), stamp)
            self.repeated.discard(name)
        return self._bindings[name].stamp

    def is_outdated(self, rank: int, name: str) -> bool:
        """Whether the kernel has assigned `name` since the rank last had to do with it."""
        if not self.has(name):
            return False
        copy = self._copies[rank].get(name)
        return self.stamp(name) != (copy.stamp if copy else None)

    def copy_followed(self, rank: int, name: str) -> Copy | None:
        """`None` if the rank had an assignment to catch up with when the running cell began."""
        copy = self._copies[rank].get(name)
        return copy if copy and copy.stamp == self._bindings[name].stamp else None

    def force(self, name: str, ranks: Iterable[int]) -> None:
        """Count `name` as assigned in the kernel just now, as far as `ranks` go."""
        self.stamp(name)
        self.repeated.add(name)
        for rank in ranks:
            self._copies[rank].pop(name, None)

    def outdated(self, rank: int) -> frozenset[str]:
        """The rank's variables for which the kernel has a later value."""
        return frozenset(name for name in self._copies[rank] if self.is_outdated(rank, name))

    def followed(self, rank: int) -> dict[str, bool]:
        """The kernel's variables that the rank has had, and whether it has assigned each since."""
        copies = self._copies[rank].items()
        return {n: c.is_own for n, c in copies if self.has(n) and not self.is_outdated(rank, n)}

    def sent(self, rank: int, names: Iterable[str]) -> None:
        for name in names:
            self._follow(rank, name, is_own=False)

    def assigned_in_rank(self, rank: int, names: Iterable[str]) -> None:
        for name in names:
            if self._as_of is None or not self.has(name) or self._is_as_of_then(name):
                self._follow(rank, name, is_own=True)

    def _is_as_of_then(self, name: str) -> bool:
        return self.stamp(name) == (self._as_of or {}).get(name)

    def stamps(self) -> dict[str, int]:
        return {name: self.stamp(name) for name in list(self.namespace) if self.has(name)}

    @contextmanager
    def as_of(self, stamps: Mapping[str, int]) -> Iterator[None]:
        """The ranks' assignments in the block count as made when `stamps` were taken."""
        self._as_of = stamps
        try:
            yield
        finally:
            self._as_of = None

    def take_pulled(self, pulled: Mapping[str, Any], ranks: Collection[int]) -> None:
        """Bind what was pulled, in a way that is no assignment."""
        # Plain `pickle`, as in `torch.save(model)`, finds a class by its name in `__main__`.
        modules = [
            m for v in pulled.values() if isinstance(v, torch.nn.Module) for m in v.modules()
        ]
        kinds = {type(each) for each in (*pulled.values(), *modules)}
        classes = {kind.__qualname__: kind for kind in kinds if kind.__module__ == "__main__"}
        new = {n: k for n, k in classes.items() if n.isidentifier() and n not in self.namespace}
        for name, value in {**new, **pulled}.items():
            # The kernel's own class comes back as itself, and changes to it must still be sent.
            is_shared = self.namespace.get(name) is value and isinstance(value, type)
            self.namespace[name] = value
            for rank in ranks:
                self._follow(rank, name, is_own=not is_shared)

    def _follow(self, rank: int, name: str, is_own: bool) -> None:
        self._copies[rank][name] = Copy(self.stamp(name), is_own)
        self._bindings[name].touched_in = self._cell


_ABSENT = object()
_COLLECTED = object()
_EMPTY = ()


def _reference(value: Any) -> Callable[[], Any]:
    """Weak where possible, so that `del model` frees it."""
    try:
        weak = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: _COLLECTED if (alive := weak()) is None else alive
