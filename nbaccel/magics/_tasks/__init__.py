"""The tasks that a session's ranks run."""
