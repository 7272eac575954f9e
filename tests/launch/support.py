import pytest

# A spawned rank takes seconds to import torch, so this is for what its start could change.
also_spawned = pytest.mark.parametrize(
    "kernel", ["forkserver", pytest.param("spawn", marks=pytest.mark.integration)], indirect=True
)
