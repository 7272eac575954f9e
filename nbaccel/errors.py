"""The exceptions that nbaccel raises; each one's facts are all in `str(error)`."""

from collections.abc import Mapping

__all__ = [
    "CheckpointError",
    "ConfigError",
    "DeadlockError",
    "LaunchTimeoutError",
    "NbaccelError",
    "RankDiedError",
    "RankError",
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

    Attributes:
        rank: The rank that failed first.
        original: Its exception. One that cannot be pickled is rebuilt from the parts that can.
        errors: The exception of each rank that failed for a reason of its own.
    """

    def __init__(
        self, message: str, rank: int = 0, errors: Mapping[int, BaseException] | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.errors = dict(errors or {})
        self.original = self.errors.get(rank)


class RankDiedError(RankError):
    """A rank's process ended: it was killed, crashed or ran out of memory."""


class DeadlockError(NbaccelError, RuntimeError):
    """No rank can proceed, because the ranks did not make the same collective calls."""


class LaunchTimeoutError(NbaccelError, TimeoutError):
    """A launch outlasted its `timeout`, or a machine never arrived."""


class TransferError(NbaccelError, TypeError):
    """A value cannot travel between the kernel and the ranks."""
