"""The configuration widget."""
