"""The user's own modules as files: finds them in the kernel, and writes them on another machine."""

import itertools
import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path

from nbaccel._config.settings import Settings
from nbaccel._display import surface
from nbaccel._runtime import sources
from nbaccel._serialization import inventory
from nbaccel._worker import missing_files

Code = Mapping[str, bytes]
"""Files by their paths inside the one folder from which a rank imports."""

_MOST_FILES, _MOST_BYTES, _LARGEST_DATA = 5000, 1 << 26, 1 << 20
_MOST_ENTRIES = 2000
"""Looked at in a folder that is no package, and may hold a dataset."""
_DATA = (".json", ".yaml", ".yml", ".toml", ".txt", ".cfg", ".ini", ".csv", ".j2", ".jinja")
_DEEPSPEED = ".deepspeed.json"
_MOST_MARKS = 20
"""In one folder. They only have to keep a loop over its files from ending well."""
STAYS = b"\0stays"
"""The content of a package's file or folder that does not travel. It becomes a broken link."""

_read: dict[str, tuple[tuple[int, int], bytes]] = {}
_has_mentioned = False


def collect(settings: Settings) -> Code:
    """What the kernel has imported, and what a rank's own imports could find here."""
    global _read, _has_mentioned
    imported = dict(_imported())
    roots = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    tops: dict[str, str] = {}
    for name, path in imported.items():
        top = name.partition("/")[0]
        tops.setdefault(top, os.path.join(path.removesuffix(name), top))
    used = set(tops.values())
    libraries: list[str] = []
    for root in roots:
        if sources.is_library(os.path.join(root, "")):
            libraries.append(root)
            continue
        for entry in _entries(root, None):
            if entry.name not in tops and not _is_hidden(entry.name, libraries):
                tops[entry.name] = entry.path
    found = itertools.chain(
        imported.items(), *(_inside(top, path, path in used) for top, path in tops.items())
    )
    code: dict[str, bytes] = {}
    before, _read, size = _read, {}, 0
    for name, path in found:
        if name not in imported and (len(code) >= _MOST_FILES or size > _MOST_BYTES):
            if not _has_mentioned:
                surface.current().note(
                    "There are too many Python files beside the notebook to send them all. Import "
                    "in the kernel the modules that the ranks need."
                )
            _has_mentioned = True
            break
        if not path:
            if not any(each.startswith(f"{name}/") for each in imported):
                code[name] = STAYS
        elif name not in code:
            with suppress(OSError):
                status = os.stat(path)
                stamp, known = (status.st_mtime_ns, status.st_size), before.get(path)
                is_known = known is not None and known[0] == stamp
                _read[path] = known if known and is_known else (stamp, Path(path).read_bytes())
                code[name] = _read[path][1]
                size += status.st_size
    if name := _deepspeed_json(settings):
        with suppress(OSError):  # It may be one of the other machine's.
            code[_DEEPSPEED] = Path(name).read_bytes()
    return code


def _is_hidden(name: str, libraries: list[str]) -> bool:
    """Whether an import here finds a library first. In a rank, the copies come before all."""
    module = name.removesuffix(".py")
    found = PathFinder.find_spec(module, libraries) if module.isidentifier() else None
    return bool(found and found.origin)


def _deepspeed_json(settings: Settings) -> str:
    return str(settings.deepspeed_config.get("deepspeed_config_file") or "")


def with_files_in(folder: Path, settings: Settings) -> Settings:
    """`settings` for the machine on which the code has been written to `folder`."""
    if not (_deepspeed_json(settings) and (folder / _DEEPSPEED).exists()):
        return settings
    section = {**settings.deepspeed_config, "deepspeed_config_file": str(folder / _DEEPSPEED)}
    return replace(settings, deepspeed_config=section)


def _imported() -> Iterator[tuple[str, str]]:
    for module, path in inventory.take().own.items():
        stem = module.replace(".", "/")
        for name in (f"{stem}.py", f"{stem}/__init__.py"):
            if os.path.abspath(path).endswith(f"/{name}"):
                yield name, os.path.abspath(path)


def _inside(
    name: str, path: str, is_used: bool, is_data: bool = False
) -> Iterator[tuple[str, str]]:
    """`is_data` says that this lies in a package, whose small data files go along.

    Its other files have no path.
    """
    base = os.path.basename(name)
    if base[0] == "." or base == "__pycache__":
        return
    if base.endswith(".py") and base[:-3].isidentifier():
        yield name, path
    elif is_data and not (base.isidentifier() and os.path.isdir(path)):
        with suppress(OSError):
            is_small = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_DATA
            yield name, path if is_small and base.endswith(_DATA) else ""
    elif base.isidentifier() and name.count("/") < 10:
        if sources.is_library(os.path.join(path, "")):
            return
        is_package = os.path.isfile(os.path.join(path, "__init__.py"))
        entries = _entries(path, None if is_package else _MOST_ENTRIES)
        names = {entry.name for entry in entries}
        has_code = any(each.endswith(".py") for each in names)
        if names & {"pyvenv.cfg", "conda-meta"}:
            return
        marks = 0
        if is_data and not (is_package or has_code) and len(entries) == _MOST_ENTRIES:
            yield name, ""  # A part of a dataset would pass for the whole.
            return
        for entry in entries:
            is_below = entry.is_dir() and not (is_package or has_code or is_used)
            inner = f"{name}/{entry.name}"
            if not is_below or os.path.isfile(os.path.join(entry.path, "__init__.py")):
                found = _inside(inner, entry.path, False, is_package or is_data)
            else:
                found = iter([(inner, "")] * is_data)
            for each in found:
                marks += (is_mark := each == (inner, ""))
                if marks <= _MOST_MARKS or not is_mark:
                    yield each


def _entries(folder: str, most: int | None) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, most))
    return []


def changes(before: Code, now: Code) -> dict[str, bytes | None]:
    """`None` is for a file that is gone."""
    changed = {name: data for name, data in now.items() if before.get(name) != data}
    return dict.fromkeys(before.keys() - now.keys()) | changed


def write(folder: Path, changed: Mapping[str, bytes | None]) -> None:
    for name, data in changed.items():
        path = folder / name
        if data is None:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # An empty folder would be a namespace package.
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                path.unlink()
            if data == STAYS:
                missing_files.mark(folder, name)
            else:
                path.write_bytes(data)
        linecache.checkcache(str(path))
