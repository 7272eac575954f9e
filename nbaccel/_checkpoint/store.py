"""A folder whose contents change from one whole checkpoint to the next with a single rename.

Each save writes files under names that no other save has, and then renames a manifest, which lists
them, over the old manifest. Whatever the manifest does not list is left over and may be removed.
"""

import contextlib
import errno
import json
import os
import re
import secrets
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

import xxhash

from nbaccel.errors import CheckpointError

VERSION = 1
MANIFEST = "nbaccel-checkpoint.json"

_OURS = re.compile(
    r"nbaccel-(?P<token>[0-9a-f]{16})-"
    r"(?:state\.json|manifest\.json|hooks|(?:common|rank\d+)-\d+\.safetensors)"
)

_T = TypeVar("_T")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Record:
    """What a file held when it was written."""

    size: int
    xxh3: str


@dataclass(frozen=True)
class Manifest:
    """The files of one save."""

    token: str
    files: Mapping[str, Record]
    hook_files: Mapping[str, Record] = field(default_factory=dict)
    """What the user's hooks wrote, under the names that they chose."""

    def to_bytes(self) -> bytes:
        body = {"version": VERSION, **asdict(self)}
        return json.dumps({**body, "xxh3": _digest(body)}, indent=1).encode()


def new_token() -> str:
    # Not `random`, which is seeded alike in each run, and whose state is being saved.
    return secrets.token_hex(8)


def name_for(token: str, part: str) -> str:
    return f"nbaccel-{token}-{part}"


def write(path: Path, chunks: Iterable[bytes | memoryview], *, flush: bool) -> Record:
    """Create a file. With `flush`, return only when it would outlast a power cut."""
    digest, size = xxhash.xxh3_64(), 0
    try:
        with open(path, "xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                size += file.write(chunk)
    except OSError as error:
        error.filename = str(path)
        raise
    if flush:
        sync(path)
    return Record(size, digest.hexdigest())


def sync(path: Path) -> None:
    """Push a file or folder to the disk, where the file system has a way to."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def measure(path: Path) -> Record:
    digest, size, buffer = xxhash.xxh3_64(), 0, memoryview(bytearray(1 << 18))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            size += count
    return Record(size, digest.hexdigest())


def in_parallel(function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    """`map` on a few threads: hashing, copying and file calls all release the GIL."""
    items = list(items)
    # Another thread leaves the cores to the training, and can start no pool once a script ends.
    if len(items) < 2 or threading.current_thread() is not threading.main_thread():
        return [function(item) for item in items]
    with ThreadPoolExecutor(4, "nbaccel-checkpoint") as pool:
        return list(pool.map(function, items))


def has_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def unfinished(folder: Path) -> list[str]:
    """The files of ours in a folder that has no manifest."""
    return [path.name for path, _ in _ours_in(folder)]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        body = json.loads(path.read_bytes())
        version, digest = body["version"], body.pop("xxh3", None)
        if version > VERSION:
            raise CheckpointError(
                f"{path} is in format {version}, and this nbaccel reads up to {VERSION}. "
                "Upgrade nbaccel to load it."
            )
        if digest != _digest(body):
            raise ValueError("its checksum does not match")
        files, hook_files = (
            {_inside(name): Record(**record) for name, record in body[key].items()}
            for key in ("files", "hook_files")
        )
        if _inside(name_for(body["token"], "state.json")) not in files:
            raise ValueError("it lists no state")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(path, f"is not a valid manifest ({error})") from error
    return Manifest(body["token"], files, hook_files)


def verify(folder: Path, files: Iterable[tuple[str, Record]]) -> None:
    """Refuse the first of `files` that is not as it was written."""

    def check(entry: tuple[str, Record]) -> None:
        path, record = folder / entry[0], entry[1]
        if not path.is_file():
            raise damaged(path, "is missing")
        if (size := path.stat().st_size) != record.size:
            raise damaged(path, f"has {size:,} bytes where {record.size:,} were written")
        if measure(path) != record:
            raise damaged(path, "has changed since it was written")

    in_parallel(check, files)


def damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is damaged: {path} {problem}. Nothing was loaded.")


def hook_folder(folder: Path, token: str) -> Path:
    """Where hooks write until the commit. It ends like `folder`, whose name they may parse."""
    return folder / name_for(token, "hooks") / folder.absolute().name


def commit(folder: Path, token: str, files: Mapping[str, Record], *, flush: bool) -> None:
    """Make the save named `token` the folder's checkpoint, and remove the one before."""
    staged = _staged(folder, token)
    hook_files = dict(zip(staged, in_parallel(measure, staged.values()), strict=True))
    if flush:
        in_parallel(sync, staged.values())
    before = _hook_files(folder)
    draft = folder / name_for(token, "manifest.json")
    write(draft, [Manifest(token, files, hook_files).to_bytes()], flush=flush)
    os.replace(draft, folder / MANIFEST)
    if flush:
        sync(folder)
    publish_hook_files(folder, token)
    _remove_unchanged(folder, {k: v for k, v in before.items() if k not in hook_files})
    sweep(folder)


def publish_hook_files(folder: Path, token: str) -> None:
    """Move the hooks' files to their places. A load finishes this if the save was killed."""
    for name, source in _staged(folder, token).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, folder / name)
    shutil.rmtree(folder / name_for(token, "hooks"), ignore_errors=True)


def sweep(folder: Path) -> None:
    """Remove what older saves, and saves that did not finish, left behind."""
    try:
        live = read_manifest(folder).token if has_checkpoint(folder) else None
    except CheckpointError:
        return  # Someone may yet mend the manifest, and there is no telling which files it needs.
    for path, token in _ours_in(folder):
        if token == live:
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def remove(folder: Path) -> None:
    """Remove a checkpoint, and its folder if nothing else is in it."""
    hook_files = _hook_files(folder)
    (folder / MANIFEST).unlink(missing_ok=True)
    _remove_unchanged(folder, hook_files)
    sweep(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _ours_in(folder: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if match := _OURS.fullmatch(path.name):
            yield path, match["token"]


def _staged(folder: Path, token: str) -> dict[str, Path]:
    # The checkpoint may have been renamed since, so the middle folder's name is not known.
    return {
        path.relative_to(root).as_posix(): path
        for root in folder.glob(name_for(token, "hooks") + "/*")
        for path in sorted(root.rglob("*"))
        if path.is_file()
    }


def _hook_files(folder: Path) -> Mapping[str, Record]:
    try:
        return read_manifest(folder).hook_files
    except (CheckpointError, FileNotFoundError):
        return {}


def _remove_unchanged(folder: Path, files: Mapping[str, Record]) -> None:
    for name, record in files.items():
        if (folder / name).is_file() and measure(folder / name) == record:
            (folder / name).unlink()
            with contextlib.suppress(OSError):
                for parent in PurePosixPath(name).parents[:-1]:
                    (folder / parent).rmdir()


def _inside(name: str) -> str:
    """`name`, unless it would lead a load or a removal out of the folder."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(f"it names {name!r}, which is outside the folder")
    return name


def _digest(body: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True).encode())
