"""Shows a run from its journal, and waits for its agent's answers."""

import time
from collections.abc import Iterable
from contextlib import suppress

from nbaccel._display import record, surface
from nbaccel._display.backlog import Backlog
from nbaccel._display.reports import Metrics
from nbaccel._display.view import View
from nbaccel._driver import foreground
from nbaccel._driver.background import mirrors
from nbaccel._ipc.channel import Channel
from nbaccel._job.events import FromRank, Question, Waiting
from nbaccel._runs import journal, sockets
from nbaccel._runs.folder import RunFolder
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.requests import Answer, Follow
from nbaccel._timing.stopwatch import Timing
from nbaccel.errors import RunError

_TICK = 0.05


def _view(folder: RunFolder, on: surface.Surface | None = None, records: bool = False) -> View:
    described = folder.description
    ranks = range(described.ranks or 1)
    return View(ranks, prefix_template=described.prefix_template, is_replay=not records, on=on)


def text(folder: RunFolder) -> str:
    view = _view(folder, kept := surface.Text())
    for rank, event in journal.Reader(folder.journal).read():
        if isinstance(event, journal.Restart):
            view.flush()
        elif not isinstance(event, Metrics):
            view.handle(rank, event)
    view.close()
    return "".join(kept.parts)


def logged(folder: RunFolder) -> record.Record:
    """What the latest `Accelerator` logged, in the last attempt that logged anything."""
    recorders = [record.Recorder({}, is_replay=True)]
    for rank, event in journal.Reader(folder.journal).read():
        if isinstance(event, journal.Restart):
            recorders.append(record.Recorder({}, is_replay=True))
        elif isinstance(event, Metrics):
            recorders[-1].take(rank, event)
    return next((r.latest for r in reversed(recorders) if r.latest.series), record.Record())


def timings(folder: RunFolder) -> dict[int, Timing]:
    """Each rank's latest timing in the run's journal."""
    entries = journal.Reader(folder.journal).read()
    return {rank: event for rank, event in entries if isinstance(event, Timing)}


class _Follower:
    def __init__(self, folder: RunFolder, records: bool) -> None:
        self._folder, self._reader = folder, journal.Reader(folder.journal)
        self.view = _view(folder, records=records)

    def replay(self) -> None:
        backlog = self._backlog()
        for rank, event in self._reader.read():
            if isinstance(event, journal.Restart):
                self._show([*backlog.events(), (rank, event)])
                backlog = self._backlog()
            else:
                backlog.add(rank, event)
        self._show(backlog.events())

    def catch_up(self) -> None:
        self._show(self._reader.read())

    def _backlog(self) -> Backlog:
        return Backlog(self._folder.description.ranks or 1, "; the run's output() has them all")

    def _show(self, entries: Iterable[journal.Entry]) -> None:
        for rank, event in entries:
            if isinstance(event, journal.Restart):
                self.view.close(failed=True)
                self.view = _view(self._folder)
            else:
                self.view.handle(rank, event)
        self.view.tick()


def _start_following(folder: RunFolder) -> Channel | None:
    with suppress(EOFError, OSError, RunError):  # Another machine's can be read all the same.
        (agent := sockets.connect(folder)).send(Follow())
        return agent
    return None


def follow(folder: RunFolder, records: bool = False) -> None:
    """Until the run is over. An interrupt leaves the output as it stands.

    With `records`, what it logs becomes the kernel's `history()`.
    """
    follower, agent = _Follower(folder, records), None
    try:
        mirrors.reconnect(folder)
        agent = _start_following(folder)
        is_over = folder.is_over()
        follower.replay()
        while not is_over:
            message = None
            try:
                message = agent.receive() if agent and agent.ready(_TICK) else None
            except (EOFError, OSError):
                agent = None
            time.sleep(0 if agent else _TICK)
            if not agent and folder.way.exists():
                follower.view.status(mirrors.reconnect(folder, patiently=True) or None)
                agent = _start_following(folder)
            is_over = folder.is_over()
            follower.catch_up()
            if agent and message:
                _take(message, agent, follower.view, folder)
    except BaseException:
        follower.view.leave()
        raise
    finally:
        if agent is not None:
            agent.close()
    status = folder.status()
    follower.view.close(status != "finished", status == "stopped")


def ask(folder: RunFolder, request: object) -> Outcome:
    """Raises `EOFError` if the run ends first. An interrupt calls the request off."""
    agent, view = sockets.connect(folder), _view(folder)
    try:
        agent.send(request)
        while True:
            while not agent.ready(_TICK):
                view.tick()
            if isinstance(message := agent.receive(), Outcome):
                return message
            _take(message, agent, view, folder)
    except ConnectionError:
        raise EOFError from None
    finally:
        agent.close()
        view.close()


def _take(message: object, agent: Channel, view: View, folder: RunFolder) -> None:
    match message:
        case FromRank(rank, event):
            view.handle(rank, event)
        case Waiting(note):
            view.status(note)
        case Question():
            answer = Answer(foreground.prompt(message, view, folder.description.ranks))
            with suppress(OSError):
                agent.send(answer)
    view.tick()
