"""A real Jupyter kernel to run cells in, and what a front end would show for them."""

import os
import queue
import re
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

# Set to another environment's interpreter to test against its Jupyter stack.
KERNEL_PYTHON = os.environ.get("NBACCEL_TEST_KERNEL_PYTHON", sys.executable)
PATIENCE = float(os.environ.get("NBACCEL_TEST_PATIENCE", 180))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


@dataclass
class Cell:
    """One execution. `outputs` is what a saved notebook would hold."""

    id: str
    messages: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    done: bool = False
    _clear_next: bool = False

    def receive(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        if kind == "status":
            self.done = content["execution_state"] == "idle"
        elif kind == "clear_output":
            self._clear_next = content["wait"]
            if not content["wait"]:
                self.outputs.clear()
        elif kind == "update_display_data":
            for output in self.outputs:
                if output.get("transient") == content["transient"]:
                    output.update(content)
        elif kind in ("stream", "display_data", "execute_result", "error"):
            if self._clear_next:
                self.outputs.clear()
                self._clear_next = False
            self.outputs.append({"output_type": kind, **content})

    def stream(self, name=None):
        return "".join(
            o["text"] for o in self.outputs if "text" in o and name in (None, o.get("name"))
        )

    @property
    def displays(self):
        return [o["data"] for o in self.outputs if "data" in o]

    @property
    def text(self):
        """Streams and the plain form of displays, in order."""
        return "".join(
            o["data"].get("text/plain", "") + "\n" if "data" in o else o.get("text", "")
            for o in self.outputs
        )

    @property
    def error(self):
        return next((o for o in self.outputs if o["output_type"] == "error"), None)

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(self.error["traceback"]))


class Kernel:
    def __init__(self, cwd, under=(), **env):
        self.cwd = cwd
        self.manager = KernelManager(transport="ipc", ip=f"/tmp/nbaccel-{os.urandom(6).hex()}")
        argv = [*under, KERNEL_PYTHON, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        inherited = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=str(cwd), env={**inherited, **env})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)

    @property
    def pid(self):
        return self.manager.provisioner.pid

    def start(self, code):
        """Begin a cell without waiting for it."""
        code = textwrap.dedent(code).strip()
        return Cell(self.client.execute(code, allow_stdin=True, stop_on_error=False))

    def follow(self, cell, until=None, answers=(), seconds=PATIENCE):
        """Collect `cell`'s output until `until(cell)` or its end, typing `answers` at prompts."""
        answers, deadline = iter(answers), time.monotonic() + seconds
        while not (until(cell) if until else cell.done):
            assert not cell.done, f"the cell ended early:\n{cell.text}\n{cell.error}"
            if time.monotonic() > deadline:
                self.interrupt()  # so that the file's other tests can still use this kernel
                raise AssertionError(f"the cell hangs:\n{cell.text}")
            if self.client.stdin_channel.msg_ready():
                cell.messages.append(self.client.get_stdin_msg())
                if (answer := next(answers, None)) is not None:
                    self.client.input(answer)
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                continue
            if message["parent_header"].get("msg_id") == cell.id:
                cell.receive(message)
        return cell

    def run(self, code, **options):
        """Run a cell that must succeed."""
        cell = self.follow(self.start(code), **options)
        assert cell.error is None, f"{cell.text}\n{cell.traceback}"
        return cell

    def fail(self, code, **options):
        """Run a cell that must raise."""
        cell = self.follow(self.start(code), **options)
        assert cell.error is not None, f"no error:\n{cell.text}"
        return cell

    def refuse(self, code):
        """The message of a magic's usage error, which IPython prints without a traceback."""
        message = self.follow(self.start(code)).stream("stderr")
        assert message.startswith("UsageError")
        return message

    def value(self, expression):
        """The value of `expression` in the kernel, which must have a literal repr."""
        return eval(self.run(f"print(repr(({expression})))").stream("stdout").splitlines()[-1])

    def on_ranks(self, expression):
        """The value of `expression` on each of the running ranks, by rank."""
        self.run(f"%%distributed\nlooked_at = {expression}")
        self.run("%nbaccel pull looked_at --all")
        return self.value("looked_at")

    def processes_at_rest(self):
        """The kernel, its fork server and the server's two spares, once no other is left."""
        main = psutil.Process(self.pid)
        server = psutil.Process(self.value("notebook_launcher(os.getppid)"))

        def at_rest():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                idle = [server, *server.children(recursive=True)]
                others = {each.status() for each in {*main.children(recursive=True)} - {*idle}}
                # A rank has a session of its own.
                states = [(os.getsid(each.pid), each.status()) for each in idle]
                rests = states == [(states[0][0], "sleeping")] * 3 and others <= {"zombie"}
                return rests and [main, *idle]

        return wait_until(at_rest)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
