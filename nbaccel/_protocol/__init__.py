"""The messages between processes, and nothing that acts on them."""
