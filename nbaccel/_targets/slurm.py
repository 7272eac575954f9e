"""`Slurm`: nodes that a job holds, with an agent on each that `srun` connects to its stdio.

The job's script does nothing but wait. A shell beside `sbatch` reports on the job, and cancels it
when the supervisor has gone. So nothing here needs a port, a secret or a shared file.
"""

import copy
import math
import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nbaccel._remote import greeting, links, machines
from nbaccel._remote.links import TICK, Command, Link, Route, Startup, Watcher
from nbaccel._remote.versions import Remedy
from nbaccel._runtime import slurm
from nbaccel._targets import ssh
from nbaccel._targets.base import Env, Lease, LiveTarget, Notice, PathLike, count, shell_path, text
from nbaccel.errors import ConfigError, MachineError, NbaccelError, RankDiedError

_OURS = {
    *("array", "wrap", "wait", "test-only", "parsable", "clusters", "requeue", "export"),
    *("ntasks", "ntasks-per-node", "ntasks-per-gpu", "signal"),
}
"""sbatch's options that would take the job out of our hands."""
_ABOUT_THE_USER = ("HOME", "USER", "LOGNAME", "LANG")
_ABOUT_THE_AGENT = "SLURM_NTASKS SLURM_NPROCS SLURM_PROCID SLURM_LOCALID SLURM_STEP_ID SLURM_STEPID"
"""Libraries would take these for a rank's."""
_AWAIT_STDIN = "until read -t 0; do sleep 0.02; done; "
"""srun can lose the last words of a task that ends before its streams are joined."""
_MARK = "nbaccel-job|"
_FIELDS = "JobID:|,State:|,Reason:|,TimeLeft:|,TimeLimit:|,PreemptTime:|,NodeList:|"
# It ends after a minute without agents, in case nobody is left to cancel it.
_SCRIPT = (
    "idle=0; while [ $idle -lt 3 ]; do sleep 20; idle=$((idle+1)); "
    'steps=$(squeue -h -s -j "$SLURM_JOB_ID" -o %i) || idle=0; '
    'case "$steps" in *.[0-9]*) idle=0;; esac; done'
)
_SUBMIT = (
    'job=$(sbatch --parsable "$@" </dev/null) || exit; job=${job##*[[:space:]]}; job=${job%%;*}; '
    "trap 'scancel \"$job\"' EXIT; trap exit HUP PIPE TERM; "
)
_REPORT = (
    f'while printf "\\n{_MARK}%s\\n" "$(squeue -h -t all -j "$job" -O \'{_FIELDS}\' 2>&1)"; '
    "read -r {timeout}; do :; done"
)
_LONGEST_POLL = 10.0
_WARNING_SECONDS = 120.0
_ACTIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "RESIZING", "SIGNALING", "STOPPED")


class Slurm(LiveTarget):
    """Nodes of a SLURM cluster, for `notebook_launcher(..., on=...)`.

    Each launch is a job, unless the kernel is inside an allocation, which is then used.

    Example:
        >>> cluster = nbaccel.Slurm(nodes=2, gpus_per_node=4, time="2:00:00", mem="64G")
        >>> run = notebook_launcher(train, on=cluster, background=True)

    Args:
        nodes: How many. By default one, or all of the allocation's.
        gpus_per_node: A number, or as in `"a100:4"`. Each gets a rank, unless `num_processes`
            says otherwise.
        time: The time limit, as sbatch takes it.
        partition: As for sbatch.
        account: As for sbatch.
        setup: Lines of bash that run on each node first, such as `module load cuda`.
        via: A login node to reach over SSH, where the kernel has no `sbatch`.
        python: The nodes' interpreter. By default the kernel's, or `python3` with `via`.
        ssh_config: With `via`, a file for `ssh -F`.
        env: The environment variables that travel: a dict, or the names of the kernel's.
        workdir: The ranks' working folder. By default the kernel's, or the home folder with `via`.
        warn_before: How many seconds before the time limit the ranks are interrupted, so that
            they can save. By default 120, or a quarter of the limit if that is less.
        link_timeout: After how many seconds of silence a node is lost.
        **options: Any further option of sbatch: `mem="64G"`, `cpus_per_task=16`, `exclusive=True`.
            There is one task on each node.
    """

    _is_scheduled = True

    def __init__(
        self,
        nodes: int | None = None,
        gpus_per_node: int | str | None = None,
        time: str | int | None = None,
        partition: str | None = None,
        account: str | None = None,
        setup: str | Iterable[str] = (),
        *,
        via: str | None = None,
        python: PathLike | None = None,
        ssh_config: PathLike | None = None,
        env: Env = None,
        workdir: PathLike | None = None,
        warn_before: int | None = None,
        link_timeout: float = 30.0,
        **options: object,
    ) -> None:
        super().__init__(env, link_timeout)
        self._python = text("python", python or ("python3" if via else sys.executable))
        self._workdir = text("workdir", workdir or ("~" if via else os.getcwd()))
        self._warn_before = None if warn_before is None else count("warn_before", warn_before, 0)
        lines = (
            list(setup) if isinstance(setup, Iterable) and not isinstance(setup, str) else [setup]
        )
        if not all(isinstance(line, str) and "\0" not in line for line in lines):
            raise ConfigError(f"setup must be lines of bash, and is {setup!r:.80}.")
        self._setup = "\n".join(map(str, lines))
        if via is None and ssh_config is not None:
            raise ConfigError("ssh_config is for reaching a login node. Name that with via=.")
        self._via = None
        if via is not None:
            self._via = _LoginNode(
                text("via", via), self._python, ssh_config, None, None, link_timeout=link_timeout
            )
            self._via.start = self._start()
        self._allocation = "" if via else os.environ.get("SLURM_JOB_ID", "")
        has = int(os.environ.get("SLURM_JOB_NUM_NODES") or 1) if self._allocation else 0
        self._nodes = count("nodes", (has or 1) if nodes is None else nodes)
        if 0 < has < self._nodes:
            raise ConfigError(
                f"nodes is {nodes}, but this kernel runs inside SLURM job {self._allocation}, "
                f"which has {has}. To submit a job from here, delete SLURM_JOB_ID from os.environ."
            )
        named = {"gpus_per_node": gpus_per_node or None, "time": time}
        self._options = _options({**named, "partition": partition, "account": account, **options})
        self._gpus = _gpus_each(self._options, self._nodes)

    def __repr__(self) -> str:
        given = [f"{name.replace('-', '_')}={value!r}" for name, value in self._options.items()]
        return f"Slurm({', '.join([f'nodes={self._nodes}', *given])})"

    @property
    def _machines(self) -> int:
        return self._nodes

    @property
    def _label(self) -> str:
        return f"{self._nodes} SLURM node{'s' * (self._nodes > 1)}"

    def _foresee(self, asked: int | None) -> tuple[int, str] | None:
        if self._allocation and not self._gpus:
            return (
                None
                if asked is None
                else (asked, "cuda" if "SLURM_GPUS_ON_NODE" in os.environ else "cpu")
            )
        return asked or self._gpus or 1, "cuda" if self._gpus else "cpu"

    def _lease(self, startup: Startup, ranks_each: int = 1) -> Lease:
        return _Lease(self, startup, ranks_each)

    def _home(self) -> "ssh.SSH | None":
        return self._via

    def _from_home(self) -> "Slurm":
        there = copy.copy(self)
        there._via = None
        return there

    def _start(self) -> list[str]:
        """Runs the set-up lines and then the agent. They must leave its stream alone."""
        failed = 'echo "This set-up line has failed: $BASH_COMMAND" >&2; exit 1'
        # Quoted, so that an open quote ends with them. `a && b` may be the last, and not an error.
        lines = shlex.quote(f"{self._setup}\n\ntrue")
        setup = f"trap {shlex.quote(failed)} ERR; eval {lines} </dev/null >&2; "
        agent = f"exec {shell_path(self._python)} -c {shlex.quote(greeting.BOOTSTRAP)}"
        line = f"{_AWAIT_STDIN}{setup * bool(self._setup.strip())}unset {_ABOUT_THE_AGENT}; {agent}"
        return ["/bin/bash", "-lc", line]

    def _on_login_node(self, line: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
        """The command for a line of bash, and its environment, which SLURM stores with a job."""
        if self._via is not None:
            words = ["/bin/bash", "-lc", line, "nbaccel", *arguments]
            return self._via._command(self._via._hosts[0], shlex.join(words)), ssh.without_prompts()
        wanted = (*_ABOUT_THE_USER, "PATH", "KRB5CCNAME")
        kept = {
            name: value
            for name, value in os.environ.items()
            if name in wanted or name.startswith(("SBATCH_", "SLURM_CONF"))
        }
        # With a socket for stdin, bash would take this for a remote login and read ~/.bashrc.
        return ["/bin/bash", "--norc", "-c", line, "nbaccel", *arguments], kept

    def _sbatch_arguments(self, ranks_each: int) -> list[str]:
        options = {"job-name": "nbaccel", "output": os.devnull, "chdir": "/", **self._options}
        if not options.keys() & {"cpus-per-task", "cpus-per-gpu", "exclusive"}:
            options["cpus-per-task"] = str(ranks_each)
        given = (
            f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
        )
        ours = (f"--nodes={self._nodes}", "--ntasks-per-node=1", "--no-requeue")
        return [*given, *ours, f"--wrap={_SCRIPT}"]

    def _route(self, job: str, node: str) -> Route:
        step = [f"--jobid={job}", f"--nodelist={node}", "--nodes=1", "--ntasks=1"]
        step += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--chdir=/"]
        step += ["--job-name=nbaccel", f"--export={','.join(_ABOUT_THE_USER)}"]
        command, environment = self._on_login_node('exec srun "$@"', *step, *self._start())
        remedy = (
            self._via._remedy(self._via._hosts[0])
            if self._via
            else Remedy(shell_path(self._python))
        )
        return Route(node, command, remedy, self._workdir, environment)


class _LoginNode(ssh.SSH):
    """It starts Python as the nodes do, after the set-up lines."""

    start: Sequence[str] = ()

    def _line(self) -> str:
        return shlex.join(self.start)


def _options(given: dict[str, object]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for name, value in given.items():
        flag = name.replace("_", "-").lstrip("-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", flag):
            raise ConfigError(f"{name!r} is not the long name of an option of sbatch.")
        if flag in _OURS or flag == "nodes":
            hint = " warn_before says when the ranks are warned." * (flag == "signal")
            raise ConfigError(
                f"sbatch's --{flag} cannot be given: nbaccel runs one job, with one task on each "
                f"node that starts the ranks.{hint}"
            )
        if value is True:
            options[flag] = True
        elif value is not None and value is not False:
            options[flag] = text(name, str(value) if isinstance(value, int) else value)
    return options


def _gpus_each(options: dict[str, str | bool], nodes: int) -> int:
    def total(value: object, prefix: str = "") -> int:
        parts = [part for part in str(value or "").split(",") if part and part.startswith(prefix)]
        return sum(int(n) if (n := p.rpartition(":")[2]).isdigit() else 1 for p in parts)

    each = total(options.get("gpus-per-node") or options.get("gpus-per-task"))
    return each or total(options.get("gres"), "gpu") or total(options.get("gpus")) // nodes


@dataclass(frozen=True)
class _Status:
    job: str
    state: str
    reason: str
    ends: float
    """By this process's clock."""
    limit: str
    was_preempted: bool
    nodes: str

    @classmethod
    def parse(cls, line: str) -> "_Status":
        job, state, reason, left, limit, preempted, nodes, _ = map(str.strip, line.split("|"))
        ends = time.monotonic() + (_seconds(left) if state == "RUNNING" else math.inf)
        return cls(job, state, reason, ends, limit, preempted[:1].isdigit(), nodes)


def _seconds(duration: str) -> float:
    """Of `1-02:03:04`, or its last parts. squeue says INVALID of a time that has run out."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){1,2}", duration):
        return 0.0 if duration == "INVALID" else math.inf
    parts = reversed(re.split("[-:]", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


class _Job:
    """Asks its shell for the job's status, from a thread. Those questions keep the shell alive."""

    def __init__(self, target: Slurm, ranks_each: int, patience: float) -> None:
        # Here the end of the pipe tells the shell enough. A broken link has no end.
        timeout = f"-t {math.ceil(patience + _LONGEST_POLL)}" * bool(target._via)
        report = _REPORT.format(timeout=timeout)
        if target._allocation:
            command = target._on_login_node(f"job=$1; {report}", target._allocation)
        else:
            command = target._on_login_node(_SUBMIT + report, *target._sbatch_arguments(ranks_each))
        self.shell = Command(*command)
        self.status: _Status | None = None
        self.trouble = ""
        """What squeue has said in place of a status."""
        self.answers, self._wanted = 0, threading.Event()
        self.thread = threading.Thread(target=self._poll, name="nbaccel squeue", daemon=True)
        self.thread.start()

    def _poll(self) -> None:
        began, number = time.monotonic(), self.shell.line.fileno()
        with suppress(OSError), open(number, errors="replace", closefd=False) as lines:
            for line in filter(lambda each: each.startswith(_MARK), lines):
                try:
                    self.status, self.trouble = _Status.parse(line[len(_MARK) :]), ""
                except ValueError:
                    self.trouble = line[len(_MARK) :].strip()
                self.answers += 1
                self._wanted.wait(min(0.2 + (time.monotonic() - began) / 10, _LONGEST_POLL))
                self._wanted.clear()
                os.write(number, b"\n")

    @property
    def is_gone(self) -> bool:
        return not self.thread.is_alive() or "Invalid job id" in self.trouble

    def refresh(self) -> None:
        before, deadline = self.answers, time.monotonic() + 3
        self._wanted.set()
        while self.answers == before and not self.is_gone and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        self.shell.end(5)
        self._wanted.set()


class _Lease(Lease):
    def __init__(self, target: Slurm, startup: Startup, ranks_each: int) -> None:
        self._target, self._startup, self._ranks_each = target, startup, ranks_each
        self._job: _Job | None = None
        self._links: list[Link] = []
        self._notice: Notice | None = None

    def links(self, watcher: Watcher, patience: float) -> list[Link]:
        if self._job is not None and not all(link.stream.is_open for link in self._links):
            self._disconnect()
            self._job.refresh()
        if self._job is not None and (self._notice or not self._is_active()):
            self.close()
        if self._job is None:
            self._job, self._notice = _Job(self._target, self._ranks_each, patience), None
            self._await_nodes(self._job, watcher)
        if not self._links:
            assert self._job.status is not None
            nodes = list(slurm.hosts(self._job.status.nodes))[: self._target._nodes]
            routes = [self._target._route(self._job.status.job, node) for node in nodes]
            self._links = links.connect(routes, self._startup, watcher)
        machines.greet(self._links, patience, self._target._link_timeout, watcher)
        return self._links

    def _is_active(self) -> bool:
        job = self._job
        return bool(job and not job.is_gone and job.status and job.status.state in _ACTIVE)

    def _await_nodes(self, job: _Job, watcher: Watcher) -> None:
        has_announced = False
        while True:
            is_gone, status = job.is_gone, job.status
            if status and not has_announced:
                has_announced = True
                how = "Using this kernel's" if self._target._allocation else "Submitted"
                watcher.note(f"{how} SLURM job {status.job}.")
            if is_gone:
                where = f" on {self._target._via._label}" if self._target._via else ""
                words = job.shell.last_words() or f" {job.trouble}"
                raise MachineError(f"No SLURM job could be had{where}:{words}")
            if status is None:
                watcher.status(job.trouble or None)
            elif status.state == "RUNNING":
                return watcher.status(None)
            elif status.state not in _ACTIVE:
                raise MachineError(f"SLURM job {status.job} is {status.state}, and never started.")
            else:
                why = "" if status.reason == "None" else f" ({status.reason})"
                watcher.status(f"SLURM job {status.job} is {status.state.lower()}{why}.")
            watcher.tick()
            time.sleep(TICK)

    def notice(self, was_terminated: bool) -> Notice | None:
        if self._notice or not (self._job and (status := self._job.status)):
            return self._notice
        asked, left = self._target._warn_before, status.ends - time.monotonic()
        early = min(_WARNING_SECONDS, _seconds(status.limit) / 4) if asked is None else asked
        if was_terminated or status.was_preempted:
            self._notice = Notice(f"SLURM is ending job {status.job}.", min(max(left, 30), 600))
        elif left <= early:
            text = f"SLURM job {status.job} reaches its time limit in {max(left, 0):.0f} s."
            self._notice = Notice(text, max(left, 1), is_time_limit=True)
        return self._notice

    def ending(self) -> NbaccelError | None:
        if self._job is None:
            return None
        self._job.refresh()
        if (status := self._job.status) is None:
            return None
        # An allocation that is not ours cannot be had again.
        job, kind = (
            f"SLURM job {status.job}",
            MachineError if self._target._allocation else RankDiedError,
        )
        if status.was_preempted or status.state == "PREEMPTED":
            return kind(f"{job} was pre-empted.")
        if status.state == "TIMEOUT" or status.reason == "TimeLimit":
            return kind(f"{job} has reached its time limit of {status.limit}.")
        if status.state == "NODE_FAIL" or status.reason == "NodeDown":
            return kind(f"{job} has ended, since one of its nodes has failed.")
        if status.state in ("CANCELLED", "COMPLETING"):
            return MachineError(f"{job} was cancelled.")
        if status.state not in _ACTIVE:
            return MachineError(f"{job} has ended: it is {status.state}.")
        if self._notice and self._notice.is_time_limit:
            return kind(f"{job} is about to reach its time limit of {status.limit}.")
        return MachineError(f"{job} was sent SIGTERM.") if self._notice else None

    def _disconnect(self) -> None:
        """A killed srun would leave its step running."""
        for link in self._links:
            link.stream.close()
        deadline = time.monotonic() + 2
        for link in self._links:
            link.close(max(0.0, deadline - time.monotonic()))
        self._links = []

    def close(self) -> None:
        self._disconnect()
        job, self._job = self._job, None
        if job is not None:
            job.close()
