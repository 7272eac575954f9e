"""Tells the user's code from library code, and names places in it as a notebook user would."""

import functools
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_REMOTE = "<library>/"
_PLUMBING = (
    f"{os.sep}IPython{os.sep}",
    "<frozen importlib",
    f"{_REMOTE}nbaccel/",
    os.path.join("asyncio", "base_events.py"),
)

_cell_labels: dict[str, str] = {}


@dataclass(frozen=True)
class Source:
    """The text of a cell, which exists in no file."""

    label: str
    lines: tuple[str, ...]


@dataclass(frozen=True)
class Frame:
    """One level of a call stack."""

    filename: str
    line: int
    function: str
    text: str = ""
    """The line itself, if the file is another machine's."""

    @property
    def where(self) -> str:
        return f"{label(self.filename)}, line {self.line}"

    @property
    def code(self) -> str:
        return self.text or linecache.getline(self.filename, self.line).strip()


@dataclass(frozen=True)
class Call:
    """A call that the user's code made into a library: `gather()` at `Cell In[7], line 12`."""

    name: str
    where: str


@functools.cache
def package_folders() -> tuple[str, ...]:
    """The folders that packages are installed into."""
    folders = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")}
    folders.update(path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    return tuple(sorted(os.path.join(folder, "") for folder in folders))


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return (
        *package_folders(),
        os.path.dirname(os.__file__) + os.sep,
        _PACKAGE,
        "<frozen ",
        _REMOTE,
    )


def is_ours(filename: str) -> bool:
    return filename.startswith(_PACKAGE)


def is_library(filename: str) -> bool:
    """Whether the file belongs to Python, an installed package or nbaccel."""
    return filename.startswith(_library_folders())


def is_plumbing(filename: str) -> bool:
    """Whether a traceback should leave the file out."""
    return is_ours(filename) or any(part in filename for part in _PLUMBING)


def label(filename: str) -> str:
    """`Cell In[7]` for a cell's file, and the path for any other."""
    if filename in _cell_labels:
        return _cell_labels[filename]
    count = _execution_count(filename)
    return filename if count is None else f"Cell In[{count}]"


def portable(frame: Frame) -> tuple[str, int, str, str]:
    """The fields of a `Frame` that reads the same on another machine."""
    name = frame.filename
    name = _REMOTE + os.path.basename(name) if is_library(name) else label(name)
    return name, frame.line, frame.function, frame.code


@functools.lru_cache(maxsize=4096)
def library_name(filename: str) -> str:
    """For a library's file, a name that every machine takes for a library's."""
    homes = (*package_folders(), os.path.dirname(_PACKAGE[:-1]) + os.sep, *_library_folders())
    home = next((each for each in homes if filename.startswith(each)), "")
    return (
        _REMOTE + filename[len(home) :]
        if home and is_library(filename) and os.path.isabs(filename)
        else filename
    )


def ipython_shell() -> Any:
    """The IPython shell that this process runs, if any."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _execution_count(filename: str) -> int | None:
    shell = ipython_shell()
    counts: Mapping[str, int] = getattr(getattr(shell, "compile", None), "_filename_map", {})
    if filename in counts or shell is None:
        return counts.get(filename)
    # IPython 7, as on Colab, keeps no such map, but has each cell's text in its history.
    if not (lines := _cell_lines(filename)):
        return None
    text, history = "".join(lines).strip(), shell.history_manager.input_hist_parsed
    return next((n for n in range(len(history) - 1, 0, -1) if history[n].strip() == text), None)


def running_cell() -> str:
    """The label of the cell that this thread is running."""
    labels = (label(frame.filename) for frame in stack(sys._getframe()))
    return next((each for each in labels if each.startswith("Cell In[")), "Cell In[]")


def collect(filenames: Iterable[str]) -> dict[str, Source]:
    """The text of those of `filenames` that are cells."""
    return {name: Source(label(name), lines) for name in filenames if (lines := _cell_lines(name))}


def _cell_lines(filename: str) -> tuple[str, ...]:
    entry: Any = linecache.cache.get(filename, ())
    # IPython 7 gives its entries a time, as if they were files.
    is_cell = len(entry) == 4 and (entry[1] is None or not os.path.exists(filename))
    return tuple(entry[2]) if is_cell else ()


def remember(sources: Mapping[str, Source]) -> None:
    """Make cells of another process known to tracebacks, `inspect` and `pdb` in this one."""
    for filename, source in sources.items():
        _cell_labels[filename] = source.label
        linecache.cache[filename] = (sum(map(len, source.lines)), None, [*source.lines], filename)


def stack(frame: FrameType | None) -> tuple[Frame, ...]:
    """The calls that led to `frame`, outermost first."""
    frames = []
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(reversed(frames))


def call_in(frames: tuple[Frame, ...]) -> Call:
    """The last call that the user's code made in `frames`; nameless if it went into C code."""
    own = [index for index, frame in enumerate(frames) if not is_library(frame.filename)]
    if not own:
        return Call("", frames[-1].where if frames else "")
    names = (frame.function for frame in frames[own[-1] + 1 :])
    name = next((n for n in names if n[0] not in "_<" and n not in _DECORATORS), None)
    return Call(f"{name}()" if name else "", frames[own[-1]].where)


_DECORATORS = frozenset({"wrapper", "wrapped", "inner", "decorate_context", "decorate_autocast"})


def user_call() -> Call:
    """The call into nbaccel that this thread is serving."""
    return call_in(stack(sys._getframe()))
