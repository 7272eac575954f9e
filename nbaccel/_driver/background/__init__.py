"""The kernel's side of background runs and kept ranks."""
