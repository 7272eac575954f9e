"""A real sshd as two machines, each with its own addresses, home and /tmp.

They are on loopback, and cannot see the notebook's folder. The aliases `gpu1` and `gpu2` resolve
nowhere. Each is reached through a relay of the test's own, which can hold up the traffic.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

import nbaccel
from tests.support.kernel import wait_until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
ADDRESSES = {"gpu1": "127.0.0.1", "gpu2": "127.0.0.2"}
NAMESPACES = ("--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
REPOSITORY = Path(nbaccel.__file__).parents[1]

_SERVER = """\
ListenAddress {address}:{port}
HostKey {home}/host_key
AuthorizedKeysFile {home}/key.pub
PidFile none
StrictModes no
UsePAM no
PermitRootLogin prohibit-password
PasswordAuthentication yes
AcceptEnv CUDA_VISIBLE_DEVICES
SetEnv MACHINE={name} PYTHONPATH={own}/site:{path} HOME={own} TMPDIR={own}/tmp {more}
"""
_START = """\
set -e
mount -t tmpfs none /run && mkdir /run/sshd
[ -z "$1" ] || mount -t tmpfs none "$1"
"$2" -D -e -f "$3" &
wait
"""
_CLIENT = """\
Host {name}
    HostName 127.0.0.1
    Port {port}
"""
_COMMON = """\
Host *
    IdentityFile {home}/key
    IdentitiesOnly yes
    IdentityAgent none
    HostKeyAlias test
    UserKnownHostsFile {home}/known_hosts
    GlobalKnownHostsFile /dev/null
"""


def missing():
    """What this machine lacks to run them, or nothing."""
    if not (SSHD and shutil.which("ssh") and shutil.which("unshare")):
        return "OpenSSH (apt: openssh-server openssh-client)"
    return "" if os.geteuid() == 0 else "root"


def free_port(address="127.0.0.1"):
    with socket.create_server((address, 0)) as holder:
        return holder.getsockname()[1]


class Relay:
    """Passes connections on, and counts the bytes that go out. While it is cut, nothing moves."""

    def __init__(self, destination):
        self.sent, self.is_whole = 0, threading.Event()
        self.is_whole.set()
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port, self._destination = self._server.getsockname()[1], destination
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while near := self._server.accept()[0]:
                try:
                    far = socket.create_connection(self._destination)
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far, 1), (far, near, 0)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, weight):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self.is_whole.wait()
                self.sent += weight * len(data)
                sink.sendall(data)
        self.is_whole.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.is_whole.set()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()


class Machine:
    def __init__(self, name, home, hidden):
        self.home, address = home / name, ADDRESSES[name]
        (self.home / "tmp").mkdir(parents=True)
        (self.home / "site").mkdir()
        self.address, self._hidden = (address, free_port(address)), hidden
        self._config = server_config(name, home, *self.address)
        self.relay = Relay(self.address)
        self.start()

    def start(self):
        command = ["sh", "-c", _START, "sh", self._hidden or "", SSHD, self._config]
        with open(self.home / "sshd.log", "w") as log:
            self._process = subprocess.Popen(["unshare", *NAMESPACES, *command], stderr=log)
        wait_until(lambda: "listening" in (self.home / "sshd.log").read_text())

    def processes(self):
        is_up = self._process.poll() is None
        return psutil.Process(self._process.pid).children(recursive=True) if is_up else []

    def ranks(self):
        """Of nbaccel's processes, they alone have a pipe each for stdout and stderr."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error, OSError, IndexError):
                is_ours = "nbaccel" in process.cmdline()[-1].lower()
                out, errors = (os.readlink(f"/proc/{process.pid}/fd/{n}") for n in (1, 2))
                found += [process] * (is_ours and out.startswith("pipe:") and out != errors)
        return found

    def kill(self):
        """The first process of its namespace takes all the others with it."""
        if self._process.poll() is None:
            for process in psutil.Process(self._process.pid).children():
                process.kill()
        self._process.wait()


def make_keys(home):
    for name in ("key", "host_key"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / name], check=True)
    (home / "known_hosts").write_text(f"test {(home / 'host_key.pub').read_text()}")


def server_config(name, home, address, port, more=""):
    for variable in {"TESTS_COLLECT_LESS", "OMP_WAIT_POLICY"} & set(os.environ):  # see conftest.py
        more += f" {variable}={os.environ[variable]}"
    text = _SERVER.format(
        name=name,
        home=home,
        address=address,
        port=port,
        own=home / name,
        path=REPOSITORY,
        more=more,
    )
    (home / f"{name}.conf").write_text(text)
    return home / f"{name}.conf"


def client_config(home, ports):
    hosts = "".join(_CLIENT.format(name=name, port=port) for name, port in ports.items())
    (home / "ssh_config").write_text(hosts + _COMMON.format(home=home))
    return home / "ssh_config"


class Machines(dict):
    def __init__(self, hidden=None):
        self.home = home = Path(tempfile.mkdtemp(prefix="sshd-"))
        make_keys(home)
        self.update({name: Machine(name, home, hidden) for name in ADDRESSES})
        self.config = client_config(home, {name: each.relay.port for name, each in self.items()})

    def target(self, hosts=tuple(ADDRESSES), **more):
        """Code for a kernel."""
        given = {"python": sys.executable, "ssh_config": str(self.config), **more}
        return f"nbaccel.SSH({list(hosts)!r}, **{given!r})"

    def close(self):
        for machine in self.values():
            machine.kill()
            machine.relay.close()
        shutil.rmtree(self.home)
