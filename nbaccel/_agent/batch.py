"""One machine of a SageMaker job: runs what the kernel has packed, and leaves the outcome in S3."""

import json
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from nbaccel._agent import supervision
from nbaccel._display import surface
from nbaccel._display.reports import Metrics
from nbaccel._driver import foreground
from nbaccel._driver.background.batches import CODE, LAUNCH, BatchLaunch
from nbaccel._driver.foreground import Foreground
from nbaccel._driver.launch import Launch
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host import plan
from nbaccel._job.events import FromRank, JobEvent
from nbaccel._remote import code, versions
from nbaccel._runs import journal, outcome
from nbaccel._runs.folder import Description, RunFolder
from nbaccel._runs.outcome import Error, Outcome
from nbaccel._runtime import topology
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._targets.sagemaker import ORDER, TrainingJob
from nbaccel._timing.stopwatch import Timing
from nbaccel._worker import shell
from nbaccel._worker.call import Call
from nbaccel.errors import MachineError, NbaccelError

_GRACE_SECONDS = 90.0
"""SageMaker kills a job two minutes after it has told it to stop."""


def main() -> NoReturn:
    order, hosts = json.loads(Path(ORDER).read_bytes()), json.loads(os.environ["SM_HOSTS"])
    number = hosts.index(os.environ["SM_CURRENT_HOST"])
    if interface := os.environ.get("SM_NETWORK_INTERFACE_NAME"):
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    os.environ.update(order["environment"])
    if "command" in order:
        _run_script(order, hosts, number)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if seconds := order["link_timeout"]:
        job = TrainingJob(**order["job"])
        threading.Thread(target=_end_with_kernel, args=(job, seconds), daemon=True).start()
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path), Description("", 0, ""))
        ending = _Machine(folder, hosts, number).run(order)
        outcome.save(ending, folder)
        TrainingJob(**order["job"]).upload(folder.path, number)
    sys.exit(f"{ending.error.kind}: {ending.error.message}" if ending.error else 0)


def _end_with_kernel(job: TrainingJob, seconds: float) -> None:
    """Only looks that succeed count, so that trouble with S3 ends no training."""
    latest, missed = None, 0
    while missed < 10:
        time.sleep(seconds / 10)
        with suppress(MachineError):
            before, latest = latest, job.last_heartbeat()
            missed = missed + 1 if latest == before else 0
    print(f"Stopping, since the kernel has given no sign for {seconds:g} s.", flush=True)
    os.kill(os.getpid(), signal.SIGTERM)


def _run_script(order: dict[str, Any], hosts: list[str], number: int) -> NoReturn:
    place = ["--num_machines", len(hosts), "--machine_rank", number, "--main_process_ip", hosts[0]]
    path = filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(path)
    os.chdir(CODE)
    command = [sys.executable, "-m", "nbaccel", "launch", *map(str, place), *order["command"]]
    os.execv(sys.executable, command)


class _Recording(Foreground):
    """Text goes to the job's log. Charts' points and timings come back with the outcome."""

    grace = _GRACE_SECONDS
    writer: journal.Writer

    def show(self, events: Iterable[JobEvent]) -> None:
        super().show(events := list(events))
        for each in events:
            if isinstance(each, FromRank) and isinstance(each.event, Metrics | Timing):
                self.writer.add(each.rank, each.event)
        self.writer.flush()


class _Machine:
    def __init__(self, folder: RunFolder, hosts: list[str], number: int) -> None:
        self._folder, self._hosts, self._number = folder, hosts, number
        self._group: WorkerGroup | None = None
        self._prefix_template: str | None = None

    def run(self, order: dict[str, Any]) -> Outcome:
        try:
            versions.require_like(order["versions"], "The job's image")
            return self._launch(order)
        except NbaccelError as error:
            states = self._group.states if self._group else ()
            return Outcome("failed", error=Error.of(error, states))
        except KeyboardInterrupt as interruption:
            return Outcome.refusal(f"SageMaker has stopped the job, and {interruption}", "stopped")

    def _launch(self, order: dict[str, Any]) -> Outcome:
        code.write(Path(CODE), dict.fromkeys(order["staying"], code.STAYS))
        sys.path.insert(0, os.path.abspath(CODE))
        if order["with_shell"]:  # By this the fork server knows that the ranks are to have one.
            shell.create(ModuleType("__main__"))
        given: BatchLaunch = pickle.loads(Path(LAUNCH).read_bytes())
        each, machines = given.settings.num_processes, len(self._hosts)
        settings = replace(
            code.with_files_in(Path(CODE).absolute(), given.settings),
            num_processes=each and each * machines,
            num_machines=machines,
            machine_rank=self._number,
            main_process_ip=self._hosts[0],
        )
        found = plan.for_settings(settings)
        environment = {**os.environ, **found.environment, **topology.naming_variables(self._hosts)}
        found = replace(found, origin=given.origin, environment=environment)
        launch = Launch(found, given.all_results, given.timeout)
        self._prefix_template = given.prefix_template
        file = TrainingJob(**order["job"]).fetch_payload(order["chunks"])
        call = Call(Payload(file, given.contents_at), in_background=True)
        returned = launch.supervise(call, SharedObjects(), self._attend, surface.current().note)
        assert self._group is not None
        was_stopped = any(state.returned_on_interrupt for state in self._group.states)
        is_wanted = given.all_results or self._number == 0
        values = {rank: one.payload for rank, one in returned.items() if is_wanted}
        notes = list(supervision.notes_on(returned)) if self._number == 0 else []
        return Outcome("stopped" if was_stopped else "finished", values, notes=notes)

    @contextmanager
    def _attend(self, group: WorkerGroup) -> Iterator[Foreground]:
        self._group, each = group, len(group.ranks)
        group.machines = {rank: self._hosts[rank // each] for rank in range(group.world_size)}
        self._folder.journal.unlink(missing_ok=True)  # of the attempt before
        with foreground.attend(group, prefix_template=self._prefix_template) as cell:
            recording = _Recording(group, cell.view)
            recording.writer = journal.Writer(self._folder.journal)
            try:
                yield recording
            finally:
                recording.writer.flush(everything=True)
