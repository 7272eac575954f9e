"""Supervises ranks, wherever they are. It runs in the kernel, or in `nbaccel launch`."""
