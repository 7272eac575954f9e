from tests.cli.support import own_settings, shell  # noqa: F401
