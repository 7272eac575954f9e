"""Takes a package's public names from its `__init__.pyi`, so that they are listed only once."""

import ast
from importlib import import_module
from typing import Any


def attach(namespace: dict[str, Any]) -> dict[str, str]:
    """Have a package import each name of its stub on first use. Returns the module of each."""
    stub = ast.parse(namespace["__spec__"].loader.get_data(namespace["__file__"] + "i"))
    imports = (node for node in stub.body if isinstance(node, ast.ImportFrom))
    modules = {alias.name: str(node.module) for node in imports for alias in node.names}

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(modules[name]), name)
        return namespace[name]

    namespace.update(__getattr__=load, __dir__=lambda: sorted({*namespace, *modules}))
    return modules
