"""Describes the public interface of whichever nbaccel is imported, as plain data."""

import enum
import functools
import importlib
import inspect
import re
from pathlib import Path

import click

import nbaccel
from nbaccel.__main__ import main
from nbaccel._config import schema
from nbaccel.magics import _options


def describe():
    """What users can type, each with the facts about it that they can rely on."""
    found = {}
    for module in map(importlib.import_module, _public_modules()):
        for name in _exported(module):
            found.update(_value(f"{module.__name__}.{name}", getattr(module, name)))
    for name in ("load_ipython_extension", "unload_ipython_extension", "map"):
        found.update(_value(f"nbaccel.{name}", getattr(nbaccel, name)))
    attributes = (name for name in vars(nbaccel.Accelerator()) if not name.startswith("_"))
    found.update({f"nbaccel.Accelerator().{name}": {} for name in attributes})
    found.update(_magics())
    found.update(_command("nbaccel", main))
    found.update({f"${name}": {} for name in _variables()})
    return found


def _sources():
    return sorted(Path(nbaccel.__file__).parent.rglob("*.py"))


@functools.cache
def _public_modules():
    root = Path(nbaccel.__file__).parents[1]
    paths = (path.relative_to(root).with_suffix("").parts for path in _sources())
    names = (".".join(parts).removesuffix(".__init__") for parts in paths)
    return [name for name in names if "._" not in name]


def _value(path, value):
    if not inspect.isclass(value):
        yield path, {"parameters": parameters(value)} if inspect.isfunction(value) else {}
    elif issubclass(value, enum.Enum):
        yield from ((f"{path}.{member.name}", {"value": member.value}) for member in value)
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("nbaccel")]
        bases = [b for b in value.__mro__[1:-1] if b.__module__ == "builtins" or _is_exported(b)]
        yield path, {f"is a {base.__name__}": True for base in bases}
        for name in sorted({name for base in ours for name in vars(base)}):
            member = inspect.getattr_static(value, name)
            if name.startswith("_") and name not in ("__init__", "__enter__", "__getitem__"):
                continue
            if isinstance(member, property):
                yield f"{path}.{name}", {"assignable": True} if member.fset else {}
            else:
                yield from _value(f"{path}.{name}", getattr(value, name))


def _exported(module):
    """What `from module import *` gives."""
    return getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])


def _is_exported(kind):
    modules = map(importlib.import_module, _public_modules())
    return any(kind.__name__ in _exported(module) for module in modules)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, _default(each)] for each in found]


def _default(parameter):
    default = parameter.default
    if default is parameter.empty:
        return None
    text = repr(default.value if isinstance(default, enum.Enum) else default)
    return re.sub(r" at 0x\w+", "", text)


def _magics():
    for parser in (_options.CELL, *_options.COMMANDS.values()):
        yield parser.prog, {}
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                yield f"{parser.prog} {name}", {"nargs": action.nargs, "default": action.default}


def _command(path, command):
    yield path, {}
    for parameter in command.params:
        is_option = isinstance(parameter, click.Option)
        for name in parameter.opts + parameter.secondary_opts:
            # The command reads an underscore in a flag as a hyphen.
            flag = name.replace("_", "-")
            yield f"{path} {flag}", {"is_flag": parameter.is_flag} if is_option else {}
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", inner)


def _variables():
    text = "".join(path.read_text("utf-8") for path in _sources())
    named = re.findall(r'"(NBACCEL_[A-Z_]+)"', text)
    return sorted({*named, *(f"NBACCEL_{name.upper()}" for name in schema.SETTINGS)})
