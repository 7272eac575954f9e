"""Remembers how each of the user's own modules stood when it was imported."""

import ast
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

from nbaccel._runtime import events, sources
from nbaccel._serialization import edits, fingerprints, inventory
from nbaccel._serialization.fingerprints import ATOMS, Action, Fingerprint, Path, Reader

_ABSENT = object()
# Python leaves its import machinery out of a traceback only as far as a call of this.
_without_import_frames = getattr(
    sys.modules.get("importlib._bootstrap"), "_call_with_frames_removed", lambda f, *args: f(*args)
)


class Imported:
    """The attributes of a module, and of the classes and functions that it defines."""

    def __init__(self, module: ModuleType) -> None:
        self.module, self.spec = module, module.__spec__
        self.file_time = file_time(module)
        self.unsure: dict[Path, str] = {}
        """The `repr` of each setting that may or may not have been assigned before it was seen."""
        self._holders: dict[Path, tuple[Any, dict[str, Any]]] = {}
        self._note(module, (), Reader())

    def _note(self, holder: Any, path: Path, reader: Reader) -> None:
        kept = {name: _keep(name, value, reader) for name, value in list(vars(holder).items())}
        self._holders[path] = holder, kept
        prefix = f"{holder.__qualname__}." if path else ""
        for name, value in kept.items():
            is_own = issubclass(type(value), type | FunctionType) and (
                (value.__module__, value.__qualname__) == (self.module.__name__, prefix + name)
            )
            if is_own:
                self._note(value, (*path, ("attr", name)), reader)

    def changes(self, reader: Reader) -> Iterator[tuple[Path, Action]]:
        for path, (holder, kept) in self._holders.items():
            now = dict(vars(holder))
            names = [name for name, value in now.items() if kept.get(name, _ABSENT) is not value]
            for name in (*names, *(kept.keys() - now.keys())):
                before, value = kept.get(name, _ABSENT), now.get(name, _ABSENT)
                place = (*path, ("attr", name))
                if _is_bookkeeping(holder, name, value):
                    continue
                if value is _ABSENT:
                    yield place, "remove"
                elif type(before) is Fingerprint:
                    yield from fingerprints.differences(before, reader.take(value), False, place)
                elif not (type(before) in ATOMS and repr(before) == show(value)):
                    yield place, "set"

    def changed_attributes(self) -> set[tuple[Path, str]]:
        found = set()
        for path, _ in self.changes(Reader()):
            depth = max(n for n in range(len(path)) if path[:n] in self._holders)
            found.add((path[:depth], path[depth][1]))
        return found

    def accept(self, path: Path, name: str, value: Any = _ABSENT) -> None:
        """Count `value`, or else the present one, as what the import gave."""
        holder, kept = self._holders[path]
        value = vars(holder).get(name, _ABSENT) if value is _ABSENT else value
        kept[name] = _keep(name, value, Reader())
        if value is _ABSENT:
            del kept[name]

    def look_back(self) -> None:
        """For a module that was imported unseen: take what can be told from its file."""
        settings = [
            (path, name, value)
            for path, (holder, _) in self._holders.items()
            for name, value in vars(holder).items()
            if name[0] != "_" and not _is_fixed(value, atoms=False)
        ]
        file = _File(self.module) if settings else None
        for path, name, value in settings:
            assert file is not None
            if (literal := file.literal(path, name)) is not _ABSENT:
                self.accept(path, name, literal)
            elif file.lacks(name) and not path:
                del self._holders[path][1][name]
            else:
                for inner in _leaves(self._holders[path][1][name]):
                    with suppress(Exception):
                        if text := show(edits.look_up(value, inner)):
                            self.unsure[(*path, ("attr", name), *inner)] = text


def _is_fixed(value: Any, atoms: bool = True) -> bool:
    """Whether it can only be replaced, as far as we follow it."""
    kind = type(value)
    if kind in ATOMS:
        return atoms
    # The state behind `from random import shuffle` or `from os import environ` is the process's.
    is_the_processes = any(value is each for each in (os.environ, sys.argv, sys.modules, sys.path))
    is_code = issubclass(kind, type | ModuleType | MethodType | BuiltinMethodType)
    return is_the_processes or is_code or hasattr(kind, "__get__")


def _keep(name: str, value: Any, reader: Reader) -> Any:
    return value if _is_fixed(value) or name.startswith("__") else reader.take(value)


def _is_bookkeeping(holder: Any, name: str, value: Any) -> bool:
    if name[0] == "_" and type(value) is bool:
        return True  # it says that something has been set up, which a rank has yet to do
    if issubclass(type(value), ModuleType):
        return isinstance(holder, ModuleType) and f"{holder.__name__}.{name}" in sys.modules
    return name[0] == name[-1] == "_" and type(value) is not FunctionType


def show(value: Any) -> str:
    """The `repr` of a plain setting, and nothing for any other value."""
    is_plain = type(value) in ATOMS or issubclass(type(value), pathlib.PurePath)
    return repr(value) if is_plain or fingerprints.is_a(value, "numpy", "number") else ""


def _leaves(kept: Any) -> Iterator[Path]:
    if type(kept) is not Fingerprint or kept.parts is None:
        yield ()
    else:
        for step, part in kept.parts.items():
            if step[0] != "attr" or step[1][0] != "_":
                yield from ((step, *path) for path in _leaves(part))


class _File:
    """What a module's source says for certain. It says nothing if it is newer than the import."""

    def __init__(self, module: ModuleType) -> None:
        self._tree: ast.Module | None = None
        with suppress(Exception):
            cached = vars(module).get("__cached__") or ""
            if not os.path.exists(cached) or os.stat(cached).st_mtime_ns >= file_time(module):
                self._tree = ast.parse(pathlib.Path(vars(module)["__file__"]).read_bytes())
        self._global, self._mentioned = set[str](), set[str]()
        for node in ast.walk(self._tree) if self._tree else ():
            match node:
                case ast.Name(id=name):
                    self._mentioned.add(name)
                case ast.Global(names=names):
                    self._global.update(names)
                case ast.alias(name=name, asname=asname):
                    self._mentioned.add(asname or name)
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.ClassDef(name=name)
                ):
                    self._mentioned.add(name)

    def lacks(self, name: str) -> bool:
        unknowable = {name, "*", "globals", "locals", "vars", "exec", "setattr"}
        return self._tree is not None and not self._mentioned & unknowable

    def literal(self, path: Path, name: str) -> Any:
        """The literal that one statement gives to `name`, if nothing else could set it."""
        body = self._tree.body if self._tree and name not in self._global else []
        for _, owner in path:
            classes = [s for s in body if isinstance(s, ast.ClassDef) and s.name == owner]
            body = classes[0].body if len(classes) == 1 else []
        statements = [s for s in body if not isinstance(s, ast.FunctionDef | ast.ClassDef)]
        names = [
            n for s in statements for n in ast.walk(s) if isinstance(n, ast.Name) and n.id == name
        ]
        stores = [node for node in names if isinstance(node.ctx, ast.Store)]
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=node) if (
                    len(stores) == 1 and stores[0] in targets
                ):
                    pass
                case ast.AnnAssign(target=target, value=ast.expr() as node) if stores == [target]:
                    pass
                case _:
                    continue
            with suppress(ValueError, TypeError):
                value = ast.literal_eval(node)
                # The import itself may have filled a list or a dict.
                if isinstance(value, list | dict | set) and (len(names) > 1 or not value):
                    break
                return value
        return _ABSENT


def file_time(module: ModuleType) -> int:
    try:
        return os.stat(vars(module)["__file__"]).st_mtime_ns
    except (OSError, KeyError, TypeError):
        return 0


_imported: dict[str, Imported] = {}


class _Importing(ModuleSpec):
    """The spec of a module whose import began unseen, until `importlib` marks it as ended."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            object.__setattr__(self, "__class__", ModuleSpec)
            if isinstance(module := sys.modules.get(self.name), ModuleType):
                _imported[self.name] = Imported(module)


def own_modules() -> dict[str, Imported]:
    own = inventory.take().own
    for name in {**_imported, **own}:
        module: Any = sys.modules.get(name)
        known = _imported.get(name)
        if name not in own or not issubclass(type(module), ModuleType):
            _imported.pop(name, None)
        elif getattr(module.__spec__, "_initializing", False):
            # It has imported nbaccel, and the rest of its file has yet to run.
            if type(module.__spec__) is ModuleSpec:
                module.__spec__.__class__ = _Importing
        elif known is None or known.module is not module or known.spec is not module.__spec__:
            _imported[name] = Imported(module)
            _imported[name].look_back()
    return _imported


class _Finder:
    """Finds nothing itself, and sees each of the user's modules run."""

    def __init__(self) -> None:
        self._depth = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (each for each in others if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if (
            spec
            and type(spec.loader) is SourceFileLoader
            and not sources.is_library(spec.loader.path)
        ):
            loader = spec.loader
            vars(loader)["exec_module"] = partial(_without_import_frames, self._run, loader)
        return spec

    def _run(self, loader: SourceFileLoader, module: ModuleType) -> None:
        __tracebackhide__ = True
        del vars(loader)["exec_module"]
        _imported.pop(module.__name__, None)
        # What this import does to other modules, such as adding to a registry, a rank's will too.
        earlier = {} if self._depth else {n: m.changed_attributes() for n, m in _imported.items()}
        self._depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._depth -= 1
        _imported[module.__name__] = Imported(module)
        for name, other in [] if self._depth else _imported.items():
            for path, attribute in other.changed_attributes() - earlier.get(name, set()):
                other.accept(path, attribute)


_finder = _Finder()


def watch() -> None:
    """Record each of the user's modules as it is imported from now on, except in a rank."""
    if _finder not in sys.meta_path and not events.has_sink():
        sources.package_folders()  # now, since finding them may import a module
        own_modules()
        sys.meta_path.insert(0, _finder)
