"""Words the errors that the user sees."""

import signal
from bdb import BdbQuit
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import tblib

from nbaccel._display.lines import without_colour
from nbaccel._job import diagnosis
from nbaccel._job.diagnosis import Gone, Place
from nbaccel._protocol.messages import Drained, Exited, Failed
from nbaccel._runtime import sources
from nbaccel._runtime.sources import Frame
from nbaccel._runtime.topology import name_ranks
from nbaccel._serialization import unpacking
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.errors import (
    DeadlockError,
    NbaccelError,
    RankDiedError,
    RankError,
    TransferError,
    _like_original,
)

E = TypeVar("E", bound=BaseException)

_CRASH = "Native code crashed: a C extension, a driver, or a library built for another torch."
_CAUSES: dict[int, str] = {
    signal.SIGKILL: (
        "It most likely ran out of memory, and the system killed it. Each rank holds its own model "
        "and batches: use fewer ranks or DataLoader workers, or a smaller batch."
    ),
    signal.SIGSEGV: _CRASH,
    signal.SIGILL: "A library was built for a newer processor than this one.",
    signal.SIGFPE: _CRASH,
    signal.SIGABRT: "Native code gave up. Its last output may say why.",
    signal.SIGBUS: (
        "Shared memory is probably full (/dev/shm, which DataLoader workers use, is 64 MB in "
        "Docker), or a mapped file has been cut short."
    ),
}
_GLOO_MISMATCH = ("op.preamble.length", "op.nread == op.preamble", "size mismatch")
_MISMATCH = (
    "This is most likely a mismatch: the ranks made different collective calls, or passed tensors "
    "of different sizes to one."
)


def raised(
    failed: Mapping[int, Failed], others: Mapping[int, Place], shared: SharedObjects
) -> NbaccelError:
    """For ranks that raised for reasons of their own. The earliest comes first."""
    own = [rank for rank in failed if not failed[rank].headline.startswith("DeadlockError")]
    order = sorted(own or failed, key=lambda rank: failed[rank].time)
    errors = {r: rebuild(failed[r].exceptions, failed[r].headline, shared) for r in order}
    alike: dict[str, list[int]] = {}
    for rank in order:
        alike.setdefault(failed[rank].headline, []).append(rank)
    first = min(next(iter(alike.values())))
    error: NbaccelError
    if len(alike) == 1 and type(errors[first]) in (DeadlockError, TransferError):
        error = type(errors[first])(str(errors[first]))  # type: ignore[assignment]
    else:
        lines = [
            f"{_each_of(ranks)} {'also ' * bool(index)}raised {headline}"
            for index, (headline, ranks) in enumerate(alike.items())
        ]
        if echoes := [rank for rank in order if failed[rank].echo]:
            lines.append(f"Another rank went away before {name_ranks(echoes)} expected it to.")
        error = _like_original("\n".join(lines + _meanwhile(others)), first, errors)
    error._remote_traceback = "\n".join(
        _colour(f"{_each_of(ranks)}: {failed[min(ranks)].traceback}")
        for ranks in list(alike.values())[:3]
        if failed[min(ranks)].traceback
    )
    if sources.ipython_shell() is None:
        error.__cause__ = errors[first]  # Python prints its traceback; IPython prints ours
    return error


def _each_of(ranks: list[int]) -> str:
    names = [name_ranks([rank]) for rank in sorted(ranks)]
    if len(names) > 4:
        return f"{names[0]} and {name_ranks(sorted(ranks)[1:])}"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _colour(traceback: str) -> str:
    return "\n".join(
        f"\x1b[32m{line}\x1b[0m" if line.startswith("  Cell In[") else line
        for line in traceback.splitlines()
    )


def rebuild(exceptions: Payload | None, headline: str, shared: SharedObjects) -> BaseException:
    """A rank's exception, from the fields of its `Failed`."""
    chain: list[tuple[Any, Any]] = []
    if exceptions is not None:
        with suppress(Exception):
            chain = unpacking.in_kernel(exceptions, shared, "the exception")[0]
    cause = None
    for error, traceback in reversed(chain):
        if not isinstance(error, BaseException):
            cause = None
            continue
        error.__cause__ = cause
        if traceback:
            error.__traceback__ = tblib.Traceback.from_dict(traceback).as_traceback()
        cause = error
    return cause or RuntimeError(headline)


def _meanwhile(others: Mapping[int, Place]) -> list[str]:
    running = {
        rank: place for rank, place in others.items() if place and not isinstance(place, Gone)
    }
    return ["The other ranks were at:", diagnosis.table(running)] if running else []


def died(rank: int, death: Exited, last_output: str, others: Mapping[int, Place]) -> RankDiedError:
    code, who = death.code, name_ranks([rank])
    if death.cause:
        lines = [f"{who} is lost: {death.cause}"]
    elif code is None:
        lines = [f"{who} ended without a word, and its exit code was lost."]
    elif code >= 0:
        lines = [f"{who} exited with code {code} before it had finished."]
    else:
        cause = _CAUSES.get(-code, "Something outside nbaccel sent it, such as a job scheduler.")
        mismatch = any(sign in last_output for sign in _GLOO_MISMATCH)
        lines = [
            f"{who} was killed by {signal_name(-code)}.",
            _MISMATCH if mismatch else cause,
        ]
    if stack := format_stack(death.stack):
        lines += ["Its Python stack (most recent call last):", stack]
    if shown := without_colour(last_output).strip("\n").splitlines()[-10:]:
        lines += ["Its last output:", *(f"  {line[-300:]}" for line in shown)]
    return RankDiedError("\n".join(lines + _meanwhile(others)), rank)


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def damage(devices: Mapping[int, Drained]) -> str:
    """What to say of ranks whose optimizers stepped on an aborted collective, if any did."""
    if not (damaged := [rank for rank, each in devices.items() if each.damaged]):
        return ""
    text = (
        f"The weights of {name_ranks(damaged)} are damaged, and so is any copy saved since: a GPU "
        "runs behind its rank's code, and took a step on a collective that had to be aborted."
    )
    if len(damaged) < len(devices):
        return text
    return f"{text}\n{no_whole_replica(devices[damaged[0]].checkpoint)}"


def no_whole_replica(checkpoint: str | None) -> str:
    remedy = f"`accelerator.load_state({checkpoint!r})`" if checkpoint else "your last checkpoint"
    return f"No rank's replica is known to be whole. Go on from {remedy}."


def format_stack(stack: tuple[Frame, ...]) -> str:
    """The frames from the user's first on, in Python's order."""
    own = next((i for i, frame in enumerate(stack) if not sources.is_library(frame.filename)), None)
    shown = [f for f in stack[own or 0 :] if not sources.is_plumbing(f.filename)]
    lines = [f"  {f.where}, in {f.function}" + f"\n    {f.code}" * bool(f.code) for f in shown]
    return "\n".join(lines if len(lines) <= 30 else [*lines[:15], "  [...]", *lines[-15:]])


def stacks(places: Mapping[int, Place]) -> str:
    """Every rank's stack. Ranks at the same place share an entry."""
    alike: dict[str, list[int]] = {}
    for rank, place in sorted(places.items()):
        if isinstance(place, Gone):
            text = f" {place.how}"
        else:
            text = f":\n{format_stack(place) or '  (not in your code)'}"
        alike.setdefault(text, []).append(rank)
    return "\n".join(f"{_each_of(ranks)}{text}" for text, ranks in alike.items())


def interrupted(places: Mapping[int, Place]) -> KeyboardInterrupt:
    return interruption(f"the ranks were at:\n{diagnosis.table(places)}")


def interruption(message: str) -> KeyboardInterrupt:
    error = KeyboardInterrupt(message)
    vars(error)["_render_traceback_"] = _Rendering(error)
    return error


class DebuggerQuit(KeyboardInterrupt, BdbQuit):
    """The user left a rank's debugger. IPython ends the cell on it, and shows no traceback."""


class _Rendering:
    """What IPython shows in place of a traceback through our frames."""

    def __init__(self, error: BaseException) -> None:
        self.name, self.text = type(error).__name__, str(error)

    def __call__(self) -> list[str]:
        return [f"\x1b[31m{self.name}\x1b[0m: {self.text}"]


def extend(error: E, text: str) -> E:
    """Add a paragraph to the error's message."""
    message = f"{error}\n{text}".strip()
    original = error.original if isinstance(error, RankError) else None
    if original is None or error.args is not original.args:
        error.args = (message,)  # Otherwise they are those of the rank's exception.
    if isinstance(error, RankError):
        error._nbaccel_message = message
    if isinstance(error, KeyboardInterrupt):
        vars(error)["_render_traceback_"] = _Rendering(error)
    return error
