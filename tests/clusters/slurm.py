"""A real SLURM of two nodes, in namespaces of its own: no network, and nothing left behind."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.kernel import wait_until

NODES = {"gpu01": "127.0.0.1", "gpu02": "127.0.0.2"}
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
NAMESPACES = ("--net", "--mount", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child")
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun", "munged", "ip", "unshare", "nsenter")

_CONFIG = """\
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdPidFile={home}/%n.pid
SlurmdLogFile={home}/%n.log
SlurmdSpoolDir={home}/%n
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
GresTypes=gpu
NodeName=gpu01 NodeHostname=gpu01 NodeAddr=127.0.0.1 Port=17001 CPUs=16 Gres=gpu:4
NodeName=gpu02 NodeHostname=gpu02 NodeAddr=127.0.0.2 Port=17002 CPUs=16 Gres=gpu:4
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=gpu[01-02] Default=YES State=UP PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=gpu[01-02] State=UP PriorityTier=2
"""

_START = """\
set -e
hostname head
mount --bind hosts /etc/hosts
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket \\
    --pid-file=$PWD/munge.pid --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D &
slurmd -D -N gpu01 &
slurmd -D -N gpu02 &
touch started
wait
"""


def missing():
    """What this machine lacks to run the cluster, or nothing."""
    if absent := [name for name in _PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{', '.join(absent)} (apt: slurmctld slurmd slurm-client munge iproute2)"
    return "" if os.geteuid() == 0 else "root"


class Cluster:
    def __init__(self):
        # pytest's folders are too long for a socket's path.
        self._home = home = Path(tempfile.mkdtemp(prefix="slurm-"))
        (home / "slurm.conf").write_text(_CONFIG.format(home=home))
        # SLURM only counts these and hands them out. torch sees no GPU.
        devices = ("zero", "full", "random", "urandom")
        (home / "gres.conf").write_text("".join(f"Name=gpu File=/dev/{n}\n" for n in devices))
        names = {**NODES, "localhost head": "127.0.0.1"}
        (home / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in names.items()))
        (home / "munge.key").write_bytes(os.urandom(128))
        (home / "munge.key").chmod(0o600)
        for name in ("state", *NODES):
            (home / name).mkdir()
        with open(home / "start.log", "w") as log:
            self._process = subprocess.Popen(
                ["unshare", *NAMESPACES, "sh", "-c", _START],
                cwd=home,
                env=self._environment(),
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self):
        def is_ready():
            assert self._process.poll() is None, (self._home / "start.log").read_text()
            return (self._home / "started").exists() and (
                self.run("sinfo -h --Node --partition=all -o %t", self._home).stdout.split()
                == ["idle"] * len(NODES)
            )

        wait_until(is_ready)

    def enter(self):
        """The start of a command that runs on the login node's network."""
        [first] = psutil.Process(self._process.pid).children()
        return ["nsenter", f"--target={first.pid}", "--net", "--uts"]

    @property
    def config(self):
        return self._home / "slurm.conf"

    def run(self, line, folder):
        """Run a line of shell as a user of the cluster would."""
        return subprocess.run(
            [*self.enter(), "--mount", "--pid", "sh", "-c", f'cd "$0" || exit; {line}', folder],
            env=self._environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )

    def close(self):
        # The first process of the namespace takes all the others with it.
        inside = (
            psutil.Process(self._process.pid).children() if self._process.poll() is None else []
        )
        for process in inside:
            process.kill()
        self._process.wait()
        shutil.rmtree(self._home)

    def _environment(self):
        return {**os.environ, "PATH": PATH, "SLURM_CONF": str(self.config)}
