"""nbaccel's own loggers, which `NBACCEL_LOG=debug` turns on. Each part has `nbaccel.<part>`."""

import logging
import os
import sys
from contextlib import suppress

from nbaccel.errors import ConfigError

_LEVELS = ("debug", "info", "warning", "error")
_FORMAT = "%(asctime)s.%(msecs)03d %(name)s[%(process)d] %(message)s"


class _Stderr(logging.Handler):
    """Writes to what is `sys.stderr` now: notebooks and ranks replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.write(f"{self.format(record)}\n")


_handler = _Stderr()
_handler.setFormatter(logging.Formatter(_FORMAT, "%H:%M:%S"))


def configure() -> None:
    """Follow `NBACCEL_LOG` as it is now."""
    level, logger = os.environ.get("NBACCEL_LOG", "").strip(), logging.getLogger("nbaccel")
    if level and level.lower() not in _LEVELS:
        raise ConfigError(f"NBACCEL_LOG is {level!r}. It can be {', '.join(_LEVELS)}.")
    if level or _handler in logger.handlers:
        (logger.addHandler if level else logger.removeHandler)(_handler)
        logger.setLevel(level.upper() or logging.NOTSET)
        logger.propagate = not level
