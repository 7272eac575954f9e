"""Warns at the user's own line, however many bars and generators lie between."""

import sys
import warnings

from nbaccel._runtime import sources


def warn(message: str) -> None:
    frames = reversed(sources.stack(sys._getframe()))
    own = (n for n, frame in enumerate(frames, 1) if not sources.is_library(frame.filename))
    warnings.warn(message, stacklevel=next(own, 2))
