import pytest

from tests.support import preamble
from tests.support.fixtures import folders_kernel  # noqa: F401


@pytest.fixture(scope="module")
def files_kernel(folders_kernel):  # noqa: F811
    folders_kernel.run("%reset -f\n" + preamble.IMPORTS + preamble.TRAINING)
    return folders_kernel


@pytest.fixture
def kernel(request, files_kernel):
    method = getattr(request, "param", "forkserver")
    files_kernel.run(f"os.environ['NBACCEL_START_METHOD'] = {method!r}")
    return files_kernel
