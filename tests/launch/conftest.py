import pytest

from tests.support import preamble
from tests.support.kernel import Kernel


# A spawned rank takes seconds to import torch, so most of those runs wait for `make integration`.
@pytest.fixture(
    scope="module", params=["forkserver", pytest.param("spawn", marks=pytest.mark.integration)]
)
def kernel(request, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), NBACCEL_START_METHOD=request.param)
    kernel.run(preamble.IMPORTS + preamble.TRAINING)
    yield kernel
    kernel.close()
