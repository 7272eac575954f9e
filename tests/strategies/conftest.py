import pytest

from tests.strategies import xla


@pytest.fixture(scope="session")
def xla_kernel(tmp_path_factory):
    kernel = xla.start_kernel(tmp_path_factory.mktemp("xla"))
    yield kernel
    kernel.close()
