"""The launchers, at Accelerate's import path. Importing this in a notebook warms them up."""

from nbaccel import _absent
from nbaccel._host import forks as _forks
from nbaccel._serialization import imports as _imports

# First, so that the fork server imports torch while the kernel does.
_forks.prewarm()
_imports.watch()

from nbaccel._driver.launcher import debug_launcher, notebook_launcher  # noqa: E402

__all__ = ["debug_launcher", "notebook_launcher"]
_absent.explain(globals())
