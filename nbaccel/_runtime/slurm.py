"""Reads this process's place in a SLURM job step from the variables that `srun` sets."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from nbaccel.errors import ConfigError

# SLURM numbers its own steps (batch, extern, interactive) from here up.
_RESERVED_STEPS = 0xFFFFFFF0
# Below the ports that the kernel hands out, and below torch's usual 29400 and 29500.
_PORTS = range(10_000, 29_000)
_GROUP = r"\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\]"
_ENTRY = rf"(?:[\w.-]|{_GROUP})+"


@dataclass(frozen=True)
class Step:
    """One task of an `srun`."""

    task: int
    tasks: int
    local_task: int
    local_tasks: int
    node: int
    nodes: tuple[str, ...]
    address: str
    port: int


def step() -> Step | None:
    """The step that this process is a task of, unless someone works in it by hand."""
    number = _variable("SLURM_STEP_ID", "SLURM_STEPID")
    if not number.isdigit() or int(number) >= _RESERVED_STEPS or _is_interactive():
        return None
    try:
        return _read(int(number))
    except (ValueError, IndexError) as error:
        raise ConfigError(f"SLURM's variables do not describe a job step: {error}") from None


def _read(number: int) -> Step:
    nodes = tuple(hosts(_variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")))
    tasks = int(_variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or len(nodes))
    node = int(_variable("SLURM_NODEID") or 0)
    layout = _variable("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    # Neighbouring jobs, and the steps of one job, may share a node and must not share a port.
    job = int(_variable("SLURM_JOB_ID", "SLURM_JOBID") or 0)
    return Step(
        task=int(_variable("SLURM_PROCID") or node),
        tasks=tasks,
        local_task=int(_variable("SLURM_LOCALID") or 0),
        local_tasks=task_counts(layout)[node] if layout else max(1, tasks // len(nodes)),
        node=node,
        nodes=nodes,
        address=_variable("MASTER_ADDR") or (nodes[0] if len(nodes) > 1 else "127.0.0.1"),
        port=int(_variable("MASTER_PORT") or _PORTS[(job + 997 * number) % len(_PORTS)]),
    )


def hosts(nodelist: str) -> Iterator[str]:
    """The names in a list such as `gpu[01-03,07],login`."""
    if not re.fullmatch(rf"{_ENTRY}(?:,{_ENTRY})*", nodelist):
        raise ValueError(f"{nodelist!r} is not a list of nodes.")
    for entry in re.findall(_ENTRY, nodelist):
        yield from _expand(entry)


def _expand(entry: str) -> Iterator[str]:
    head, bracket, rest = entry.partition("[")
    if not bracket:
        yield entry
        return
    spans, _, tail = rest.partition("]")
    for span in spans.split(","):
        first, _, last = span.partition("-")
        if int(last or first) < int(first):
            raise ValueError(f"the range {span} in {entry!r} runs backwards.")
        for index in range(int(first), int(last or first) + 1):
            yield from (f"{head}{index:0{len(first)}}{end}" for end in _expand(tail))


def task_counts(layout: str) -> list[int]:
    """The tasks on each node, from a layout such as `2(x3),1`."""
    runs = (entry.removesuffix(")").partition("(x") for entry in layout.split(","))
    return [int(count) for count, _, repeats in runs for _ in range(int(repeats or 1))]


def node_name(number: int | None = None) -> str | None:
    """SLURM's name for a node of this step; by default, for this one."""
    task = step()
    if task is None:
        return None
    return dict(enumerate(task.nodes)).get(task.node if number is None else number)


def idle_nodes() -> bool:
    """Whether this is the batch script of a job of several nodes, which runs on the first only."""
    nodes = _variable("SLURM_JOB_NUM_NODES", "SLURM_NNODES")
    return nodes.isdigit() and int(nodes) > 1 and step() is None and not _is_interactive()


def binds_gpus() -> bool:
    """Whether SLURM hides the other tasks' GPUs, so that every task's own is number 0."""
    if "TORCHELASTIC_RUN_ID" in os.environ or (task := step()) is None or task.local_tasks == 1:
        return False
    binding = _variable("SLURM_GPU_BIND", "SLURM_TRES_BIND")
    if binding:
        return "none" not in binding
    return bool(_variable("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"))


def _variable(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def _is_interactive() -> bool:
    """Whether this is a notebook or a shell in an allocation, or something started from one.

    An `srun` typed there inherits their variables, but neither their terminal nor their ancestry.
    """
    ipython = sys.modules.get("IPython")
    if ipython and getattr(ipython.get_ipython(), "kernel", None):
        return True
    if server := _variable("JPY_PARENT_PID"):
        import psutil

        return server in {str(parent.pid) for parent in psutil.Process().parents()}
    return "SLURM_PTY_PORT" in os.environ and _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
