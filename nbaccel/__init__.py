"""Train PyTorch models on several GPUs or TPU cores from a notebook.

The public names load on first use, so `import nbaccel` imports no torch and starts nothing.
"""

import sys as _sys

from nbaccel import _exports

__version__ = "1.0.0"

# Scripts reach these after `import accelerate` alone, as in `accelerate.state.is_initialized()`.
_SUBMODULES = (
    *("accelerator", "big_modeling", "checkpointing", "data_loader", "errors", "hooks"),
    *("launchers", "local_sgd", "logging", "optimizer", "parallelism_config", "scheduler"),
    *("state", "tracking", "utils"),
)
_NAMES = _exports.attach(globals(), _SUBMODULES)

# IPython looks its two up by itself, and `map` would hide the built-in.
__all__ = [name for name in _NAMES if name != "map" and not name.endswith("_ipython_extension")]

if "IPython" in _sys.modules:  # a script has no need of it until it imports the launcher
    from nbaccel._serialization import imports as _imports

    _imports.watch()
