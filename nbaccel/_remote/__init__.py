"""Lines to the agents of other machines, what travels on them, and those machines as one host."""
