"""The tasks of a paused rank: `pull` and `call` on the running function's variables."""

import inspect
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from nbaccel._runtime import recovery, sources
from nbaccel._serialization import unpacking
from nbaccel._serialization.packing import ToKernel
from nbaccel._serialization.payload import Payload
from nbaccel._strategies import unsharding
from nbaccel._worker import drawing
from nbaccel._worker.rank import Rank


def _variables(rank: Rank) -> dict[str, Any]:
    """The launched function's locals, then those of what it has called, then its globals."""
    found = dict(rank.namespace)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    own = [frame for frame in frames if not sources.is_library(frame.f_code.co_filename)]
    # The launched function may be an installed package's.
    for frame in own or [f for f in frames if not sources.is_ours(f.f_code.co_filename)]:
        variables = frame.f_locals
        found.update(variables)
        # Before Python 3.13 this is a copy that the frame keeps, and it would outlast a `del`.
        is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        if is_copy and sys.getrefcount(variables) <= 3:
            variables.clear()
    return found


@dataclass(frozen=True)
class ListVariables:
    def run(self, rank: Rank, /) -> list[str]:
        return [name for name in _variables(rank) if not name.startswith("__")]


@dataclass(frozen=True)
class Visit:
    """Pack the variable in `names`, or what `function` returns when it is given them."""

    names: tuple[str, ...]
    function: Payload | None
    known: frozenset[int]
    wanted: bool = True

    def run(self, rank: Rank, /) -> Payload | None:
        rank.known = self.known
        variables = _variables(rank)
        if self.function is None:
            label, value = self.names[0], variables.get(self.names[0])
        else:
            label, value = "result", self._call(rank, self.function, variables)
        # Making a sharded model whole takes every rank.
        if not (self.wanted or recovery.strategies_that_cannot_regroup()):
            return None
        with unsharding.in_pause(self.wanted):
            packer = ToKernel(rank.shared, self.known)
            packer.add(label, value)
        return packer.finish() if self.wanted else None

    def _call(self, rank: Rank, payload: Payload, variables: dict[str, Any]) -> Any:
        # Its globals are its own, or they would replace those that the training uses.
        namespace = {"__name__": "__main__", "__builtins__": rank.namespace["__builtins__"]}
        [function], _ = unpacking.in_rank(payload, rank.shared, namespace, rank.device)
        with drawing.figures_shown():
            return function(**{name: variables[name] for name in self.names})
