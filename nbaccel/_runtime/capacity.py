"""Finds how much host memory this process can still take, inside a container or out of one."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil


@dataclass(frozen=True)
class _Files:
    """What one version of cgroups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]
    """Entries of `memory.stat` that count as usage, but that the kernel gives back on demand."""


_BY_FILESYSTEM = {
    "cgroup": _Files(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
    "cgroup2": _Files(
        ("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file")
    ),
}


def available_memory() -> int:
    """Bytes free to this process: the least that the machine, its cgroups and `ulimit` allow."""
    machine = psutil.virtual_memory().available
    return max(0, min([machine, *cgroup_headroom(Path("/proc/self")), *_ulimit_headroom()]))


def cgroup_headroom(process: Path) -> Iterator[int]:
    """The bytes left under each limit on the cgroup of `/proc/<pid>`, and on those above it."""
    for folder, files in _cgroups(process):
        limits = [int(text) for name in files.limits if (text := _read(folder / name)).isdigit()]
        if limits:
            stat = dict(re.findall(r"(\w+) (\d+)", _read(folder / "memory.stat")))
            cache = sum(int(stat.get(name, 0)) for name in files.cache)
            yield min(limits) - max(0, int(_read(folder / files.usage) or 0) - cache)


def _cgroups(process: Path) -> Iterator[tuple[Path, _Files]]:
    memberships = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(process / "cgroup"), re.M):
        if not controllers or "memory" in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mount = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, point, kind, options in re.findall(mount, _read(process / "mountinfo"), re.M):
        if kind in memberships and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container sees its own cgroup at the mount point, often under the host's name.
            own = memberships[kind]
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            for level in (below, *below.parents):
                yield Path(point, level), _BY_FILESYSTEM[kind]


def _ulimit_headroom() -> Iterator[int]:
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - taken


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
