"""Finds out which ranks come to a `save_state`, which the main rank may call alone."""
