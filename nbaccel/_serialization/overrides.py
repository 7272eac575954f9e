"""Sends `config.LR = 0.1`, where `config` is a module of the user's that ranks import afresh."""

import functools
import importlib
import linecache
import pickle
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from nbaccel._runtime import sources
from nbaccel._serialization import inventory

Overrides = Mapping[tuple[str, ...], bytes]
"""Pickled values, by the name of a module and the attributes that lead from it."""

_ASSIGNMENT = re.compile(r"(?m)(?:^|[;:])[ \t]*(\w+(?:\.\w+)+)(?:\[.*?\])? *[-+*/]?=(?!=)")
_PLAIN = (bool, int, float, str, bytes, type(None), tuple, list, dict, set)


@functools.cache
def _targets(source: str) -> list[list[str]]:
    return [target.split(".") for target in _ASSIGNMENT.findall(source)]


def capture() -> Overrides:
    """Only what the notebook assigns: the rest must come from the file, which may be newer."""
    own, namespace = inventory.take().own, vars(sys.modules["__main__"])
    if (shell := sources.ipython_shell()) is not None:
        texts = shell.history_manager.input_hist_raw
    else:
        texts = ["".join(linecache.getlines(namespace.get("__file__") or ""))]
    found = {}
    for name, *path in (target for text in texts if own for target in _targets(text)):
        root = namespace.get(name)
        if isinstance(root, ModuleType):
            home = [root.__name__]
        elif isinstance(root, type):
            home = [root.__module__, *root.__qualname__.split(".")]
        else:
            continue
        with suppress(Exception):
            value: object = functools.reduce(getattr, path, root) if home[0] in own else root
            if type(value) in _PLAIN:
                found[(*home, *path)] = pickle.dumps(value)
    return found


def apply(now: Overrides, before: Overrides) -> None:
    for key, data in now.items():
        if before.get(key) != data:
            module, *owners, attribute = key
            # If the module cannot be imported, the code that needs it will say so.
            with suppress(Exception):
                owner: Any = functools.reduce(getattr, owners, importlib.import_module(module))
                setattr(owner, attribute, pickle.loads(data))
