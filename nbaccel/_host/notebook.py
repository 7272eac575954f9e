"""Runs a notebook unattended in a kernel of its own, and saves the executed copy beside it."""

import copy
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from signal import SIGINT, SIGKILL, SIGUSR1, SIGUSR2
from typing import Any

import click

from nbaccel._config import files, resolve
from nbaccel._config.settings import Settings
from nbaccel._protocol.messages import Done, Failed, Stopped
from nbaccel._rendezvous import network
from nbaccel._rendezvous.node_status import NodeStatus
from nbaccel._rendezvous.store import Meeting
from nbaccel.errors import ConfigError

try:
    import ipykernel  # noqa: F401
    import nbformat
    from jupyter_client.kernelspec import KernelSpec
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError
except ImportError as missing:
    raise ConfigError(
        f"Running a notebook needs {missing.name}. Install it with: pip install nbclient ipykernel"
    ) from None


@dataclass(frozen=True)
class Notebook:
    path: Path
    content: Any
    arguments: tuple[str, ...]


def load(path: Path, arguments: tuple[str, ...]) -> Notebook:
    """The notebook with its old outputs cleared, so that none passes for one of this run."""
    try:
        content = nbformat.reads(path.read_text("utf-8-sig"), 4)  # type: ignore[no-untyped-call]
        for cell in content.cells:
            if cell.cell_type == "code":
                cell.update(outputs=[], execution_count=None)
        language = content.metadata.get("kernelspec", {}).get("language", "python")
    except (OSError, ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"{path}: cannot read this notebook: {reason}") from None
    if str(language).lower() != "python":
        raise ConfigError(f"{path} is a notebook in {language}, not in Python.")
    if not os.access(path.absolute().parent, os.W_OK):
        raise ConfigError(f"{path}: its folder is read-only, so no executed copy could be saved.")
    return Notebook(path, content, arguments)


class _OwnKernel(AsyncKernelManager):
    """A kernel of the Python that runs nbaccel, whichever one the notebook was written in."""

    @property
    def kernel_spec(self) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, language="python")


class _Client(NotebookClient):
    """Also writes what the cells print to the terminal."""

    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        content = msg["content"]
        with suppress(OSError):  # the terminal may have hung up
            if msg["msg_type"] == "stream":
                click.echo(content["text"], nl=False, err=content["name"] == "stderr")
            elif msg["msg_type"] == "error":
                click.echo("\n".join(content["traceback"]), err=True)
        return super().process_message(msg, cell, cell_index)


@contextmanager
def hold_port(status: NodeStatus, _restarts: int) -> Iterator[int]:
    """The kernels meet on a port of their own, since the launchers are using the main one."""
    with network.bind(network.listening_address(status.main), 0) as holder:
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()  # only Linux lets the kernel listen on a port that we hold
        yield port


class NotebookHost:
    """A `Host` whose one rank is the kernel. That supervises the ranks which it launches."""

    def __init__(
        self, notebook: Notebook, settings: Settings, meeting: Meeting, _restarts: int, where: str
    ) -> None:
        self.ranks = [meeting.first_rank]
        self._notebook, self._settings, self._meeting = notebook, settings, meeting
        self._content, self._where = copy.deepcopy(notebook.content), where
        suffix = f".machine{meeting.node_rank}" if meeting.node_rank else ""
        self._copy = notebook.path.with_name(f"{notebook.path.stem}.executed{suffix}.ipynb")
        self._pid: int | None = None
        self._is_stopping = False
        self._endings: SimpleQueue[list[object]] = SimpleQueue()
        # Off the main thread, nbclient does not take over the signals.
        self._thread = threading.Thread(target=self._work, name="nbaccel notebook")
        self._thread.start()

    def send(self, rank: int, message: object) -> None:
        """The kernel takes no messages of ours."""

    def request_stack(self, rank: int) -> None:
        """Nor does it give its stack."""

    def receive(self, seconds: float) -> list[tuple[int, object]]:
        with suppress(Empty):
            return [(self.ranks[0], message) for message in self._endings.get(timeout=seconds)]
        return []

    def signal(self, rank: int, number: int, children: bool = False) -> None:
        if number not in (SIGUSR1, SIGUSR2):
            # Interrupting the cell is how a kernel is asked to stop its ranks.
            self._is_stopping, number = True, number if number == SIGKILL else SIGINT
        if pid := self._pid:
            with suppress(ProcessLookupError):
                (os.killpg if number in (SIGINT, SIGKILL) else os.kill)(pid, number)

    def close(self) -> None:
        self.signal(self.ranks[0], SIGKILL)
        self._thread.join()

    def _work(self) -> None:
        try:
            trouble = self._run()
        except Exception as error:
            trouble = f"the launcher{self._where} could not run {self._notebook.path}: {error}"
        failed = Failed(time.monotonic(), trouble, "", (), {}, summary=trouble)
        self._endings.put([failed if trouble else Done(None), Stopped()])

    def _run(self) -> str:
        """What went wrong, if anything."""
        with tempfile.TemporaryDirectory(prefix="nbaccel-") as folder:
            # Sockets in a private folder: no port to race for, and none for others to reach.
            manager = _OwnKernel(transport="ipc", ip=os.path.join(folder, "kernel"))
            client = _Client(self._content, km=manager, startup_timeout=300)
            home = str(self._notebook.path.absolute().parent)
            try:
                with client.setup_kernel(cleanup_kc=True, cwd=home, env=self._environment()):
                    self._pid = getattr(manager.provisioner, "pid", None)
                    trouble = self._execute(client)
                    self._pid = None
                client.set_widgets_metadata()
            finally:
                self._save()
        with suppress(OSError):
            click.echo(f"nbaccel: saved {self._copy}", err=True)
        return trouble

    def _execute(self, client: _Client) -> str:
        argv = [str(self._notebook.path), *self._notebook.arguments]
        assert client.kc is not None
        client.kc.execute(f"__import__('sys').argv = {argv!a}", silent=True)
        count = 0
        for index, cell in enumerate(self._content.cells):
            if self._is_stopping:
                break
            if cell.cell_type != "code" or not cell.source.strip():
                continue
            count += 1
            who = f"cell In[{count}] of {self._notebook.path}{self._where}"
            try:
                client.execute_cell(cell, index)
            except CellExecutionError as error:
                summary = f"{error.ename}: {error.evalue}".strip().partition("\n")[0]
                return f"{who} failed: {summary}"
            except DeadKernelError:
                return f"the kernel died in {who}."
            self._save()
        return ""

    def _save(self) -> None:
        text = nbformat.writes(self._content)  # type: ignore[no-untyped-call]
        files.write_atomically(self._copy, text + "\n")

    def _environment(self) -> dict[str, str]:
        deepspeed = dict(self._settings.deepspeed_config)
        if name := deepspeed.get("deepspeed_config_file"):
            deepspeed["deepspeed_config_file"] = os.path.abspath(name)  # the kernel is elsewhere
        settings = replace(
            self._settings,
            deepspeed_config=deepspeed,
            machine_rank=self._meeting.node_rank,
            main_process_port=self._meeting.address.port if self._meeting.machines > 1 else None,
            # The launchers have numbered the machines, and they do the restarting.
            rdzv_backend="static",
            max_restarts=0,
        )
        return {**os.environ, **resolve.for_ranks(settings)}
