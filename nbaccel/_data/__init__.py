"""Sharding as pure functions of indices, and the loader around them."""
