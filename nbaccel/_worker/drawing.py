"""Shows the figures that a rank's code leaves open, as a notebook does at the end of a cell."""

from collections.abc import Iterator
from contextlib import contextmanager

from nbaccel._runtime import sources


@contextmanager
def figures_shown() -> Iterator[None]:
    shell = sources.ipython_shell()
    if shell is not None:
        shell.events.trigger("pre_execute")
    try:
        yield
    finally:
        if shell is not None:
            shell.events.trigger("post_execute")
