"""Two machines with a slow wire of their own between them, made of network namespaces."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.clusters import slurm

pytestmark = pytest.mark.integration

# As on Debian, each machine's own name is a loopback address to itself.
TWO_MACHINES = """
set -e
mount -t tmpfs none /run
ip link add wire0 type veth peer name wire1
for n in 0 1; do
    ip netns add node$n
    ip link set wire$n netns node$n
    ip -n node$n address add 192.0.2.1$n/24 dev wire$n
    ip -n node$n link set wire$n up
    ip -n node$n link set lo up
    tc -n node$n qdisc add dev wire$n root tbf rate 10mbit burst 32kb latency 100ms
    echo 127.0.0.1 localhost > hosts$n
    echo 127.0.1.1 node$n >> hosts$n
    echo 192.0.2.1$((1 - n)) node$((1 - n)) >> hosts$n
done
on() {
    ip netns exec node$1 unshare --uts sh -ec "
        hostname node$1
        mount --bind hosts$1 /etc/hosts
        export NBACCEL_MACHINE_RANK=$1
        exec $COMMAND"
}
on 1 &
on 0
wait $!
"""

SUM = """
import torch, torch.distributed as dist

def add():
    dist.init_process_group("gloo")
    total = torch.full((700_000,), dist.get_rank() + 1)  # seconds on the wire, and no deadlock
    dist.all_reduce(total)
    print("total", int(total[0]))
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("command", "last_line"),
    [
        ("-m nbaccel launch add.py", "add()"),
        ("add.py", "import nbaccel; nbaccel.notebook_launcher(add)"),
    ],
    ids=["launch", "notebook_launcher"],
)
def test_machines_meet_by_a_name_that_is_loopback_on_its_owner(shell, command, last_line):
    if os.geteuid() or not shutil.which("ip", path=slurm.PATH):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs root and iproute2")
    shell.write("add.py", SUM + last_line)
    job = {"NUM_MACHINES": "2", "MAIN_PROCESS_IP": "node0", "CPU": "1"}
    result = subprocess.run(
        ["unshare", *slurm.NAMESPACES, "sh", "-c", TWO_MACHINES],
        cwd=shell.folder,
        env={
            **os.environ,
            **{f"NBACCEL_{name}": value for name, value in job.items()},
            "PATH": slurm.PATH,
            "COMMAND": f"{sys.executable} {command}",
        },
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout.count("total 3")) == (0, 2), result.stderr
