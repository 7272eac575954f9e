"""Code that runs in the fork server."""
