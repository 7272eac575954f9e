import pytest

from tests.support import preamble
from tests.support.fixtures import folders_kernel  # noqa: F401


@pytest.fixture
def kernel(folders_kernel):  # noqa: F811
    """With no ranks running, and no variables but the preamble's."""
    folders_kernel.run("%nbaccel stop" + preamble.RESET + preamble.IMPORTS + preamble.TRAINING)
    return folders_kernel
