"""Works out what a cell's function takes from outside, at a cost that depends on it alone."""

import dis
import functools
import sys
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, ModuleType


def is_local(definition: type | FunctionType) -> bool:
    """Whether it was defined in a cell or inside a function, so that nothing can import it."""
    return definition.__module__ == "__main__" or "<" in definition.__qualname__


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that `code`, or code inside it, mentions."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


@functools.lru_cache(1024)
def globals_in(code: CodeType) -> frozenset[str]:
    """The globals that `code`, or code inside it, reads."""
    own = (i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (globals_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(own).union(*inner)


def submodules(values: Iterable[object], attributes: Collection[str]) -> tuple[str, ...]:
    """Those that code may reach through one of `values`: `import a.b` binds only `a`."""
    found = [value.__name__ for value in values if isinstance(value, ModuleType)]
    roots = len(found)
    for package in found:
        found += [name for each in attributes if (name := f"{package}.{each}") in sys.modules]
    return tuple(found[roots:])


def with_blank_globals(function: FunctionType) -> FunctionType:
    """A twin whose globals are all `None`.

    For each package among a function's globals, cloudpickle searches every imported module for its
    submodules. That takes milliseconds, and a notebook has dozens of functions.
    """
    blank = dict.fromkeys(names_in(function.__code__) & function.__globals__.keys())
    twin = FunctionType(function.__code__, blank, None, function.__defaults__, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    return twin
