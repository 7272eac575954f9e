"""Decides which of the kernel's variables each rank must be sent. The latest assignment wins."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from nbaccel.magics import _fingerprints
from nbaccel.magics._fingerprints import Fingerprint

_NO_IDENTITY = (int, float, complex, str, bytes, tuple, frozenset, range, type(None), ModuleType)


@dataclass
class _Binding:
    """What a kernel's name was last seen to hold."""

    value: Callable[[], Any]
    stamp: int
    touched_in: int | None = None
    """The cell in which the ranks last got or assigned it."""
    named: Collection[int] | None = None
    """The addresses of the kernel's variables when it was first sent."""


@dataclass(frozen=True)
class _Copy:
    """How far a rank has followed a name."""

    stamp: int
    fingerprint: Fingerprint | None
    """Of the value as it was sent; `None` once the rank's value is its own."""


@dataclass(frozen=True)
class Need:
    """What a rank lacks of one variable."""

    keys: tuple[Any, ...] | None = None
    """The keys or attributes that were changed in place; `None` for the whole value."""
    in_place: bool = False
    afresh: bool = False
    """Whether the rank's copy of this very object is to be replaced by the kernel's."""


@dataclass
class Sharing:
    namespace: dict[str, Any]
    hidden: Mapping[str, Any]
    """What IPython itself has put there."""
    lasting: set[str] = field(default_factory=set)
    """Names that a rank may use though the cell does not: its functions' globals, say."""
    _bindings: dict[str, _Binding] = field(default_factory=dict)
    _copies: dict[int, dict[str, _Copy]] = field(default_factory=lambda: defaultdict(dict))
    _repeated: set[str] = field(default_factory=set)
    """Names that were assigned the object that they already held."""
    _fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    _cell: int = 0

    def has(self, name: str) -> bool:
        """Whether the user has a variable of this name in the kernel."""
        if name not in self.namespace or name.startswith("__") or not name.strip("_"):
            return False
        return self.hidden.get(name, self) is not self.namespace[name]

    def variables_by_address(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        for name, value in list(self.namespace.items()):
            if not issubclass(type(value), _NO_IDENTITY) and self.has(name):
                found[id(value)].append(name)
        return dict(found)

    def after_cell(self, assigned: Iterable[str]) -> None:
        """`assigned` is from the cell's text: `n = 5` assigns even if `n` was 5 already."""
        for name in assigned:
            binding = self._bindings.get(name)
            if binding and binding.touched_in != self._cell and self._holds(name):
                binding.stamp += 1
                self._repeated.add(name)
        for name in self._bindings:
            self._stamp(name)  # lets go of values that no variable holds any more
        self._cell += 1

    def _holds(self, name: str) -> bool:
        return self._bindings[name].value() is self.namespace.get(name, _ABSENT)

    def _stamp(self, name: str) -> int:
        """A number that grows with each assignment in the kernel."""
        if name not in self._bindings or not self._holds(name):
            stamp = self._bindings[name].stamp + 1 if name in self._bindings else 1
            self._bindings[name] = _Binding(_reference(self.namespace.get(name, _ABSENT)), stamp)
            self._repeated.discard(name)
            self._fingerprints.pop(name, None)
        return self._bindings[name].stamp

    def is_outdated(self, rank: int, name: str) -> bool:
        """Whether the kernel has assigned `name` since the rank last had to do with it."""
        copy = self._copies[rank].get(name)
        return self.has(name) and (copy is None or copy.stamp != self._stamp(name))

    def needs(
        self, ranks: Collection[int], name: str, named: Collection[int]
    ) -> dict[int, Need | None]:
        """What each of `ranks` lacks of the variable `name`."""
        if not self.has(name):
            return dict.fromkeys(ranks)
        outdated = {rank for rank in ranks if self.is_outdated(rank, name)}
        self._stamp(name)
        copies = {rank: self._copies[rank].get(name) for rank in ranks}
        if outdated or any(copy and copy.fingerprint is not None for copy in copies.values()):
            value, before = self.namespace[name], self._fingerprints.get(name)
            # What counts as a variable must not shift, or a new alias would look like a change.
            binding = self._bindings[name]
            binding.named = named if binding.named is None else binding.named
            self._fingerprints[name] = _fingerprints.take(value, binding.named, before)
        return {
            rank: Need(afresh=name in self._repeated)
            if rank in outdated
            else self._edit(name, copy)
            for rank, copy in copies.items()
        }

    def _edit(self, name: str, copy: _Copy | None) -> Need | None:
        if copy is None or copy.fingerprint is None or copy.fingerprint == self._fingerprints[name]:
            return None
        keys = _fingerprints.changed_keys(copy.fingerprint, self._fingerprints[name])
        return Need(None if keys is None else tuple(keys), in_place=True)

    def history(self, rank: int) -> Hashable:
        """Equal for ranks that have followed the kernel's variables equally far."""
        copies = self._copies[rank].items()
        return frozenset((name, c.stamp, id(c.fingerprint)) for name, c in copies if self.has(name))

    def force(self, name: str, ranks: Iterable[int]) -> None:
        """Count `name` as assigned in the kernel just now, as far as `ranks` go."""
        self._stamp(name)
        self._repeated.add(name)
        for rank in ranks:
            self._copies[rank].pop(name, None)

    def outdated(self, rank: int) -> frozenset[str]:
        """The rank's variables for which the kernel has a later value."""
        return frozenset(name for name in self._copies[rank] if self.is_outdated(rank, name))

    def superseded(self, rank: int) -> list[Any]:
        """The kernel's values of the variables that the rank has assigned since."""
        own = (name for name, copy in self._copies[rank].items() if copy.fingerprint is None)
        return [self.namespace[n] for n in own if self.has(n) and not self.is_outdated(rank, n)]

    def sent(self, rank: int, names: Iterable[str]) -> None:
        for name in names:
            self._follow(rank, name, self._fingerprints[name])

    def assigned_in_rank(self, rank: int, names: Iterable[str]) -> None:
        for name in names:
            self._follow(rank, name, None)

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
            if is_shared:
                self.needs(ranks, name, self.variables_by_address())
            for rank in ranks:
                self._follow(rank, name, self._fingerprints.get(name) if is_shared else None)

    def _follow(self, rank: int, name: str, fingerprint: Fingerprint | None) -> None:
        self._copies[rank][name] = _Copy(self._stamp(name), fingerprint)
        self._bindings[name].touched_in = self._cell


_ABSENT = object()
_COLLECTED = object()


def _reference(value: Any) -> Callable[[], Any]:
    """Weak where possible, so that `del model` frees it."""
    try:
        weak = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: _COLLECTED if (alive := weak()) is None else alive
