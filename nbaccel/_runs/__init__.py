"""What a background run stores, and what its agent and any kernel say to each other."""
