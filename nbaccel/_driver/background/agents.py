"""Starts an agent, with a folder and a claim on devices."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from nbaccel._driver.background import abroad
from nbaccel._driver.far import FarPlan
from nbaccel._host import gpus, processes
from nbaccel._host.plan import Origin, Plan
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import folder
from nbaccel._runs.claims import Demand
from nbaccel._runs.folder import Description, RunFolder
from nbaccel._runs.requests import Assignment
from nbaccel._worker.call import Call
from nbaccel.errors import ConfigError, RunError


def detached(plan: Plan) -> Plan:
    """`plan` with all that it would otherwise read from the kernel when the ranks start."""
    if plan.is_remote:
        return plan
    if plan.settings.num_machines > 1:
        raise ConfigError(
            "Ranks that outlive their kernel run on one machine, and num_nodes is "
            f"{plan.settings.num_machines}. For several, use `nbaccel launch` under your scheduler."
        )
    return replace(plan, origin=Origin.now(), threads_given=plan.threads)


def cores() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


def demand(plan: Plan, takes_cores: bool = False) -> Demand:
    """CPUs and shared GPUs can be had at once, unless the ranks are to have a core each."""
    if plan.is_remote:
        return Demand()
    if plan.devices.type == "xla":
        return Demand(["xla"], 1, "TPUs")
    names = gpus.identities(plan.devices, {**os.environ, **plan.environment})
    if names and not plan.devices.shared:
        return Demand(names, plan.ranks)
    if not takes_cores:
        return Demand()
    queue = hashlib.sha256(os.fsencode(folder.root())).hexdigest()[:16]
    return Demand([f"cpu-{queue}-{i}" for i in range(cores())], min(plan.ranks, cores()), "cores")


def start(
    description: Description,
    names: Iterable[str],
    plan: Plan,
    wanted: Demand,
    call: Call | None = None,
    timeout: float | None = None,
) -> RunFolder:
    """Under the first of `names` that is free. When it returns, the kernel is no longer needed."""
    assert plan.origin is not None
    edited = {}
    for path in () if plan.is_remote else plan.origin.own_modules.values():
        with suppress(OSError):
            edited[path] = os.stat(path).st_mtime_ns
    made, lock = create(description, names)
    try:
        if isinstance(plan, FarPlan) and plan.target._home():
            abroad.hand_over(made, lock, plan, call, timeout)
        else:
            assign(Assignment(made, lock, plan, wanted, call, timeout, edited))
    except BaseException as error:
        made.remove()  # An agent that has started ends when it finds its folder gone.
        if isinstance(error, EOFError | OSError):
            raise RunError(
                f"{made.name!r} could not be started: {error or 'its agent died'}."
            ) from None
        raise
    finally:
        lock.close()
    return made


def create(description: Description, names: Iterable[str]) -> tuple[RunFolder, Descriptor]:
    for name in names:
        with suppress(FileExistsError):
            return folder.create(description, name)
    raise folder.taken(name)


def assign(assignment: Assignment) -> None:
    """Start an agent on this machine, and hand it `assignment`."""
    if assignment.plan.is_remote:
        assignment = replace(assignment, environment=dict(os.environ))
    agent = processes.start_detached("_agent.main")
    agent.send(assignment)
    if trouble := agent.receive():
        raise OSError(trouble)
