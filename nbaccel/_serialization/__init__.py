"""Carries values and process state between the kernel and the ranks. Both sides use it."""
