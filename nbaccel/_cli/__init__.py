"""The nbaccel command."""
