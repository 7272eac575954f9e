"""Follows who waits for whom during a job, to report a long wait and to find a deadlock."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbaccel._job import diagnosis
from nbaccel._job.diagnosis import Gone, Place, Standstill
from nbaccel._job.events import Waiting
from nbaccel._job.group import RankGroup
from nbaccel._job.peers import Peers
from nbaccel._job.rank_state import RankState

PROBE_EVERY = 0.5
_SLOW_AFTER = 10.0
_CHANGING: dict[str, Any] = dict.fromkeys(
    ("time", "cpu_time", "disk_reads", "network_bytes", "handling")
)
"""What may differ between snapshots of one standstill."""


class WaitWatcher:
    def __init__(self, group: RankGroup, states: Sequence[RankState], peers: Peers | None) -> None:
        self._group, self._states, self._peers = group, states, peers
        self._is_wanted = os.environ.get("NBACCEL_DEADLOCK_DETECTION") != "0"
        self._waiting_since: dict[int, tuple[object, float]] = {}
        self._elsewhere: list[Standstill] | None = None if peers else []
        self._posted: Standstill | None = None

    def look(self) -> None:
        """Probe the ranks if it is time to, and tell the other machines and the user."""
        # Near a deadlock, other machines are also told where each device's calls were made.
        thorough = self._peers is not None and self._peers.all_stand_still
        if self._group.probe(self._states, PROBE_EVERY, thorough):
            self._mention_slow_ranks()
            if self._peers:
                self._posted = self._standstill()
                self._elsewhere = self._peers.exchange(self._posted)

    def is_deadlock(self) -> bool:
        if self._elsewhere is None or (here := self._standstill()) is None:
            return False
        if self._peers and here != self._posted:
            return False
        return diagnosis.is_deadlock([here, *self._elsewhere], self._longest_wait())

    def everyone(self, places: Mapping[int, Place]) -> dict[int, Place]:
        """`places`, with those of the ranks that are outside this job or on other machines."""
        others = {rank: at for each in self._elsewhere or () for rank, at in each.places.items()}
        return {**self._with_bystanders(places), **others}

    def explain(self, places: Mapping[int, Place]) -> str:
        queues = {state.rank: state.queue.pending for state in self._states}
        for each in self._elsewhere or ():
            queues |= {rank: snapshot.on_device for rank, snapshot in each.waiting.items()}
        stuck = {rank: pending[0] for rank, pending in queues.items() if pending}
        return diagnosis.explain(self.everyone(places), stuck)

    def _with_bystanders(self, places: Mapping[int, Place]) -> dict[int, Place]:
        return {**dict.fromkeys(self._group.ranks, Gone("is not running this cell")), **places}

    def _standstill(self) -> Standstill | None:
        group, busy = self._group, self._group.busy
        # A rank that does not answer may be working.
        if not self._is_wanted or any(group.silent_for(each) > PROBE_EVERY for each in busy):
            return None
        # A rank that has just finished may have freed the others with its last call.
        since = max(state.finished_at for state in group.states)
        recent = {each.rank: [s for s in each.snapshots if s.time > since] for each in busy}
        if (waiting := diagnosis.surely_waiting(recent)) is None:
            return None
        # Of a process that has ended without counting its calls, nothing is known.
        idle = (s for s in group.states if not s.busy and (s.device.calls or not s.stopped))
        return Standstill(
            {rank: replace(each, **_CHANGING, cells={}) for rank, each in waiting.items()},
            {state.rank: state.queue.calls for state in idle},
            self._with_bystanders({state.rank: state.place for state in self._states}),
        )

    def _longest_wait(self) -> float:
        now = self._group.clock()
        return now - min((since for _, since in self._waiting_since.values()), default=now)

    def _mention_slow_ranks(self) -> None:
        group, before, self._waiting_since = self._group, self._waiting_since, {}
        now, busy = group.clock(), [state for state in self._states if state.busy]
        waiting = {
            state.rank: last
            for state in busy
            if state.snapshots
            if diagnosis.waits(last := state.snapshots[-1]) or last.connecting
        }
        for rank, last in waiting.items():
            progress, since = before.get(rank, (None, now))
            self._waiting_since[rank] = (last.progress, since if progress == last.progress else now)
        working = {state.rank: state.place for state in busy if state.rank not in waiting}
        if not working:
            working = {rank: () for rank in range(group.world_size) if rank not in group.ranks}
        seconds = self._longest_wait()
        note = diagnosis.who_waits(waiting, working, seconds) if seconds >= _SLOW_AFTER else None
        group.events.append(Waiting(note, seconds))
