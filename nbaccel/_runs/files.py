"""Files that only this user may have written, and locks that end with their holder."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nbaccel._ipc.descriptors import Descriptor
from nbaccel.errors import RunError


def require_own(path: Path, status: os.stat_result | None = None) -> None:
    """Opening a pickle runs its author's code."""
    status = status or path.stat()
    if status.st_uid != os.getuid():
        raise RunError(f"{path} belongs to another user, so it is not opened.")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise RunError(
            f"Other users can write to {path}, so it is not opened. If nobody has, take that "
            "right away with `chmod go-w`."
        )


def open_own(path: Path) -> Descriptor:
    file = Descriptor(os.open(path, os.O_RDONLY))
    require_own(path, os.fstat(file.fileno()))
    return file


def create(path: Path) -> Descriptor:
    return Descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    number, partial = tempfile.mkstemp(dir=path.parent, prefix=".partial-")
    try:
        with open(number, "wb") as file:
            yield file
            file.flush()
            os.fsync(number)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)


def lock(path: Path) -> Descriptor | None:
    """Held for as long as any process has the descriptor. `None` if another holds it."""
    file = create(path)
    return file if _try_lock(file, fcntl.LOCK_EX) else None


def is_locked(path: Path) -> bool:
    try:
        return not _try_lock(Descriptor(os.open(path, os.O_RDONLY)), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(file: Descriptor, kind: int) -> bool:
    try:
        fcntl.flock(file.fileno(), kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def machine_folder() -> Path:
    """For sockets and claims on devices, which mean nothing to other machines."""
    path = Path(tempfile.gettempdir(), f"nbaccel-of-{os.getuid()}")
    path.mkdir(0o700, exist_ok=True)
    require_own(path, path.lstat())
    return path
