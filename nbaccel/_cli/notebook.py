"""Runs a notebook unattended in a kernel of its own, and saves the executed copy beside it."""

import copy
import math
import os
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from signal import SIGINT, SIGKILL
from typing import Any

import click

from nbaccel._cli.crew import Crew
from nbaccel._cli.failures import Failure
from nbaccel._config import files, resolve
from nbaccel._config.settings import Settings
from nbaccel._rendezvous import network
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


class Run:
    """One attempt at a notebook."""

    def __init__(self, notebook: Notebook, settings: Settings, crew: Crew) -> None:
        self._notebook, self._settings, self._crew = notebook, settings, crew
        self._content = copy.deepcopy(notebook.content)
        suffix = f".machine{crew.machine}" if crew.machine else ""
        self._copy = notebook.path.with_name(f"{notebook.path.stem}.executed{suffix}.ipynb")
        self._holder: socket.socket | None = None
        self._pid: int | None = None
        self._stopped_at = math.inf

    def open_port(self) -> int:
        """The kernels meet on a port of their own, since the launchers are using the main one."""
        self._holder = network.bind(network.listening_address(self._crew.main), 0)
        port: int = self._holder.getsockname()[1]
        if sys.platform != "linux":
            self._holder.close()  # only Linux lets the kernel listen on a port that we hold
        return port

    def run(self, port: int) -> list[Failure]:
        with tempfile.TemporaryDirectory(prefix="nbaccel-") as folder:
            # Sockets in a private folder: no port to race for, and none for others to reach.
            manager = _OwnKernel(transport="ipc", ip=os.path.join(folder, "kernel"))
            client = _Client(self._content, km=manager, startup_timeout=300)
            home = str(self._notebook.path.absolute().parent)
            try:
                with client.setup_kernel(cleanup_kc=True, cwd=home, env=self._environment(port)):
                    self._pid = getattr(manager.provisioner, "pid", None)
                    found = self._execute(client)
                    self._pid = None
                client.set_widgets_metadata()
            finally:
                self._save()
        click.echo(f"nbaccel: saved {self._copy}", err=True)
        return [failure for failure in found if failure.time < self._stopped_at]

    def send(self, number: int) -> None:
        if pid := self._pid:
            with suppress(ProcessLookupError):
                (os.killpg if number in (SIGINT, SIGKILL) else os.kill)(pid, number)

    def stop(self, number: int) -> None:
        """Interrupt the cell, which is how a kernel is asked to stop its ranks."""
        self._stopped_at = time.time()
        self.send(SIGINT)

    def close(self) -> None:
        if self._holder:
            self._holder.close()

    def _execute(self, client: _Client) -> list[Failure]:
        argv = [str(self._notebook.path), *self._notebook.arguments]
        assert client.kc is not None
        client.kc.execute(f"__import__('sys').argv = {argv!a}", silent=True)
        count = 0
        for index, cell in enumerate(self._content.cells):
            if self._stopped_at < math.inf:
                break
            if cell.cell_type != "code" or not cell.source.strip():
                continue
            count += 1
            who = f"cell In[{count}] of {self._notebook.path}{self._crew.where}"
            try:
                client.execute_cell(cell, index)
            except CellExecutionError as error:
                summary = f"{error.ename}: {error.evalue}".strip().partition("\n")[0]
                return [Failure(f"{who} failed: {summary}", time.time())]
            except DeadKernelError:
                return [Failure(f"the kernel died in {who}.", time.time())]
            self._save()
        return []

    def _save(self) -> None:
        text = nbformat.writes(self._content)  # type: ignore[no-untyped-call]
        files.write_atomically(self._copy, text + "\n")

    def _environment(self, port: int) -> dict[str, str]:
        deepspeed = dict(self._settings.deepspeed_config)
        if name := deepspeed.get("deepspeed_config_file"):
            deepspeed["deepspeed_config_file"] = os.path.abspath(name)  # the kernel is elsewhere
        settings = replace(
            self._settings,
            deepspeed_config=deepspeed,
            machine_rank=self._crew.machine,
            main_process_port=port if self._crew.machines > 1 else None,
            # The launchers have numbered the machines, and they do the restarting.
            rdzv_backend="static",
            max_restarts=0,
        )
        return {**os.environ, **resolve.for_ranks(settings, binding=True)}
