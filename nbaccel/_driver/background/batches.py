"""A launch on SageMaker. It is always a run with a folder here, which has what the job leaves."""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from nbaccel._config.settings import Settings
from nbaccel._display import surface
from nbaccel._driver import calls, far
from nbaccel._driver.background import agents, described, mirrors, references, submitting, watching
from nbaccel._driver.background.run import Run
from nbaccel._host.plan import Origin
from nbaccel._job import reports
from nbaccel._remote import code, versions
from nbaccel._runs.folder import Description
from nbaccel._runtime import sources
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._targets.sagemaker import SageMaker, TrainingJob
from nbaccel._timing import report
from nbaccel.errors import MachineError, NbaccelError

CODE, LAUNCH = "code", "nbaccel_launch.pickle"
"""In the job's folder."""


@dataclass(frozen=True, repr=False)
class BatchLaunch:
    settings: Settings
    """With `num_processes` for each machine."""
    origin: Origin
    all_results: bool
    timeout: float | None
    prefix_template: str | None
    contents_at: int = 0
    """That of the payload."""


def submit(
    target: SageMaker,
    settings: Settings,
    how: tuple[bool, float | None, str | None],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    name: str | None,
    background: bool,
) -> Run:
    launch, shared = BatchLaunch(settings, far.origin_for(target), *how), SharedObjects(False)
    ranks = (settings.num_processes or 0) * target._machines
    packed = calls.pack(function, args, kwargs, shared, ranks or 2, in_background=True)
    own = code.collect(settings)
    files = {f"{CODE}/{name}": data for name, data in own.items() if data != code.STAYS}
    files[LAUNCH] = pickle.dumps(replace(launch, contents_at=packed.payload.contents_at))
    order = {
        "environment": launch.origin.state.environment,
        "versions": versions.ours(),
        "staying": [name for name, data in own.items() if data == code.STAYS],
        "with_shell": sources.ipython_shell() is not None,
        "link_timeout": None if background else target._link_timeout,
    }
    given = described.variables(packed.used) | described.arguments(function, args, kwargs)
    description = Description(submitting.name_of(function), ranks, target._label, given, how[0])
    names = submitting.default_names(function) if name is None else [name]
    made, lock = agents.create(description, names)
    try:
        torch = ".".join(versions.ours()["libraries"]["torch"].split(".")[:2])
        with far.watched() as watcher:
            watcher.status("Uploading the job.")
            watcher.tick()
            framework = torch, "py{}{}".format(*sys.version_info)
            job = target._submit(order, files, framework, watcher, packed.payload)
    except BaseException:
        made.remove()
        raise
    surface.current().note(f"Submitted SageMaker job {job.name}, as the run {made.name!r}.")
    references.remember(made, shared)
    mirrors.start(
        made, lock, {"kind": "sagemaker", "job": job.fields, "machines": target._machines}
    )
    return Run(made)


@contextmanager
def _heartbeats(job: TrainingJob, seconds: float) -> Iterator[None]:
    def beat() -> None:
        while not is_over.wait(seconds):
            with suppress(MachineError):
                job.send_heartbeat()

    is_over = threading.Event()
    threading.Thread(target=beat, name="nbaccel heartbeat", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def await_result(run: Run, target: SageMaker) -> Any:
    """As a launch in the foreground: an interrupt stops the job, and no folder is left."""
    report.latest = {}
    try:
        with _heartbeats(mirrors.training_job(run._folder), target._link_timeout / 10):
            watching.follow(run._folder, records=True)
    except KeyboardInterrupt:
        mirrors.stop_training_job(run._folder)
        raise reports.interruption(
            f"SageMaker is stopping the job. `nbaccel.attach({run.name!r})` has what it leaves."
        ) from None
    report.latest = watching.timings(run._folder)
    try:
        result = run.result()
    except NbaccelError:
        run.delete()
        raise
    run.delete()
    return result
