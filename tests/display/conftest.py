from tests.faults.conftest import kernel, on_ranks, shared_kernel

__all__ = ["kernel", "on_ranks", "shared_kernel"]
