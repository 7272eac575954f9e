"""Starts and ends one machine's processes. It runs in the kernel, or in `nbaccel launch`."""
