"""Ranks on other machines, as one group that this process supervises."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from nbaccel._driver.far import FarPlan, main_address, survey
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job.events import FromRank
from nbaccel._job.eviction import Eviction
from nbaccel._job.group import RankGroup, Steps
from nbaccel._job.pause import Pause
from nbaccel._job.rank_state import RankState
from nbaccel._protocol.messages import Task
from nbaccel._remote import code, machines, messages
from nbaccel._remote.links import Link, Watcher
from nbaccel._remote.machines import Machines
from nbaccel._rendezvous.store import Address, Meeting
from nbaccel._runtime import topology
from nbaccel._runtime.devices import Devices
from nbaccel._runtime.events import Note
from nbaccel._serialization.overrides import Overrides
from nbaccel._serialization.process_state import ProcessState
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._targets.base import Lease, Notice

_LONGEST_WAIT_FOR_A_STEP = 30.0


class FarGroup(WorkerGroup):
    """With `owns_lease`, closing it gives the machines up."""

    host: Machines
    plan: FarPlan

    def __init__(
        self,
        plan: FarPlan,
        shared: SharedObjects,
        lease: Lease,
        watcher: Watcher,
        patience: float,
        owns_lease: bool = False,
    ) -> None:
        self.plan, self.job_numbers = plan, count(1)
        self._lease, self._owns_lease, self._patience = lease, owns_lease, patience
        self.was_warned = False
        """Whether the ranks have been interrupted because the machines are being taken away."""
        self._mentioned: Notice | None = None
        self._heeded: Notice | None = None
        self._pause: Pause | None = None
        self._own_interrupts = 0
        self._in_users_code: list[int] = []
        links: list[Link] = []
        try:
            links = lease.links(watcher, patience)
            self.host = self._start(links, watcher)
        except BaseException:
            for link in links:
                link.stream.send(messages.Finish())
            if owns_lease:
                lease.close()
            raise
        RankGroup.__init__(self, [self.host], shared=shared)
        self.machines = self.host.names
        self._round_trip = max(link.round_trip or 0.0 for link in links)

    def _start(self, links: list[Link], watcher: Watcher) -> Machines:
        plan = self.plan
        assert plan.origin is not None
        for link in links:
            machines.update(link, plan.code, plan.modules)
        offer = survey(links, replace(plan.settings, num_processes=plan.per_machine), watcher)
        if offer.devices > offer.ranks and not plan.was_counted:
            watcher.note(
                f"{links[0].name} has {offer.devices} GPUs, and gets {offer.ranks} of the ranks. "
                "num_processes says how many each machine gets."
            )
        if offer.device_type == "cpu" != plan.devices.type:
            watcher.note(f"torch sees no GPU on {links[0].name}, so the ranks train on the CPU.")
        self.plan = replace(plan, devices=Devices(offer.device_type))
        store = messages.OpenStore(main_address(plan, offer), plan.settings.main_process_port or 0)
        [address] = machines.ask({links[0]: store}, watcher)
        self.meeting, self._store = Meeting(address, plan.ranks), store
        start = partial(
            messages.Start,
            origin=plan.origin,
            address=address,
            restarts=plan.restarts,
            survives_sigterm=plan.is_scheduled,
            environment=topology.naming_variables([link.name for link in links]),
        )
        orders = {link: start(plan.settings_of(number)) for number, link in enumerate(links)}
        return Machines(links, machines.ask(orders, watcher))

    def receive(self, seconds: float) -> None:
        super().receive(seconds)
        if self.heed_notice():
            self._own_interrupts = 1
            self.interrupt()
        self.host.flush()

    def silent_for(self, state: RankState) -> float:
        return max(0.0, super().silent_for(state) - self._round_trip)

    def wait(self, seconds: float, *args: Any, **kwargs: Any) -> Steps[None]:
        return super().wait(seconds + self._round_trip, *args, **kwargs)

    def begin(self, tasks: Mapping[int, Task | None], number: int = 0) -> None:
        self.note_job(tasks if number else ())
        super().begin(tasks, number)

    def note_job(self, in_users_code: Iterable[int]) -> None:
        """A job begins, in which these ranks are to be interrupted at a warning."""
        self._in_users_code = list(in_users_code)
        if self._in_users_code:  # A cell that is run after a warning is likely the one that saves.
            self._heeded, self.was_warned, self._own_interrupts = self.notice(), False, 0

    @contextmanager
    def in_foreground(self) -> Iterator[None]:
        """No cell of the kernel's own can hold the GIL now, so silence is a broken link."""
        self.host.tell(messages.Patience(self.plan.target._link_timeout))
        try:
            yield
        finally:
            self.host.tell(messages.Patience(self._patience))
            # The next cell may take the GIL before the links' threads have had a turn.
            deadline = self.clock() + 2
            for departure in [x.stream.departure() for x in self.host.links if x.stream.is_open]:
                departure.wait(max(0, deadline - self.clock()))

    def notice(self) -> Notice | None:
        return self._lease.notice(self.host.was_terminated)

    def heed_notice(self) -> bool:
        """Interrupt the ranks at one update, so that `finally` blocks find equal replicas.

        Returns whether that has failed, and the caller must interrupt them where they are.
        """
        if (notice := self.notice()) is None:
            return False
        if notice != self._mentioned:
            self._mentioned = notice
            self.events.append(FromRank(0, Note(notice.text)))
        running = [self[r].busy and self[r].outcome is None for r in self._in_users_code]
        if notice != self._heeded and any(running) and not self.was_warned:
            self._heeded, self.was_warned = notice, True
            self._pause = Pause(self, self._in_users_code)
        if (pause := self._pause) is None:
            return False
        pause.advance()
        is_late = self.clock() - pause.began > min(notice.seconds / 3, _LONGEST_WAIT_FOR_A_STEP)
        is_over = self.interrupts or not (running and all(running))
        if not (pause.is_reached or is_late or is_over or pause.update == 1):
            return False
        self._pause = None
        pause.end(interrupt=True)
        return any(running) and not pause.is_reached

    def eviction(self) -> Eviction | None:
        is_the_users = self.interrupts > self._own_interrupts
        if is_the_users or not (self.was_warned or any(state.death for state in self.states)):
            return None
        cause = self._lease.ending()
        return Eviction(cause, self.was_warned) if cause else None

    def abandon(self, grace: float = 0) -> Steps[None]:
        for link in self.host.links:
            if link.stream.is_transferring:  # Nothing would reach its ranks until that had ended.
                link.close()
        notice = self.notice() if self.was_warned else None
        return super().abandon(max(grace, notice.seconds if notice else 0))

    def kernel_state(self, known: Overrides | None = None) -> ProcessState:
        """It also brings the machines' copies of the user's modules up to date."""
        self.host.update(code.collect(self.plan.settings))
        return super().kernel_state(known).for_another_machine(self.plan.variables_now())

    def close_store(self) -> None:
        self.host.links[0].stream.send(messages.CloseStore())

    def renew_meeting(self) -> Address:
        for address in filter(None, self.host.ask(self.host.links[:1], self._store)):
            self.meeting.address = address
        return self.meeting.address

    def close(self) -> None:
        super().close()
        if self._owns_lease:
            self._lease.close()


def lasting_group(plan: FarPlan, watcher: Watcher, in_kernel: bool = True) -> FarGroup:
    """For the magic. A kernel is also silent while a cell of its own holds the GIL."""
    patience = max(plan.target._link_timeout, plan.settings.rdzv_timeout * in_kernel)
    return FarGroup(plan, SharedObjects(False), plan.lease(), watcher, patience, owns_lease=True)
