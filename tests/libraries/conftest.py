import pytest

from tests.support import preamble
from tests.support.kernel import Kernel


@pytest.fixture(scope="package")
def kernel(tmp_path_factory):
    """One for all the files: these libraries take long to import."""
    quiet = {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": "cpu"}
    kernel = Kernel(tmp_path_factory.mktemp("libraries"), NBACCEL_CPU="1", **quiet)
    kernel.run(preamble.IMPORTS + preamble.TRAINING + "%load_ext nbaccel")
    yield kernel
    kernel.close()
