"""A rank's tasks that run the user's code: a cell, a post-mortem and a completion."""

import ast
import asyncio
import functools
import importlib
import inspect
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, TracebackType
from typing import Any

from nbaccel._runtime import optimizer_steps, recovery, sources
from nbaccel._runtime.events import Note, emit
from nbaccel._worker import drawing, regrouping, shell
from nbaccel._worker.patches import prompts
from nbaccel._worker.rank import Rank
from nbaccel.accelerator import Accelerator
from nbaccel.magics._tasks.pairings import Pairings

_RESULT = "__cell_result__"


class Notebook:
    """What a rank keeps from one cell to the next."""

    def __init__(self, rank: Rank) -> None:
        first = shell.RankShell.instance()
        self.shell = first if first.user_module is rank.module else shell.create(rank.module)
        self.traceback: TracebackType | None = None
        self.assigned: set[str] = set()

    @functools.cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def take_assigned(self) -> frozenset[str]:
        """The names assigned or deleted since the kernel last asked."""
        names, self.assigned = self.assigned, set()
        return frozenset(names)


@dataclass(frozen=True)
class Begin:
    is_kept: bool = False
    is_scheduled: bool = False
    """Whether a scheduler's warning may have to stop a cell at an update."""

    def run(self, rank: Rank, /) -> None:
        rank.known = frozenset() if self.is_kept else None
        rank.own(Notebook)
        if self.is_scheduled:
            rank.pauses.count_updates()
        optimizer_steps.track()
        regrouping.track_replicated_modules()
        rank.namespace["accelerator"] = Accelerator()


@dataclass(frozen=True)
class Cell:
    filename: str
    source: sources.Source
    flags: int
    """The kernel's `__future__` imports."""
    submodules: tuple[str, ...]
    outdated: frozenset[str]
    """Names for which the kernel has a later value, which this cell does not need."""
    writes: frozenset[str]
    surely_writes: frozenset[str]

    def run(self, rank: Rank, /) -> frozenset[str]:
        notebook, namespace = rank.own(Notebook), rank.namespace
        notebook.traceback = None
        recovery.note_step(False)
        sources.remember({self.filename: self.source})
        rank.modules.refresh()
        for name in self.submodules:
            with suppress(ImportError):
                importlib.import_module(name)
        # Once it is gone, any value that the name has after the cell is the cell's.
        for name in self.outdated & self.writes:
            namespace.pop(name, None)
        Review(self.outdated | self.surely_writes).run(rank)
        # Addresses, since the values themselves would stay in memory while the cell runs.
        before = {name: id(value) for name, value in namespace.items()}
        try:
            with notebook.shell.builtin_trap, drawing.figures_shown():
                self._execute(notebook, namespace)
            notebook.assigned |= self.surely_writes
        except BaseException as error:
            notebook.traceback = error.__traceback__
            raise
        finally:
            now = {name: id(value) for name, value in list(namespace.items())}
            notebook.assigned |= {name for name, _ in before.items() ^ now.items()}
        if self.writes:
            Review(self.outdated - self.writes).run(rank)
        return notebook.take_assigned()

    def _execute(self, notebook: Notebook, namespace: dict[str, Any]) -> None:
        text = "".join(self.source.lines)
        tree = ast.parse(text, self.filename)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr) and not _has_semicolon(self.source, last):
            # One piece of code, so that a debugger steps on to the last line as to any other.
            target = ast.copy_location(ast.Name(_RESULT, ast.Store()), last)
            tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
        try:
            _run(compile_cell(tree, self.filename, self.flags), namespace, notebook)
        finally:
            value = namespace.pop(_RESULT, None)
        if value is not None:
            notebook.shell.show_result(value)


def _has_semicolon(source: sources.Source, statement: ast.stmt) -> bool:
    line = source.lines[(statement.end_lineno or 1) - 1].encode()
    return line[statement.end_col_offset :].lstrip().startswith(b";")


def compile_cell(tree: ast.Module, filename: str, flags: int) -> CodeType:
    code: CodeType = compile(
        tree, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True
    )
    return code


def _run(code: CodeType, namespace: dict[str, Any], notebook: Notebook) -> None:
    value = eval(code, namespace)
    if not code.co_flags & inspect.CO_COROUTINE:
        return
    task = notebook.loop.create_task(value)
    try:
        notebook.loop.run_until_complete(task)
    finally:
        if task.cancel():  # an interrupt left it waiting, and its `finally` blocks should run
            with suppress(asyncio.CancelledError):
                notebook.loop.run_until_complete(task)


@dataclass(frozen=True)
class TakeAssigned:
    def run(self, rank: Rank, /) -> frozenset[str]:
        return rank.own(Notebook).take_assigned()


@dataclass(frozen=True)
class Review:
    """Warn of optimizers that have lost their models, unless they are about to be replaced."""

    about_to_go: frozenset[str]

    def run(self, rank: Rank, /) -> None:
        for warning in rank.own(Pairings).review(self.about_to_go):
            emit(Note(warning))


@dataclass(frozen=True)
class PostMortem:
    def run(self, rank: Rank, /) -> None:
        if (traceback := rank.own(Notebook).traceback) is not None:
            prompts.post_mortem(traceback)


@dataclass(frozen=True)
class Complete:
    text: str
    """A dotted name, of which the last part is unfinished."""

    def run(self, rank: Rank, /) -> list[str]:
        *owners, start = self.text.split(".")
        names = list(rank.namespace)
        try:
            if owners:
                names = dir(functools.reduce(getattr, owners[1:], rank.namespace[owners[0]]))
        except Exception:
            return []
        hidden = "__" if start.startswith("_") else "_"
        return sorted(n for n in names if n.startswith(start) and not n.startswith(hidden))
