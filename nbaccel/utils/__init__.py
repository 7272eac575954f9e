"""Helpers at Accelerate's import paths: re-exports only."""

import sys as _sys
from importlib import import_module as _import_module

from torch.serialization import add_safe_globals as _add_safe_globals

from nbaccel import _exports

# A training loop needs none of these, so they wait for their first use.
_DEFERRED = (
    *("nbaccel._checkpoint.", "nbaccel._display.", "nbaccel._tracking."),
    *("nbaccel._helpers.environment", "nbaccel.utils.modeling"),
)
# Each of these modules of Accelerate's is another name for this package.
_ALIASES = (
    *("ao", "bnb", "constants", "dataclasses", "deepspeed", "environment", "fsdp_utils", "imports"),
    *("launch", "megatron_lm", "offload", "other", "random", "torch_xla", "tqdm"),
    *("transformer_engine", "versions"),
)
_sys.modules.update({f"{__name__}.{name}": _sys.modules[__name__] for name in _ALIASES})


def _publish(name: str, module: str) -> None:
    """Import `name`. An option or plugin class is named by this module from then on, in pickles."""
    value = globals()[name] = getattr(_import_module(module), name)
    if isinstance(value, type):
        value.__module__ = __name__
        # Older files name the private module, which `safe_globals([value])` no longer admits. The
        # classes only hold values, except for the one that opens whichever file it is given.
        if name != "DeepSpeedPlugin":
            _add_safe_globals([(value, f"{module}.{name}")])


_MODULES = _exports.attach(globals(), (*_ALIASES, "memory", "modeling", "operations"))
__all__ = list(_MODULES)

for _name, _module in _MODULES.items():
    if not _module.startswith(_DEFERRED):
        _publish(_name, _module)
