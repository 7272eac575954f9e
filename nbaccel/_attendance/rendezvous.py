"""Finds out at the store, with no collective call and no timeout, which ranks come to a save.

A rank that has gone on is blocked in its next collective, and cannot say so. Each rank therefore
has a thread that posts its counts of collective calls while any rank waits in a save.
"""

import _thread
import atexit
import functools
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nbaccel._attendance import collective_counts
from nbaccel._attendance.verdicts import Save, Status, Verdict, judge
from nbaccel._runtime import groups, sources, store_barrier
from nbaccel._runtime.communicator import Communicator, TorchCommunicator
from nbaccel._runtime.topology import name_ranks, on_machine
from nbaccel.errors import CheckpointError

_POLL = 0.1
"""A thread that blocked on the store could not stay away from it while it closes."""
_WARN_AFTER = 30.0
"""After how many seconds a script's rank says what it waits for."""
_SAVES_REMEMBERED = 8
_CLOSING = 1 << 30
"""Added to the number of waiting ranks by a main rank that is about to take the store with it."""
_CLOSE_TIMEOUT = 2.0
"""The most seconds for which a rank that ends waits for threads to let go of the store."""


@dataclass(frozen=True)
class Attendance:
    """The outcome for one rank. With neither field, every rank is in the save."""

    absence: str = ""
    """For the main rank, why it is on its own."""
    written: Path | None = None
    """For another rank, the folder that the main rank has written without it."""


@dataclass(frozen=True)
class _Task:
    number: int = 0
    on_all_ranks: bool = True


_task = _Task()
_listening = threading.Event()
_listening.set()
_member: "_Member | None" = None


def enrol(communicator: Communicator) -> None:
    """Have this rank tell the others whether it is in a save, whenever it has a default group."""
    if isinstance(communicator, TorchCommunicator):
        _install()
        groups.announce_world()


@functools.cache
def _install() -> None:
    collective_counts.install()
    groups.on_world.append(_join)
    groups.before_shutdown(lambda group: _leave() if group is dist.group.WORLD else None)
    atexit.register(_leave)
    atexit.register(groups.on_world.remove, _join)  # In a later exit handler, all ranks must save.


def _join(world: dist.ProcessGroup) -> None:
    global _member
    is_new = _member is None or _member.world is not world
    if is_new and dist.get_backend() not in ("fake", "xla"):
        _leave()
        _member = _Member(world)


def _leave() -> None:
    global _member
    member, _member = _member, None
    if member is not None and member.pid == os.getpid():
        has_crashed = not _task.number and hasattr(sys, "last_value")
        member.leave(failed=has_crashed or isinstance(sys.exc_info()[1], Exception))


@contextmanager
def task(number: int, on_all_ranks: bool) -> Iterator[None]:
    """For a worker's launch or cell, at whose end the rank has finished though it lives on."""
    global _task
    _task, failed = _Task(number, on_all_ranks), True
    _listening.set()
    try:
        yield
        failed = False
    except SystemExit as ending:
        failed = bool(ending.code)
        raise
    finally:
        pause()
        if _member is not None:
            _member.post_end(failed)


def pause() -> None:
    """Stay away from the store until the next task. It may close, and torch would log that."""
    _listening.clear()


def resume() -> None:
    """Undo `pause`, for a task that goes on after all."""
    _listening.set()


def meet(communicator: Communicator, folder: object) -> Attendance:
    """Wait until it is known whether every rank is in this save."""
    me = communicator.topology
    if not isinstance(communicator, TorchCommunicator):
        return Attendance()
    if not _task.on_all_ranks:
        if me.rank:
            raise _without_main(me.rank, "this cell does not run on every rank")
        return Attendance("this cell does not run on every rank")
    awaited = list(range(1, me.world_size)) if me.rank == 0 else [0]
    with _explained(me.rank, awaited):
        communicator.world()
        return Attendance() if _member is None else _member.meet(str(folder), awaited)


@contextmanager
def _explained(rank: int, awaited: list[int]) -> Iterator[None]:
    """A worker has a supervisor to say this. A script may have none, and may be blocked in C."""

    def explain() -> None:
        logging.getLogger("nbaccel.checkpoint").warning(
            f"save_state() on rank {rank} has waited {_WARN_AFTER:g} s for {name_ranks(awaited)} "
            "to call it too, to begin a later collective call, or to finish. It waits on, but "
            "cannot see a rank that is in recv(), or that ended with no process group. If that is "
            "the case, have every rank call accelerator.wait_for_everyone() after this save."
        )

    timer = threading.Timer(_WARN_AFTER, explain)
    timer.daemon = True
    try:
        if not _task.number:
            with suppress(RuntimeError):  # An exit handler may start no thread.
                timer.start()
        yield
    finally:
        timer.cancel()


def _calling_lines() -> list[int]:
    """From the user's first frame on: what started the rank may differ between ranks."""
    frames = [each for each in sources.stack(sys._getframe()) if not sources.is_ours(each.filename)]
    inner = list(dropwhile(lambda each: sources.is_library(each.filename), frames))
    return [each.line for each in inner or frames]


def note_saved_alone(folder: Path) -> None:
    """Release any other rank that came to the main rank's save."""
    if _member is not None and _task.on_all_ranks:
        _member.post_saved_alone(folder)


def _without_main(rank: int, reason: str) -> CheckpointError:
    return CheckpointError(
        f"Rank {rank}{on_machine(rank)} called save_state(), but {reason}. Call it on every rank, "
        "between the same collective calls, or under `if accelerator.is_main_process:`."
    )


class _Member:
    """Posts this rank's status to one default group's store, and reads the other ranks'."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        self.world, self.pid = world, os.getpid()
        self._rank, self._size = world.rank(), world.size()
        self._store = groups.store_of(world, "save")
        self._status, self._save = Status(), Save(0, 0, {}, "", [])
        self._followed = 0
        """The number of the last of the main rank's own saves to which this rank came."""
        self._saved_alone_at: set[tuple[int, ...]] = set()
        """The task and lines of each of those."""
        self._has_left, self._has_stopped = threading.Event(), threading.Event()
        # torchrun keeps its store over a restart, with what the ranks before had posted.
        self._store.set(f"counts/{self._rank}", "{}")
        self._post()
        # Unlisted, since scripts join all their threads.
        _thread.start_new_thread(self._answer, (threading.current_thread(),))

    def _answer(self, rank_thread: threading.Thread) -> None:
        with suppress(RuntimeError):  # the store has closed
            # A connection serves one call at a time, and the rank may be blocked in one.
            store, posted = functools.cache(self._store.clone), ""  # type: ignore[attr-defined]
            while not self._has_left.wait(_POLL):
                if not _listening.is_set():
                    continue
                if (waiting := store().add("waiting", 0)) >= _CLOSING:
                    break
                with suppress(KeyError, ValueError):  # the rank is making or ending a group
                    if waiting and posted != (now := _counts_as_json(rank_thread)):
                        _post(store(), f"counts/{self._rank}", posted := now)
            if _main_hosts_store():
                self._has_left.set()
                store().add("left", 1)
        self._has_stopped.set()

    def _post(self) -> None:
        _post(self._store, f"status/{self._rank}", self._status.to_json())

    def post_end(self, failed: bool) -> None:
        self._status.ended, self._status.failed = _task.number, failed
        with suppress(RuntimeError):
            self._post()

    def post_saved_alone(self, folder: Path) -> None:
        save = self._save
        self._saved_alone_at.add((save.task, *save.lines))
        earlier = [each for each in self._status.alone if each[0].counts == save.counts]
        self._status.alone = [*earlier[-_SAVES_REMEMBERED:], (save, str(folder))]
        with suppress(RuntimeError):
            self._post()
            self._store.get("news")  # Now it is there before any counts that follow it.

    def leave(self, failed: bool) -> None:
        is_open = _listening.is_set() and not self._has_left.is_set()
        if is_open:
            self.post_end(failed)
        self._has_left.set()
        # Python must not shut down under a thread that is in torch.
        self._has_stopped.wait(_CLOSE_TIMEOUT)
        if is_open and self._rank == 0 and _main_hosts_store():
            with suppress(RuntimeError):
                self._store.add("waiting", _CLOSING)
                deadline = time.monotonic() + _CLOSE_TIMEOUT
                while self._store.add("left", 0) < self._size and time.monotonic() < deadline:
                    time.sleep(_POLL / 10)

    def meet(self, folder: str, awaited: list[int]) -> Attendance:
        if self._has_left.is_set():
            raise _without_main(self._rank, "the main process has finished")
        lines, counts = _calling_lines(), collective_counts.of_training()
        was_alone = (_task.number, *lines) in self._saved_alone_at
        self._save = Save(self._save.number + 1, _task.number, counts, folder, lines, was_alone)
        try:
            with self._waiting():
                return self._follow() if self._rank else self._lead(awaited)
        except dist.DistNetworkError:
            if self._rank:
                raise
            return Attendance("the other ranks have been stopped")

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._store.add("waiting", 1)
        try:
            self._status.save = self._save
            self._post()
            yield
        finally:
            self._status.save = None
            with suppress(RuntimeError):
                self._post()
                self._store.add("waiting", -1)

    def _lead(self, awaited: list[int]) -> Attendance:
        for found in self._watch(range(1, self._size)):
            ranks = {verdict: rank for rank, (_, verdict) in reversed(found.items())}
            # A save by all must not give way to a lesser one, unless this is a last-minute rescue.
            if Verdict.FAILED in ranks and sys.exc_info()[1] is None:
                raise _failed(ranks[Verdict.FAILED])
            if absent := ranks.get(Verdict.ABSENT) or ranks.get(Verdict.FAILED):
                return Attendance(f"{name_ranks([absent])} has gone on without calling it")
            if Verdict.UNKNOWN not in ranks:
                saves = [self._save, *(status.save for status, _ in found.values())]
                self._status.admitted = [save.number for save in saves if save]
                break
            awaited[:] = [rank for rank in found if found[rank][1] is Verdict.UNKNOWN]
        return Attendance()

    def _follow(self) -> Attendance:
        for found in self._watch([0]):
            main, verdict = found[0]
            if main.admitted and main.admitted[self._rank] == self._save.number:
                break
            for save, folder in main.alone:
                if save.number > self._followed and save.is_with(self._save):
                    self._followed = save.number
                    return Attendance(written=Path(folder))
            if verdict is Verdict.FAILED:
                raise _failed(0)
            if verdict is Verdict.ABSENT:
                raise _without_main(self._rank, "the main process has gone on without it")
        return Attendance()

    def _watch(self, ranks: Sequence[int]) -> Iterator[dict[int, tuple[Status, Verdict]]]:
        """What is known of `ranks`: now, and after each change."""
        # Counts first: a rank's status is then at least as new as they are.
        keys = [f"{kind}/{rank}" for kind in ("counts", "status") for rank in ranks]
        store_barrier.wait_for_keys(self._store, keys)
        lost: list[int] = []
        seconds = 1.0
        while True:
            news = self._store.get("news")
            posts = dict(zip(keys, self._store.multi_get(keys), strict=True))
            mine, found = collective_counts.of_all_groups(), {}
            for rank in ranks:
                status = Status.from_json(posts[f"status/{rank}"])
                counts = json.loads(posts[f"counts/{rank}"])
                verdict = judge(self._save, mine, status, counts, self._rank == 0)
                is_dead = rank in lost and verdict is not Verdict.ABSENT
                found[rank] = status, Verdict.FAILED if is_dead else verdict
            yield found
            # A process that was killed has posted nothing. A worker's supervisor sees to that.
            if not store_barrier.wait_for_change(self._store, "news", news, seconds):
                lost = [] if _task.number else list(filter(collective_counts.has_hung_up, ranks))
                seconds = min(2 * seconds, 30)


def _post(store: Any, key: str, value: str) -> None:
    store.set(key, value)
    store.set("news", f"{key} {time.monotonic_ns()}")


def _counts_as_json(thread: threading.Thread) -> str:
    return json.dumps(collective_counts.of_thread(thread))


def _main_hosts_store() -> bool:
    """As it does under `srun` or `mp.spawn`, where no launcher has one."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _failed(rank: int) -> dist.DistStoreError:
    # Of this type, so that it is known for an effect of that failure, and never blamed.
    who = f"Rank {rank}{on_machine(rank)}"
    return dist.DistStoreError(f"{who} failed before save_state(), so nothing was saved.")
