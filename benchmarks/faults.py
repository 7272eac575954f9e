"""How long after a fault the cell ends."""

import time
from collections.abc import Callable
from functools import partial

import psutil

from benchmarks.measuring import kernel, report, take_turns
from tests.faults.conftest import FIRST_CELL, as_cell, as_launch
from tests.faults.test_interrupts import is_gone
from tests.support.kernel import Kernel, wait_until

_BODY = """
accelerator.wait_for_everyone()
if rank() == 1:
    time.sleep(0.3)
    pathlib.Path("fault").write_text(repr(time.monotonic()))
    {}
else:
    dist.barrier()
"""
_FAULTS = {
    "a rank raises": "1 / 0",
    "a rank is killed": "os.kill(os.getpid(), 9)",
    "a rank skips a collective": "pass",
    "an interrupt, in a collective": "print('stuck'); time.sleep(600)",
    "an interrupt, in C code": "stick_in_c()",
}


def _once(running: Kernel, wrap: Callable[[str], str], name: str) -> float:
    cell = running.start(wrap(_BODY.format(_FAULTS[name])))
    start = None
    if "interrupt" in name:
        running.follow(cell, until=lambda cell: "stuck" in cell.text)
        start = time.monotonic()
        running.interrupt()
    assert running.follow(cell).error is not None
    seconds = time.monotonic() - (start or float((running.cwd / "fault").read_text()))
    running.run("%nbaccel stop")
    return seconds


def _after_the_kernels_death() -> float:
    with kernel(FIRST_CELL, cpu=True) as running:
        cell = running.start(as_cell("it = iter(DataLoader(data, num_workers=1))\nstick_in_c()"))
        running.follow(cell, until=lambda cell: "stuck" in cell.text)
        main = psutil.Process(running.pid)
        family, start = main.children(recursive=True), time.monotonic()
        main.kill()
        wait_until(lambda: all(is_gone(each.pid) for each in family))
        return time.monotonic() - start


def latency() -> None:
    with kernel(FIRST_CELL, cpu=True) as running:
        rivals = {
            f"{name} ({where})": partial(_once, running, wrap, name)
            for name in _FAULTS
            for where, wrap in (("launcher", as_launch), ("magic", as_cell))
        }
        samples = take_turns(rivals, 3, warm_up=0)
    killed = {"the kernel is killed, until its processes are gone": _after_the_kernels_death}
    report("From a fault to the end of the cell", samples | take_turns(killed, 3, 0), ratios=False)
