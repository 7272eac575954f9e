"""Runs functions on torch_xla's CPU plugin, in a kernel of the environment that has it."""

import threading
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-xla" / "bin" / "python"
ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "CPU_NUM_DEVICES": "2",
    "NBACCEL_STRATEGY": "xla",
    "PYTHONPATH": str(ROOT),
}


def python():
    assert PYTHON.exists(), f"{PYTHON} is missing. Build it with: .ci/xla-env"
    return str(PYTHON)


def start_kernel(folder):
    from tests.support import kernel

    with mock.patch.object(kernel, "KERNEL_PYTHON", python()):
        return kernel.Kernel(folder, **ENVIRONMENT)


_turn = threading.Lock()


def take_turns_compiling():
    """The CPU plugin pairs collectives only within one compiled program, so the second replica
    must find the first one's in the cache. Every replica calls this before its first step.
    """
    import _XLAC

    with _turn:
        if (mark := _XLAC._xla_step_marker).__name__ != "in_turn":

            def in_turn(*args, **kwargs):
                with _turn:
                    mark(*args, **kwargs)

            _XLAC._xla_step_marker = in_turn


def _call(function, *args):
    take_turns_compiling()
    return function(*args)


def launch(kernel, function, *args, ranks=2):
    """Each rank's value of `function(*args)`."""
    torch.save((_call, (function, *args)), kernel.cwd / "call.pt")
    kernel.run(
        f"""
        import nbaccel, torch
        function, args = torch.load("call.pt", weights_only=False)
        torch.save(nbaccel.notebook_launcher(function, args, {ranks}, results="all"), "result.pt")
        """
    )
    return torch.load(kernel.cwd / "result.pt", weights_only=False)
