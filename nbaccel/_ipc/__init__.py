"""Descriptors and channels between the processes of one machine. Every process uses them."""
