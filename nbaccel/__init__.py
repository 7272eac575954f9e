"""Train PyTorch models on several GPUs or TPU cores from a notebook.

The public names load on first use, so `import nbaccel` imports no torch and starts nothing.
"""

from nbaccel import _exports

__version__ = "0.1.0"

# IPython looks these two up by itself.
__all__ = [name for name in _exports.attach(globals()) if not name.endswith("_ipython_extension")]
