import gc
import os
import sys
import tempfile
from contextlib import suppress

import pytest
from hypothesis import settings

from tests.support.agents import end_agents
from tests.support.kernel import Kernel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test reads the developer's config or runs, and torch_xla never looks for a metadata server.
_config_home = tempfile.TemporaryDirectory()
os.environ["XDG_CONFIG_HOME"] = _config_home.name
os.environ["XDG_STATE_HOME"] = _config_home.name
os.environ.pop("NBACCEL_RUNS_DIR", None)
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer
os.environ["IPYTHONDIR"] = _config_home.name  # nor do kernels share a history
# A thread that spins while it waits takes a core from the tests beside it.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # large tensors get huge pages, and fault far less
# Under this policy gloo's threads pre-empt their ranks less, and four ranks take less time.
if sys.platform == "linux":
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["TESTS_COLLECT_LESS"] = "1"  # see support/collect_less.py


# The files of each of these folders share a kernel, so they run in order in one process.
_SHARING = ("faults", "display", "magics", "launch", "libraries", "background")
# These share slow imports. A test file imports none of those as it is collected.
_SHARING += ("bigmodel",)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave millions of objects, which every garbage collection would walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if any(name.endswith("kernel") for name in item.fixturenames):
            item.add_marker("kernel")
    if not hasattr(config, "workerinput"):
        return
    long = set(_SHARING)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
        if item.get_closest_marker("integration"):
            long.add(_group(item))
    # The longest file starts first and the quick ones last, so that the workers end together.
    items.sort(key=lambda item: (item.path.stem != "test_notebooks", _group(item) not in long))


def _group(item):
    folder = item.path.parent.name
    return folder if folder in _SHARING else f"{folder}.{item.path.stem}"


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        needed, found = marker.args[0] if marker.args else 1, torch.cuda.device_count()
        can_share = found and os.environ.get("NBACCEL_SHARE_GPUS")
        if found < needed and (marker.kwargs.get("distinct") or not can_share):
            pytest.skip(f"needs {needed} GPU(s)")


def pytest_sessionfinish():
    end_agents(os.path.join(_config_home.name, "nbaccel", "runs"))


@pytest.fixture(scope="session", autouse=True)
def without_other_tests_libraries():
    """Some tests import these here, and the fork server would do so too, for no rank's use."""
    from nbaccel._serialization import inventory

    inventory._NEVER_PRELOADED += ("mlflow", "cpuinfo", "moto", "boto", "flask", "werkzeug")


@pytest.fixture(scope="module", autouse=True)
def without_other_test_files(request):
    """A launch looks for changes in each of the user's modules, and pytest imports every file."""
    from nbaccel._serialization import inventory

    own = inventory.take().own
    others = [name for name in own if ".test_" in name and name != request.module.__name__]
    hidden = {name: own.pop(name) for name in others}
    yield
    own.update(hidden)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One real kernel for a test file: starting one and importing torch takes seconds."""
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    yield kernel
    kernel.close()


@pytest.fixture
def new_kernel(tmp_path):
    """Starts kernels of a test's own, with extra environment variables."""
    kernels = []

    def start(**env):
        kernels.append(Kernel(tmp_path, **env))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()
