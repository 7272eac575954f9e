"""Helpers at Accelerate's import paths: re-exports only."""
