"""Pickles the values and process state that the kernel and the ranks exchange."""
