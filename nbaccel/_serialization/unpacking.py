"""Opens a payload. A packed pickle calls the functions at the end to rebuild its values."""

import functools
import io
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runtime import sources, torch_compat
from nbaccel._serialization import memory, mending
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects


@dataclass(frozen=True)
class Contents:
    count: int
    blocks: Sequence[memory.Block]
    windows: Sequence[memory.Window]
    cells: Mapping[str, sources.Source]


@dataclass(frozen=True)
class LeftBehind:
    """Stands in a result for a part that could not be pickled or unpickled."""

    path: str
    kind: str
    reason: str
    removed: str = ""
    """The hook or patch of a model that was taken out, since it needed this part."""

    def __reduce__(self) -> Any:
        return left_behind, (self.path, self.kind, self.reason)

    def __str__(self) -> str:
        removal = self.removed and f". Removed {self.removed}, which needed it."
        return f"`{self.path}` (a {self.kind}): {self.reason}{removal}"


@dataclass
class _Opening:
    reader: memory.Reader
    contents: Contents
    shared: SharedObjects
    namespace: dict[str, Any] | None = None
    missing: list[LeftBehind] = field(default_factory=list)


_opening: ContextVar[_Opening] = ContextVar("opening")


def in_rank(
    payload: Payload, shared: SharedObjects, namespace: dict[str, Any], device: torch.device
) -> tuple[list[Any], list[Any]]:
    """The values that the kernel packed, and the objects that it now shares by reference."""
    contents = _contents(payload)
    files = payload.file, *payload.attachments
    reader = memory.Reader(files, contents.blocks, share=True, device=device)
    opening = _Opening(reader, contents, shared, namespace)
    *values, entries = _load(payload, opening, _Unpickler, contents.count + 1)
    for token, value in entries.items():
        shared.add(token, value)
    return values, list(entries.values())


def in_kernel(payload: Payload, shared: SharedObjects, label: str) -> tuple[Any, list[LeftBehind]]:
    """The value that a rank packed, on the CPU, and the parts that are missing from it."""
    lacking, left = [token for token in payload.tokens if token not in shared], list[LeftBehind]()
    if lacking and payload.definitions:
        definitions, left = in_kernel(payload.definitions, shared, label)
        for token in lacking:
            shared.add(token, definitions[token])
    contents = _contents(payload)
    reader = memory.Reader([payload.file], contents.blocks, share=False)
    opening = _Opening(reader, contents, shared)
    try:
        [value] = _load(payload, opening, _Unpickler, 1)
    except Exception:
        opening.missing.clear()
        [value] = _load(payload, opening, functools.partial(_LenientUnpickler, label=label), 1)
    return value, opening.missing + left


def result(
    payload: Payload | None, rank: int, shared: SharedObjects, note: Callable[[str], None]
) -> Any:
    """What a rank's function returned. No payload stands for `None`."""
    value, missing = in_kernel(payload, shared, "result") if payload else (None, [])
    if missing:
        note(describe(missing, f"rank {rank}'s result"))
    return value


def describe(missing: Sequence[LeftBehind], what: str) -> str:
    """The note that goes with a value of which some parts could not be pickled or unpickled."""
    parts = [f"  {part}" for part in missing[:5]] + ["  and more"] * (len(missing) > 5)
    return "\n".join(
        [
            f"These parts of {what} cannot be pickled, and have placeholders instead:",
            *parts,
            "Convert them to plain data in the rank if you need them.",
        ]
    )


def _contents(payload: Payload) -> Contents:
    data = bytearray(os.fstat(payload.file.fileno()).st_size - payload.contents_at)
    memory.read_into(payload.file, memoryview(data), payload.contents_at)
    contents: Contents = pickle.loads(data)
    sources.remember(contents.cells)
    return contents


def _load(payload: Payload, opening: _Opening, kind: Callable[[Any], Any], count: int) -> list[Any]:
    unpickler = kind(io.BufferedReader(_Cursor(payload.file)))
    reset = _opening.set(opening)
    try:
        values = [unpickler.load() for _ in range(count)]
    finally:
        _opening.reset(reset)
    if opening.missing:
        removed = mending.mend(unpickler.memo.copy().values(), opening.missing)
        parts = (replace(part, removed=removed.get(id(part), "")) for part in opening.missing)
        opening.missing[:] = sorted(parts, key=lambda part: not part.removed)
    return values


class _Cursor(io.RawIOBase):
    """Reads with a position of its own: the file's is shared by every rank."""

    def __init__(self, file: Descriptor) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.fileno(), [memoryview(buffer)[: 1 << 30]], self._position)
        self._position += count
        return count


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, token: int) -> Any:
        return held(token)


def _lenient(operands: int, step: Callable[[Any], None]) -> Callable[[Any], None]:
    def run(unpickler: Any) -> None:
        depth = len(unpickler.stack) - operands
        first = unpickler.stack[depth]
        try:
            step(unpickler)
        except Exception as error:
            if not isinstance(first, LeftBehind):
                name = first if isinstance(first, str) else getattr(first, "__name__", None)
                kind = name or type(first).__name__
                first = left_behind(f"a part of {unpickler.label}", kind, str(error))
            unpickler.stack[depth:] = [first]

    return run


class _LenientUnpickler(pickle._Unpickler):
    """A slow unpickler that goes on past an object which it cannot rebuild."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    for _opcode, _operands in (
        (pickle.STACK_GLOBAL, 2),
        (pickle.REDUCE, 2),
        (pickle.NEWOBJ, 2),
        (pickle.NEWOBJ_EX, 3),
        (pickle.BUILD, 2),
    ):
        dispatch[_opcode[0]] = _lenient(_operands, dispatch[_opcode[0]])

    def __init__(self, file: Any, label: str) -> None:
        super().__init__(file)
        self.label = label


def window(index: int, requires_grad: bool = False) -> Any:
    opening = _opening.get()
    view = opening.reader.build(opening.contents.windows[index])
    return view.requires_grad_() if requires_grad else view


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def empty(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=requires_grad)


def storage(data: torch.Tensor, dtype: torch.dtype | None) -> Any:
    untyped = data.untyped_storage()
    if data.numel() != untyped.nbytes():
        untyped = untyped[data.storage_offset() : data.storage_offset() + data.numel()]
    return untyped if dtype is None else torch_compat.typed(untyped, dtype)


def device(device_type: str) -> torch.device:
    return _opening.get().reader.destination(device_type)


def held(token: int) -> Any:
    return _opening.get().shared[token]


def namespace() -> dict[str, Any] | None:
    return _opening.get().namespace


def left_behind(path: str, kind: str, reason: str) -> LeftBehind:
    part = LeftBehind(path, kind, reason)
    if (opening := _opening.get(None)) is not None:
        opening.missing.append(part)
    return part
