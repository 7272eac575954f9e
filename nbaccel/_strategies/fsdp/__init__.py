"""Sharded weights, gradients and optimizer state, through torch's `fully_shard`."""
