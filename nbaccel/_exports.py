"""Takes a package's public names from its `__init__.pyi`, so that they are listed only once."""

import ast
import gc
import sys
from collections.abc import Collection
from importlib import import_module
from types import ModuleType
from typing import Any

from nbaccel import _absent


def attach(namespace: dict[str, Any], submodules: Collection[str]) -> dict[str, str]:
    """Have a package import on first use each name of its stub, and each of `submodules`.

    Returns the module of each name.
    """
    package = namespace["__name__"]
    stub = ast.parse(namespace["__spec__"].loader.get_data(namespace["__file__"] + "i"))
    modules: dict[str, str] = {}
    for node in stub.body:
        if isinstance(node, ast.ImportFrom) and node.module:
            names = [alias.name for alias in node.names]
            names = import_module(node.module).__all__ if names == ["*"] else names
            modules.update(dict.fromkeys(names, node.module))

    def load(name: str) -> Any:
        if name in modules:
            namespace[name] = getattr(_import(modules[name]), name)
            return namespace[name]
        if name in submodules:
            return _import(f"{package}.{name}")
        raise _absent.missing(package, name, sys._getframe(1))

    namespace.update(__getattr__=load, __dir__=lambda: sorted({*namespace, *modules}))
    return modules


def _import(name: str) -> ModuleType:
    """Without the garbage collector, whose passes over torch's objects take a third of the time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if was_collecting:
            gc.enable()
