"""Loaded by `collect_less.pth`, which is copied with it into the environments that run the tests.

Their processes are short and mostly import. They would spend a fifth of their time looking for
garbage, chiefly among torch's own objects.
"""

import gc
import sys


def _set_torch_aside(_phase, _info):
    """Until torch has loaded there is no model or group, whose collection a test may be about."""
    if spec := getattr(sys.modules.get("torch"), "__spec__", None):
        if getattr(spec, "_initializing", False):
            gc.freeze()
        else:
            gc.callbacks.remove(_set_torch_aside)


gc.set_threshold(50_000)
gc.callbacks.append(_set_torch_aside)
