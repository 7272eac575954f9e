"""What all targets have in common."""

import os
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nbaccel._remote import chunks
from nbaccel._remote.links import Link, Startup, Watcher
from nbaccel.errors import ConfigError, NbaccelError

Env = Mapping[str, object] | Iterable[str] | None
PathLike = str | os.PathLike[str]

_OUR_SWITCHES = ("NBACCEL_LOG", "NBACCEL_DEADLOCK_DETECTION", chunks.LIMIT)


class Target:
    """What `on=` takes."""

    def __init__(self, env: Env) -> None:
        names = [env] if isinstance(env, str) else () if env is None else env
        if not isinstance(names, Iterable):
            raise ConfigError(f"env must be a dict, or a list of names, and is {env!r:.80}.")
        self._env = dict(env) if isinstance(env, Mapping) else dict.fromkeys(names)
        for name, value in self._env.items():
            if not (isinstance(name, str) and re.fullmatch(r"[^=\0]+", name)):
                shown = name.partition("=")[0] + "=..." if "=" in str(name) else name
                raise ConfigError(f"env has {shown!r}, which is not a variable's name.")
            if not isinstance(value, str | int | float | os.PathLike | None) or "\0" in str(value):
                raise ConfigError(f"env[{name!r}] must be text or a number.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def _variables(self, earlier: Mapping[str, str] | None = None) -> dict[str, str]:
        """Those that travel. One that is only named has the value that it has here, now."""
        here = {**(earlier or {}), **os.environ}
        for name, value in self._env.items():
            if value is None and name not in here:
                raise ConfigError(f"env names {name}, which is not set in this kernel.")
        ours = {name: here[name] for name in _OUR_SWITCHES if name in here}
        return ours | {n: here[n] if v is None else str(v) for n, v in self._env.items()}


@dataclass(frozen=True)
class Notice:
    """That the machines are about to be taken away."""

    text: str
    seconds: float
    """About how long they are still there."""
    is_time_limit: bool = False


class Lease(ABC):
    """A hold on a target's machines, for one launch with its restarts, or for the magic's ranks."""

    @abstractmethod
    def links(self, watcher: Watcher, patience: float) -> list[Link]:
        """To an agent on each machine, which ends after `patience` seconds without a word."""

    def notice(self, was_terminated: bool) -> Notice | None:
        """It never blocks. `was_terminated` says that an agent has had SIGTERM."""
        return None

    def ending(self) -> NbaccelError | None:
        """Why the machines have been taken away, if so. A `RankError` may be tried again."""
        return None

    @abstractmethod
    def close(self) -> None: ...


class LiveTarget(Target, ABC):
    """One on whose machines agents can be started."""

    _is_scheduled = False
    """Whether a scheduler gives the machines, and may take them away."""

    def __init__(self, env: Env, link_timeout: float) -> None:
        super().__init__(env)
        is_number = isinstance(link_timeout, int | float) and not isinstance(link_timeout, bool)
        if not (is_number and 3 <= link_timeout <= 1e6):
            raise ConfigError(f"link_timeout is {link_timeout!r}. It must be 3 seconds or more.")
        self._link_timeout = link_timeout

    @property
    @abstractmethod
    def _machines(self) -> int: ...

    @property
    @abstractmethod
    def _label(self) -> str:
        """As in `4 ranks on gpu1 and gpu2`."""

    def _foresee(self, asked: int | None) -> tuple[int, str] | None:
        """The ranks on each machine and their kind of device, unless the machines can be asked."""
        return None

    @abstractmethod
    def _lease(self, startup: Startup, ranks_each: int = 1) -> Lease:
        """It starts nothing yet."""

    def _home(self) -> "LiveTarget | None":
        """The `SSH` whose first machine supervises ranks that outlive the kernel, if any."""
        return None

    def _from_home(self) -> "LiveTarget | None":
        """How that machine reaches the ranks' own. `None` if the kernel has to introduce them."""
        return None


def text(name: str, value: object) -> str:
    """An argument that goes into a command."""
    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(given, str) or not given.strip() or re.search(r"[\0\n\r]", given):
        raise ConfigError(f"{name} must be one line of text, and is {value!r:.80}.")
    return given


def count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{name} is {value!r:.80}. It must be a whole number, {least} or more.")
    return value


def shell_path(path: str) -> str:
    """One word for another machine's shell, in which only a leading `~/` means anything."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
