"""Fixtures of which each folder that imports them has its own."""

import pytest

from tests.support import preamble
from tests.support.kernel import Kernel


@pytest.fixture(scope="package")
def folders_kernel(tmp_path_factory):
    """Starting a kernel and its fork server takes as long as a hundred launches."""
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run("%load_ext nbaccel")
    kernel.run(preamble.WARM_UP)
    yield kernel
    kernel.close()
