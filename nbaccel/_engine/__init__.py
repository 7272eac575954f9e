"""The training step: accumulation, precision, optimizer and scheduler wrappers."""
