"""Decides, in the kernel, which variables the ranks need, and packs them."""
