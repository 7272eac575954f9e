import pytest

from tests.cli.support import own_settings  # noqa: F401


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a config file, and gives its path."""

    def write(content, name="config.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
