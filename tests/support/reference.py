"""Writes docs/api.md from the code: `python -m tests.support.reference`."""

import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = (
    *("nbaccel", "nbaccel.utils", "nbaccel.state", "nbaccel.data_loader", "nbaccel.optimizer"),
    *("nbaccel.scheduler", "nbaccel.logging", "nbaccel.tracking"),
)
INTRODUCTION = """# API reference

These are the public names. `help(name)`, or `name?` in a notebook, gives the whole docstring.
The magics are in [their own page](magic.md), and so is [the command line](command-line.md).

Three families of Accelerate's names are not listed one by one: the `is_*_available` checks and file
names such as `WEIGHTS_NAME` in `nbaccel.utils`, and `set_verbosity_info` and its like in
`nbaccel.logging`.
"""
FAMILIES = re.compile(r"is_\w+_available|[A-Z_]+_NAME|set_verbosity_\w+")


def exported(module):
    """What `from module import *` gives."""
    return getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])


def public_names(module):
    return [*exported(module), *["map"] * (module.__name__ == "nbaccel")]


def summary(value):
    if isinstance(value, bool):  # It has only its class's docstring.
        return ""
    return " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())


def call(name, value):
    if name == "Run" or (inspect.isclass(value) and issubclass(value, BaseException | enum.Enum)):
        return name
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return name
    shown = [
        each.replace(annotation=each.empty, default=plain(each.default))
        for each in parameters
        if each.name != "self"
    ]
    return name + str(inspect.Signature(shown, __validate_parameters__=False)).replace(
        "Ellipsis", "..."
    )


def plain(default):
    is_literal = type(default) in (bool, int, float, str, tuple, type(None))
    return default if is_literal or default is inspect.Parameter.empty else ...


def entry(name, value):
    text = textwrap.fill(summary(value), 100, initial_indent="  ", subsequent_indent="  ")
    return f"- `{call(name, value)}`" + f"\n{text}" * bool(text)


def render():
    parts, seen = [INTRODUCTION], []

    def is_new(name, value):
        return value not in seen and not FAMILIES.fullmatch(name)

    for module in map(importlib.import_module, MODULES):
        values = {
            name: getattr(module, name) for name in sorted(public_names(module), key=str.lower)
        }
        entries = [entry(name, value) for name, value in values.items() if is_new(name, value)]
        seen += values.values()
        parts.append(f"## `{module.__name__}`\n\n" + "\n".join(entries) + "\n")
    for name in ("Accelerator", "PartialState", "Run"):
        members = inspect.getmembers(getattr(importlib.import_module("nbaccel"), name))
        entries = [entry(*member) for member in members if not member[0].startswith("_")]
        parts.append(f"## `{name}`\n\n" + "\n".join(entries) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
