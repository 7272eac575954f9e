import pytest

from tests.bigmodel.support import save, seeded


@pytest.fixture
def resident():
    return seeded()


@pytest.fixture
def file(resident, tmp_path):
    return save(resident, tmp_path / "model.safetensors")


@pytest.fixture(scope="session")
def other():
    """A second real device that needs no GPU. It computes on the CPU, and refuses CPU tensors."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy:0")
