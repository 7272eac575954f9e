"""Reads a value's content into a tree of digests, and says where two such trees differ.

It imports neither torch nor NumPy, since it reads the user's modules as they are imported.
"""

import copyreg
import ctypes
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, Literal

import xxhash

from nbaccel._runtime import sources
from nbaccel._serialization.functions import is_local
from nbaccel._serialization.shared_objects import is_definition

Step = tuple[str, Any]
"""A way into a value, and a key. `edits` knows how to follow each."""
Path = tuple[Step, ...]
Action = Literal["set", "refill", "remove"]
"""`refill` is for an object that has been changed in place, and has no parts of its own."""

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MOST_PARTS = 1000
_MOST_OBJECTS = 20_000
"""Beyond these, a value is read as one part, which is far quicker."""
_CHUNK = 1 << 26


@dataclass(slots=True, eq=False)
class Fingerprint:
    digest: Hashable
    """Of all that is not in `parts`."""
    parts: dict[Step, "Fingerprint"] | None = None
    identity: object = None
    """It does not keep the object alive."""

    def is_of_same_object(self, other: "Fingerprint") -> bool:
        if isinstance(self.identity, weakref.ref):
            return self.identity is other.identity
        return self.identity is not None and self.identity == other.identity

    def summary(self) -> int:
        """One number for the whole content, which is the same in any process."""
        parts = [(step, part.summary()) for step, part in (self.parts or {}).items()]
        return xxhash.xxh3_64_intdigest(ascii((self.digest, parts)).encode())


def differences(
    before: Fingerprint, now: Fingerprint, by_identity: bool = True, path: Path = ()
) -> Iterator[tuple[Path, Action]]:
    """The edits that lead from `before` to `now`, each as deep inside as it can be.

    With `by_identity`, an equal object in the place of another is an edit too.
    """
    is_same = now.is_of_same_object(before)
    if before.digest != now.digest or (before.parts is None) != (now.parts is None):
        yield path, "refill" if is_same else "set"
    elif before.parts is None or now.parts is None:
        return
    elif by_identity and not is_same and now.identity is not None:
        yield path, "set"
    else:
        found = list(_inside(before.parts, now.parts, by_identity, path))
        # A tuple, which has no identity here, cannot be given other items.
        is_new = now.identity is None and any(
            len(each) == len(path) + 1 and action != "refill" for each, action in found
        )
        if is_new:
            found = [(path, "set")]
        yield from found


def _inside(
    before: dict[Step, Fingerprint], now: dict[Step, Fingerprint], by_identity: bool, path: Path
) -> Iterator[tuple[Path, Action]]:
    for step, part in now.items():
        if step in before:
            yield from differences(before[step], part, by_identity, (*path, step))
        elif step[0] != "index":
            yield (*path, step), "set"
    if list(before) == list(now):
        return
    yield from (((*path, s), "remove") for s in before if s not in now and s[0] != "index")
    if ends := [index for way, index in before.keys() ^ now.keys() if way == "index"]:
        yield (*path, ("tail", min(ends))), "set"
    keys = [step for step in now if step[0] == "item"]
    if keys != [step for step in {**before, **now} if step in now and step[0] == "item"]:
        yield (*path, ("order", None)), "set"


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a library that may not have been imported, and for a lazy proxy."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor, whose elements can be read."""
    torch: Any = sys.modules.get("torch")
    if not is_a(value, "torch", "Tensor") or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    unusual = value.is_quantized or value.is_nested or value.is_meta
    return value.layout is torch.strided and not unusual


def is_layer(value: Any) -> bool:
    """Whether it is an `nn.Module` that keeps its state in `__dict__`, unlike a scripted one."""
    return is_a(value, "torch.nn", "Module") and not is_a(value, "torch.jit", "ScriptModule")


def has_own_state(kind: type) -> bool:
    return getattr(kind, "__getstate__", None) is not getattr(object, "__getstate__", None)


def is_plain(value: object) -> bool:
    """Whether its `__dict__` is all there is to it."""
    kind: Any = type(value)
    if issubclass(kind, SimpleNamespace):
        return True
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return False
    is_native = any(base.__module__ == "builtins" for base in kind.__mro__[:-1])
    is_custom = has_own_state(kind) or kind in copyreg.dispatch_table
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return bool(kind.__dictoffset__) and not (is_native or is_custom or has_slots)


def class_attributes(kind: type) -> dict[str, Any]:
    """Without the records that Python keeps on a class."""
    return {
        name: part
        for name, part in vars(kind).items()
        if type(part) is FunctionType or not (name[0] == name[-1] == "_" or name == "_abc_impl")
    }


class _TooIntricate(Exception):
    pass


class Reader:
    """Takes fingerprints of values that do not change meanwhile, reading what they share once."""

    reads_mapped_files = False
    """Otherwise a `numpy.memmap` counts by its file's name, since both sides map that file."""

    def __init__(self) -> None:
        self._read: dict[int, tuple[Any, Hashable]] = {}
        self._open: set[int] = set()
        self._objects = self._labels = 0

    def label(self, value: Any) -> Hashable:
        """What stands for a part that is not to be read, or `None` to read it."""
        return None

    def take(self, value: Any) -> Fingerprint:
        self._objects, self._open = 0, set()
        try:
            return self._fingerprint(value)
        except Exception:  # it is too intricate, or not what its class suggests
            self._open = set()
            return self._whole(value)

    def _part(self, value: Any) -> Fingerprint:
        if type(value) not in ATOMS:
            self._objects += 1
            if self._objects > _MOST_OBJECTS:
                raise _TooIntricate
            if (label := self._stand_in(value)) is not None:
                return Fingerprint(label)
        return self._fingerprint(value)

    def _stand_in(self, value: Any) -> Hashable:
        self._labels += 1
        return "a cycle" if id(value) in self._open else self.label(value)

    def _fingerprint(self, value: Any) -> Fingerprint:
        kind = type(value)
        if kind in ATOMS:
            is_long = kind in (str, bytes) and len(value) > 100
            return self._whole(value) if is_long else Fingerprint(_atom(value))
        if kind in (dict, OrderedDict, set) and not value:  # each layer has a dozen
            return Fingerprint(_name(kind), None if kind is set else {}, _identity(value))
        digest: Hashable
        if kind is CodeType or issubclass(kind, ModuleType) or is_definition(value):
            digest, parts = _name(value), _parts_of_definition(value)
            if parts is None:
                return Fingerprint(digest)
        elif (parts := _parts(value)) is None:
            return self._whole(value)
        elif is_a(value, "pandas", "DataFrame"):
            digest = self._whole((kind, value.index, value.columns.names, value.attrs)).digest
        else:
            digest = _name(kind)
        self._open.add(id(value))
        read = {step: self._part(part) for step, part in parts.items()}
        self._open.discard(id(value))
        if is_dense(value):
            place = (value.device, value.data_ptr()) if value.is_cpu or value.is_cuda else None
            read["data", None] = Fingerprint(self._once(value), None, place)
        return Fingerprint(digest, read, None if issubclass(kind, tuple) else _identity(value))

    def _whole(self, value: Any) -> Fingerprint:
        return Fingerprint(self._once(value), None, _identity(value))

    def _once(self, value: Any) -> Hashable:
        if id(value) in self._read:
            return self._read[id(value)][1]
        labels = self._labels
        digest = self.elements(value) if is_dense(value) or _is_array(value) else self._hash(value)
        if labels == self._labels:  # or else it depends on where the value was found
            self._read[id(value)] = value, digest
        return digest

    def elements(self, value: Any) -> Hashable:
        """A digest of a tensor or an array, which is the same on any device."""
        digest = xxhash.xxh3_64()
        if is_dense(value):
            # FSDP frees the memory of a tensor, and leaves its shape.
            is_freed = (value.is_cpu or value.is_cuda) and not value.untyped_storage().nbytes()
            flat: Any = (
                ()
                if is_freed
                else value.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            )
            for start in range(0, len(flat), _CHUNK):
                piece = flat[start : start + _CHUNK].cpu()
                digest.update((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr()))
        elif _maps_a_file(value) and not self.reads_mapped_files:
            digest.update(repr((value.filename, value.offset)).encode())
        elif value.nbytes:
            rows = value
            if value.flags.f_contiguous and not value.flags.c_contiguous:
                rows = value.T
                digest.update(b"by columns")  # A square array and its transpose have equal bytes.
            rows = rows.reshape(-1) if rows.flags.c_contiguous else rows
            count = max(1, _CHUNK * len(rows) // rows.nbytes)
            for start in range(0, len(rows), count):
                digest.update(rows[start : start + count].ravel().view("u1"))
        return tuple(value.shape), str(value.dtype), digest.intdigest()

    def _hash(self, value: Any) -> Hashable:
        digest = xxhash.xxh3_64()
        # Sending the value will report what cannot be pickled.
        with suppress(Exception):
            _Pickler(self, value, SimpleNamespace(write=digest.update)).dump(value)
        return digest.intdigest()


class _Pickler(pickle.Pickler):
    """Writes what a value holds, in a form that is never read back."""

    def __init__(self, reader: Reader, root: Any, file: Any) -> None:
        super().__init__(file, protocol=5)
        self._reader, self._root = reader, root

    def reducer_override(self, value: Any) -> Any:
        kind, reader = type(value), self._reader
        if value is list:
            return NotImplemented
        if kind is CodeType or issubclass(kind, ModuleType):
            return list, (_name(value),)
        if is_definition(value) and not is_local(value):
            return list, (_name(value),)
        if value is not self._root and (label := reader._stand_in(value)) is not None:
            return list, (repr(label),)
        if is_definition(value):
            return list, (_name(value),), _parts_of_definition(value)
        if is_dense(value):
            return list, (repr(reader._once(value)), value.requires_grad)
        if _is_array(value):
            return list, (repr(reader.elements(value)),)
        if kind in (staticmethod, classmethod):
            return list, (value.__func__,)
        if kind is property:
            return list, (value.fget, value.fset)
        if is_a(value, "torch", "Tensor") and hasattr(kind, "__tensor_flatten__"):
            return list, tuple(getattr(value, name) for name in value.__tensor_flatten__()[0])
        if is_a(value, "torch", "TypedStorage") or is_a(value, "torch", "UntypedStorage"):
            from nbaccel._runtime import torch_compat
            from nbaccel._serialization import memory

            return list, (memory.as_bytes(torch_compat.untyped(value)),)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception:
            return list, (_name(kind),)
        if isinstance(reduced, str):
            return list, (reduced, getattr(value, "__wrapped__", None))
        return list, tuple(reduced[:2]), *reduced[2:5]


def _atom(value: Any) -> Hashable:
    return type(value).__name__, hex(value) if type(value) is int else repr(value)


def _identity(value: Any) -> object:
    # An address may be given to another object. An object has one weak reference at a time.
    return weakref.ref(value) if type(value).__weakrefoffset__ else id(value)


def _name(value: Any) -> str:
    if type(value) is CodeType:
        constants = [_name(c) if type(c) is CodeType else c for c in value.co_consts]
        return xxhash.xxh3_64_hexdigest(ascii((value.co_code, value.co_names, constants)).encode())
    if is_definition(value):
        return f"{value.__module__}.{value.__qualname__}"
    return str(object.__getattribute__(value, "__dict__").get("__name__"))


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and type(value) in (numpy.ndarray, numpy.memmap)
    return is_array and not value.dtype.hasobject


def _maps_a_file(array: Any) -> bool:
    return getattr(array, "mode", None) in ("r", "r+") and is_a(array.base, "mmap", "mmap")


def _parts_of_definition(value: Any) -> dict[Step, Any] | None:
    """`None` for one that each side imports for itself."""
    if not (is_definition(value) and is_local(value)):
        return None
    if isinstance(value, type):
        is_a_cells = value.__module__ == "__main__"
        return {("attr", k): v for k, v in class_attributes(value).items()} if is_a_cells else None
    if sources.is_library(value.__code__.co_filename):  # a decorator's records are its own affair
        return {("attr", "__wrapped__"): vars(value).get("__wrapped__")}
    parts: dict[Step, Any] = {("attr", name): part for name, part in vars(value).items()}
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        parts["field", name] = getattr(value, name)
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):
            parts["cell", name] = cell.cell_contents
    return parts


def _parts(value: Any) -> dict[Step, Any] | None:
    """`None` for a value that is read as one part."""
    kind = type(value)
    parts: dict[Step, Any] = {}
    if issubclass(kind, dict):
        if len(value) > _MOST_PARTS or not ATOMS.issuperset(map(type, value)):
            return None
        parts = {("item", key): part for key, part in dict.items(value)}
        if kind is not dict:  # an `OrderedDict` keeps its own order
            parts = {("item", key): parts["item", key] for key in value if ("item", key) in parts}
    elif issubclass(kind, list | tuple):
        if len(value) > _MOST_PARTS or (len(value) > 64 and ATOMS.issuperset(map(type, value))):
            return None
        parts = {("index", index): part for index, part in enumerate(value)}
    elif is_dense(value):
        parts = {("field", "requires_grad"): value.requires_grad and value.is_leaf}
    elif is_a(value, "pandas", "DataFrame"):
        if len(value.columns) > _MOST_PARTS or not value.columns.is_unique:
            return None
        if not ATOMS.issuperset(map(type, value.columns)):
            return None
        return {("item", name): _elements_of(column) for name, column in value.items()}
    elif is_a(value, "torch.optim", "Optimizer"):
        return {("field", name): getattr(value, name) for name in ("param_groups", "state")}
    elif is_dataclass(kind) and "__slots__" in vars(kind) and not has_own_state(kind):
        parts = {("field", each.name): getattr(value, each.name) for each in fields(kind)}
    elif not (is_plain(value) or is_layer(value)):
        return None
    attributes = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
    if attributes is not value:
        parts.update({("attr", name): part for name, part in list(attributes.items())})
    if kind.__module__ == "__main__":
        parts["field", "__class__"] = kind
    return parts if len(parts) <= 2 * _MOST_PARTS else None


def _elements_of(column: Any) -> Any:
    return column.to_numpy() if is_a(column.dtype, "numpy", "dtype") else column.array
