"""A run's folder: its name, its description and its status. docs/formats.md has the format."""

import hashlib
import json
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Literal, cast

from nbaccel._config import values
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import files
from nbaccel.errors import ConfigError, RunError

VERSION = 1
Status = Literal["queued", "running", "finished", "failed", "stopped", "lost", "disconnected"]
State = Status | Literal["asking"]
"""A run that is asking is running, and waits for somebody to type."""

_LONGEST_NAME = 200
_PLAIN = re.compile(r"[a-z0-9][a-z0-9_.=+-]{0,79}")


@dataclass(frozen=True)
class Description:
    """What is known when a run is launched."""

    function: str
    ranks: int
    device: str
    arguments: Mapping[str, str] = field(default_factory=dict)
    all_results: bool = False
    prefix_template: str | None = None
    kept: bool = False
    """Whether these are the magic's ranks, which run no function."""
    name: str = ""
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    created: float = field(default_factory=time.time)
    host: str = field(default_factory=socket.gethostname)
    socket: str = ""


def root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    chosen = os.environ.get("NBACCEL_RUNS_DIR") or f"{state}/nbaccel/runs"
    return Path(chosen).expanduser().absolute()


def check_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ConfigError(f"A run's name must be some text, and is {name!r}.")
    if len(name) > _LONGEST_NAME:
        raise ConfigError(f"A run's name has at most {_LONGEST_NAME} characters, not {len(name)}.")
    return name


def path_of(name: str) -> Path:
    """Different for different names, also where the file system ignores case."""
    if _PLAIN.fullmatch(check_name(name)):
        return root() / name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:16]
    return root() / f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:40]}~{digest}"


def taken(name: str) -> ConfigError:
    return ConfigError(
        f"There is a run named {name!r} already. Choose another name, or remove that run and its "
        f"result with `nbaccel.attach({name!r}).delete()`."
    )


@dataclass(frozen=True)
class RunFolder:
    path: Path
    description: Description

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def journal(self) -> Path:
        return self.path / "journal.jsonl"

    @property
    def outcome(self) -> Path:
        return self.path / "outcome.json"

    @property
    def way(self) -> Path:
        """If this is the mirror of a run on another machine, how to reach that."""
        return self.path / "elsewhere.json"

    @property
    def has_agent(self) -> bool:
        return files.is_locked(self.path / "agent.lock")

    def state(self) -> State:
        has_agent = self.has_agent  # First: an agent writes the outcome before it ends.
        self.require()
        with suppress(FileNotFoundError, ValueError):
            return cast(State, json.loads(self.outcome.read_bytes())["status"])
        marks = (mark.suffix[1:] for mark in self.path.glob("state.*"))
        if has_agent:
            return cast(State, next(marks, "running"))
        return "disconnected" if self.way.exists() else "lost"

    def status(self) -> Status:
        return "running" if (state := self.state()) == "asking" else state

    def is_over(self) -> bool:
        return self.status() not in ("queued", "running", "disconnected")

    def mark(self, state: State) -> None:
        """For the agent. Renaming takes no space, so it works on a full disk."""
        with suppress(OSError, StopIteration):
            next(self.path.glob("state.*")).rename(self.path / f"state.{state}")

    def require(self) -> None:
        with suppress(FileNotFoundError):
            if read(self.path).description.id == self.description.id:
                return
        raise RunError(f"The run {self.name!r} has been deleted.")

    def remove(self) -> None:
        """The name is free at once, and a removal that is cut short leaves no half of a run."""
        doomed = self.path.rename(self.path.with_name(f".deleted-{self.description.id}"))
        shutil.rmtree(doomed, ignore_errors=True)  # NFS keeps the files that are still open
        if self.description.host == socket.gethostname():
            Path(self.description.socket).unlink(missing_ok=True)


def create(
    description: Description, name: str, path: Path | None = None
) -> tuple[RunFolder, Descriptor]:
    """The new folder, and the lock that says that it has an agent.

    Raises:
        FileExistsError: The name is taken.
    """
    path, address = path or path_of(name), files.machine_folder() / f"{description.id}.socket"
    description, draft = replace(description, name=name, socket=str(address)), None
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=path.parent, prefix=".new-"))
        files.require_own(draft)
        with files.written_atomically(draft / "run.json") as file:
            file.write(json.dumps({"version": VERSION, **asdict(description)}, indent=1).encode())
        for each in ("journal.jsonl", "state.queued"):
            files.create(draft / each)
        held = files.lock(draft / "agent.lock")
        assert held is not None
        draft.rename(path)  # It fails if there is one with anything in it.
    except OSError as error:
        if os.path.lexists(path):
            raise FileExistsError(name) from None
        raise ConfigError(
            f"A run's folder cannot be made in {path.parent}: {error.strerror}. "
            "NBACCEL_RUNS_DIR names another place."
        ) from None
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)
    return RunFolder(path, description), held


def read(path: Path) -> RunFolder:
    files.require_own(path)
    try:
        stored = json.loads((path / "run.json").read_bytes())
        if stored["version"] > VERSION:
            raise RunError(
                f"{path} has format version {stored['version']}, and this nbaccel reads up to "
                f"{VERSION}. Upgrade nbaccel."
            )
        return RunFolder(path, Description(**{f.name: stored[f.name] for f in fields(Description)}))
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path / 'run.json'} is damaged: {error!r}.") from None


def find(name: str) -> RunFolder:
    try:
        return read(path_of(name))
    except (FileNotFoundError, NotADirectoryError):
        hint = values.suggestion(name, [each.name for each in listed()])
        raise ConfigError(f"There is no run named {name!r} in {root()}.{hint}") from None
    except PermissionError:
        raise RunError(f"{path_of(name)} belongs to another user, so it is not opened.") from None


def listed() -> list[RunFolder]:
    """This user's runs, oldest first."""
    return sorted(_readable(), key=lambda folder: folder.description.created)


def _readable() -> Iterator[RunFolder]:
    for path in root().glob("[!.]*"):
        with suppress(OSError, RunError):
            yield read(path)
