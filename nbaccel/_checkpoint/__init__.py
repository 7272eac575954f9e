"""Saving and restoring training state, and exporting weights."""
