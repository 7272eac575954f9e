"""The exceptions that nbaccel raises; each one's facts are all in `str(error)`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbaccel import _exceptions

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeadlockError",
    "LaunchTimeoutError",
    "MachineError",
    "NbaccelError",
    "RankDiedError",
    "RankError",
    "RunError",
    "TransferError",
]


class NbaccelError(Exception):
    """Base class of nbaccel's own errors."""

    _remote_traceback = ""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback through our own frames.
        headline = f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"
        return [*self._remote_traceback.splitlines(), headline]


class ConfigError(NbaccelError, ValueError):
    """An argument, flag, variable or config file asks for something that cannot be done."""


class CheckpointError(NbaccelError, RuntimeError):
    """A checkpoint cannot be written, is damaged, or does not fit what was prepared."""


class RankError(NbaccelError, RuntimeError):
    """A rank raised an exception.

    It is also an instance of that exception's class and has its attributes, so `except KeyError`
    works as in one process. That does not hold for `StopIteration`, `SyntaxError`, exception
    groups, what is not an `Exception`, and a class that cannot be derived from.

    Attributes:
        rank: The rank that failed first.
        original: Its exception. One that cannot be pickled is rebuilt from the parts that can.
        errors: The exception of each rank that failed for a reason of its own.
    """

    def __init__(
        self, message: str, rank: int = 0, errors: Mapping[int, BaseException] | None = None
    ) -> None:
        BaseException.__init__(self, message)
        self._nbaccel_message = message
        self.rank = rank
        self.errors = dict(errors or {})
        self.original = self.errors.get(rank)

    def __str__(self) -> str:
        return str(self._nbaccel_message)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __copy__(self) -> "RankError":
        build, arguments, state = self.__reduce_ex__(4)
        error: RankError = build(*arguments[:2], self.errors)
        vars(error).update(state)
        return error

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class that was combined with the original's cannot be imported by its name.
        kind = type(self)
        build = _like_original if kind.__name__ == "RankError" and self.errors else kind
        errors = {rank: _exceptions.InParts(error) for rank, error in self.errors.items()}
        state = {name: value for name, value in vars(self).items() if name not in _OWN}
        return build, (str(self), self.rank, errors), state


_OWN = ("rank", "errors", "original")
# These steer Python itself: one would end a generator, and IPython draws the other its own way.
_NEVER_COMBINED = (StopIteration, SyntaxError, RankError)


def _like_original(message: str, rank: int, errors: Mapping[int, BaseException]) -> RankError:
    """A `RankError` that is also what `rank` raised, where that can be. Pickles name this."""
    original = errors.get(rank)
    if isinstance(original, Exception) and not isinstance(original, _NEVER_COMBINED):
        with suppress(Exception):
            theirs: type = type(original)
            kind = _exceptions.combined(RankError, theirs, *_OWN)
            error: RankError = _exceptions.assemble(kind, _exceptions.attributes_of(original))
            RankError.__init__(error, message, rank, errors)
            error.args = original.args or error.args  # Handlers read `args[0]`.
            return error
    return RankError(message, rank, errors)


class RankDiedError(RankError):
    """A rank's process ended: it was killed, crashed or ran out of memory."""


class DeadlockError(NbaccelError, RuntimeError):
    """No rank can proceed, because the ranks did not make the same collective calls."""


class LaunchTimeoutError(NbaccelError, TimeoutError):
    """A launch outlasted its `timeout`, or a machine never arrived."""


class MachineError(NbaccelError, RuntimeError):
    """Another machine cannot be reached, or a scheduler has refused or cancelled a job."""


class RunError(NbaccelError, RuntimeError):
    """A background run was stopped or lost, or is in no state to do what was asked."""


class TransferError(NbaccelError, TypeError):
    """A value cannot travel between the kernel and the ranks."""
