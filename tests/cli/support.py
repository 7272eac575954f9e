"""Runs the command in processes of its own, forked from one that has already imported torch."""

import multiprocessing
import os
import signal
import socket
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from nbaccel._config import resolve

_context = multiprocessing.get_context("forkserver")


def forget_settings(folder, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "xdg"))
    for name in list(os.environ):
        if name.startswith(("SLURM_", "NBACCEL_", "JPY_", "MASTER_")) or name == "RANK":
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """No config file, no widget and no scheduler, wherever the tests run."""
    forget_settings(tmp_path, monkeypatch)
    resolve.set_notebook_defaults()
    yield
    resolve.set_notebook_defaults()


def _become_command(arguments, folder, log, environment, ignored):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # pytest itself may run under nohup
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    from nbaccel._cli.main import main

    main(arguments, prog_name="nbaccel")


@dataclass
class Command:
    process: multiprocessing.Process
    log: Path

    @property
    def output(self):
        return self.log.read_text()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def wait(self, status=0):
        """The output, once the command has ended with `status`."""
        self.process.join(200)
        assert self.process.exitcode == status, self.output
        return self.output


class Shell:
    """A folder to write files in and run `nbaccel` from."""

    def __init__(self, folder):
        self.folder = folder
        self._commands = []
        _context.set_forkserver_preload(
            ["nbaccel._cli.attempts", "nbaccel._host.script", "nbaccel._cli.main", __name__]
        )

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def start(self, line, *more, ignoring=(), **environment):
        log = self.folder / f"command{len(self._commands)}.log"
        log.touch()
        arguments = [*line.split(), *map(str, more)]
        environment = {**os.environ, **environment}
        process = _context.Process(
            target=_become_command, args=(arguments, self.folder, log, environment, ignoring)
        )
        process.start()
        self._commands.append(Command(process, log))
        return self._commands[-1]

    def run(self, line, *more, status=0, **environment):
        return self.start(line, *more, **environment).wait(status)

    def machines(self, count, line, only=None, port=None):
        """Start `nbaccel launch` as each of `count` machines on loopback."""
        job = f"--num_machines {count} --main_process_ip 127.0.0.1"
        job += f" --main_process_port {port or free_port()}"
        ranks = range(count) if only is None else only
        return [self.start(f"launch {job} --machine_rank {rank} {line}") for rank in ranks]

    def close(self):
        for command in self._commands:
            if command.process.is_alive():
                with suppress(psutil.NoSuchProcess):
                    launcher = psutil.Process(command.process.pid)
                    for process in (*launcher.children(recursive=True), launcher):
                        process.kill()
            command.process.join()


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()


def free_port():
    """A port below those that the system hands out, so that nothing takes it meanwhile."""
    for port in range(20_000 + os.getpid() % 5_000, 29_000):
        if port not in _given:
            _given.add(port)
            with suppress(OSError), socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
                return port
    raise OSError("no free port")


_given = set()
NBACCEL = str(Path(sys.executable).with_name("nbaccel"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
