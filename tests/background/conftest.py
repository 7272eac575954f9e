import pytest

from tests.support import agents, preamble
from tests.support.fixtures import folders_kernel  # noqa: F401

FIRST_CELL = preamble.IMPORTS + preamble.TRAINING
FIRST_CELL += """
import itertools, pathlib

def background(function, *args, ranks=2, name="run", **options):
    return notebook_launcher(function, args, ranks, background=True, name=name, **options)

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def endless(**options):
    "Until `control` says when to end, which only a call can make it do."
    accelerator = Accelerator(**options)
    model, optimizer, loader = accelerator.prepare(*build(4))
    control, updates = {"last": None}, 0
    while True:
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.mse_loss(model(x), y) / 100)
            updates += 1
            optimizer.step()
            if updates == control["last"]:
                return model, updates
            time.sleep(0.004 * rank())

def finish(run):
    run.call(lambda control, updates: control.update(last=updates + 3))
    return run.result()

def after(updates, rates={}):
    "The same in one process. `rates` has the learning rate that holds after an update."
    model, optimizer, loader = build(8)
    for number, (x, y) in zip(range(1, updates + 1), itertools.cycle(loader)):
        optimizer.zero_grad()
        (nn.functional.mse_loss(model(x), y) / 100).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] = rates.get(number, optimizer.param_groups[0]["lr"])
    return model
"""


@pytest.fixture
def root(tmp_path):
    yield tmp_path / "runs"
    agents.end_agents(tmp_path / "runs")


@pytest.fixture
def kernel(folders_kernel, root):  # noqa: F811
    """In a folder of the test's own, with no runs and no ranks."""
    folders_kernel.run("%nbaccel stop" + preamble.RESET + FIRST_CELL)
    folders_kernel.run(
        f"os.chdir({str(root.parent)!r}); os.environ['NBACCEL_RUNS_DIR'] = {str(root)!r}"
    )
    return folders_kernel


@pytest.fixture
def doomed_kernel(new_kernel, root):
    """Another, for a test to kill."""
    kernel = new_kernel(NBACCEL_RUNS_DIR=str(root))
    kernel.run("%load_ext nbaccel\n" + FIRST_CELL)
    return kernel


def wait_for(kernel, condition):
    kernel.run(f"while not ({condition}): time.sleep(0.02)")
