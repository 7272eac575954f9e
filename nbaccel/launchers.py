"""The launchers, at Accelerate's import path. Importing this in a notebook warms them up."""

from nbaccel import _absent
from nbaccel._host import forks as _forks

# First, so that the fork server imports torch while the kernel does.
_forks.prewarm()

from nbaccel._driver.launcher import debug_launcher, notebook_launcher  # noqa: E402

__all__ = ["debug_launcher", "notebook_launcher"]
_absent.explain(globals())
