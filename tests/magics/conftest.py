import pytest

from tests.support import preamble
from tests.support.kernel import Kernel


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run("%load_ext nbaccel")
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    """With no ranks running, and no variables but the preamble's."""
    shared_kernel.run("%nbaccel stop\n%reset -f\n" + preamble.IMPORTS + preamble.TRAINING)
    return shared_kernel
