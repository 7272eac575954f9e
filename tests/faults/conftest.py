import itertools
import textwrap

import pytest

from tests.support import preamble
from tests.support.fixtures import folders_kernel  # noqa: F401

FIRST_CELL = "%load_ext nbaccel\n" + preamble.IMPORTS + preamble.TRAINING
FIRST_CELL += """
import ctypes, pathlib

def stick_in_c():
    "Holds the GIL, and looks at no signal."
    libc = ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex := ctypes.create_string_buffer(64))
    print("stuck")
    libc.pthread_mutex_lock(mutex)

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def shared_kernel(folders_kernel):  # noqa: F811
    folders_kernel.run("%reset -f\n" + FIRST_CELL)
    return folders_kernel


@pytest.fixture
def kernel(shared_kernel):
    yield shared_kernel
    shared_kernel.run("%nbaccel stop")


def as_launch(body, ranks=2):
    """The body starts on line 2 of its cell, as it does under the magic."""
    function = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return (
        f"def job(accelerator):\n{function}\n"
        f"notebook_launcher(lambda: job(Accelerator()), (), {ranks})"
    )


def as_cell(body, ranks=2):
    return f"%%distributed -n {ranks}\n{textwrap.dedent(body).strip()}"


def in_turns(names, cases):
    """Parametrizes a test that the supervisor decides: the launcher and the magic take turns."""
    ways = itertools.cycle([as_launch, as_cell])
    cases = [(next(ways), *(case if "," in names else [case])) for case in cases]
    return pytest.mark.parametrize(f"on_ranks, {names}", cases, indirect=["on_ranks"])


@pytest.fixture(params=[as_launch, as_cell], ids=["launcher", "magic"])
def on_ranks(request, kernel):
    """Turns code into a cell that runs it on ranks. Afterwards, the next one must work."""
    yield request.param
    if request.param is as_cell and "dead" in kernel.run("%nbaccel status").text:
        kernel.run("%nbaccel restart")
    ranks = len(kernel.on_ranks("0")) if request.param is as_cell else 2
    check = "print(accelerator.reduce(torch.ones(1), 'sum').item())"
    assert kernel.run(request.param(check, ranks)).stream("stdout") == f"{ranks}.0\n"
