from tests.faults.conftest import folders_kernel, kernel, on_ranks, shared_kernel

__all__ = ["folders_kernel", "kernel", "on_ranks", "shared_kernel"]
