"""Runs functions on torch_xla's CPU plugin, in a kernel of the environment that has it."""

import gc
import os
import threading
from pathlib import Path
from unittest import mock

import torch

from tests.support import kernel as kernels
from tests.support.kernel import wait_until

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-xla" / "bin" / "python"
ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "CPU_NUM_DEVICES": "2",
    # Compiling takes most of the time.
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
    "NBACCEL_STRATEGY": "xla",
    "PYTHONPATH": str(ROOT),
}


def python():
    assert PYTHON.exists(), f"{PYTHON} is missing. Build it with: .ci/xla-env"
    return str(PYTHON)


def start_kernel(folder, **changes):
    # With one worker, a program that waits behind the other replica's always shows.
    changes["XLA_THREAD_POOL_SIZE"] = "1"
    with mock.patch.object(kernels, "KERNEL_PYTHON", python()):
        return kernels.Kernel(folder, **ENVIRONMENT | changes)


_installing = threading.Lock()


def take_turns_compiling():
    """Every replica calls this first. Unlike a TPU, the CPU plugin pairs collectives only within
    one compiled program, so the second replica must find the first one's in the cache. It also
    waits for a running collective with Python's lock held, so both must have started it.

    The plugin frees a donated buffer only once its program has ended. A worker of torch_xla's
    frees the first replica's while it may already hold the second's program, which then never
    starts. So two replicas donate nothing.
    """
    import _XLAC
    from torch_xla import runtime
    from torch_xla.debug import metrics

    if runtime.world_size() > 1:
        os.environ["XLA_ENABLE_PARAM_ALIASING"] = "0"
    mark, all_reduce = _XLAC._xla_step_marker, _XLAC._xla_all_reduce_inplace
    both, reducing = threading.Barrier(runtime.world_size()), set()

    def noted(*args):
        reducing.add(threading.get_ident())
        all_reduce(*args)

    def lookups():
        return runtime.get_num_cached_compilation_graph(), metrics.counter_value("CachedCompile")

    def in_turn(*args, **kwargs):
        if threading.get_ident() not in reducing:
            mark(*args, **kwargs)
            return
        reducing.remove(threading.get_ident())
        if both.wait(120) == 0:
            gc.collect()  # A program has every live tensor in it, so both must have the same.
        before = lookups()
        if both.wait(120) != 0:
            wait_until(lambda: lookups() != before, 120)
        mark(*args, **kwargs)
        both.wait(120)

    with _installing:
        if _XLAC._xla_step_marker.__name__ != "in_turn":
            _XLAC._xla_step_marker, _XLAC._xla_all_reduce_inplace = in_turn, noted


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
