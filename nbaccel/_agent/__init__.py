"""The process that looks after a background run, or kept ranks, when no kernel does."""
