"""Turns values into a payload: one anonymous file that any number of processes can open."""

import copyreg
import marshal
import mmap
import os
import pickle
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from nbaccel._ipc.descriptors import anonymous_file
from nbaccel._libraries import registry as libraries
from nbaccel._runtime import echoes, sources, torch_compat, wrappers
from nbaccel._runtime.capacity import available_memory
from nbaccel._runtime.devices import ADDRESSED
from nbaccel._serialization import functions, memory, paths, reducers, tensor_cache, unpacking
from nbaccel._serialization.payload import Payload
from nbaccel._serialization.shared_objects import SharedObjects, is_definition
from nbaccel._serialization.unpacking import Contents, LeftBehind
from nbaccel.errors import TransferError

LARGE = 1 << 18


class _File:
    """The payload's file, which refuses to outgrow the memory that is free."""

    _UNCHECKED = 1 << 26

    def __init__(self) -> None:
        self.descriptor = anonymous_file()
        self.size = 0
        self.cuts: list[int] = []
        self._allowed = self._UNCHECKED

    def reserve(self, end: int) -> None:
        if end > self._allowed:
            if end - self.size > (free := available_memory()):
                tensor_cache.clear()
                free = available_memory()
            if end - self.size > free:
                raise MemoryError(
                    f"it needs a copy of {end / 2**30:.1f} GiB, "
                    f"and {(free + self.size) / 2**30:.1f} GiB of memory is free"
                )
            self._allowed = end + self._UNCHECKED

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.reserve(self.size + len(view))
        memory.write(self.descriptor, view, self.size)
        self.note(self.size, len(view))
        self.size += len(view)

    def note(self, position: int, size: int) -> None:
        if size >= LARGE:
            self.cuts += [position, position + size]


@dataclass
class _Refusal(Exception):
    value: Any
    error: Exception


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs values one after another. Parts that they share stay shared."""

    ranks: int | None = None
    """How many the job has, if that is where the values go."""
    shares_files = True
    keeps_copies = False
    """Whether large tensors go to `attachments`, which the next such payload may use again."""

    def __init__(self) -> None:
        self._file = _File()
        super().__init__(self._file, protocol=5)
        self._views: list[Any] = []
        self._filenames: set[str] = set()
        self._labels: list[str] = []

    def add(self, label: str, value: Any) -> None:
        """Pack `value`, which errors will call `label`."""
        try:
            self.dump(value)
        except _Refusal as refusal:
            path = paths.path_to(refusal.value, {label: value})
            raise TransferError(paths.explain(path, refusal.value, refusal.error)) from None
        except TransferError as error:
            raise TransferError(str(error)) from None
        except MemoryError as error:
            raise _too_large([label], error) from None
        except Exception as error:
            raise TransferError(paths.explain(label, value, error)) from None
        self._labels.append(label)

    def cut(self) -> None:
        """What has been packed so far is sent in chunks of its own."""
        self._file.cuts.append(self._file.size)

    def finish(self) -> Payload:
        file = self._file
        try:
            choose_files = tensor_cache.choose_files if self.keeps_copies else None
            layout = memory.Layout(self._views, file.size, choose_files)
            end = layout.ends[0]
            attachments = tensor_cache.attachments(layout, lambda size: file.reserve(end + size))
        except MemoryError as error:
            raise _too_large(self._labels, error) from None
        for position, data in layout.contents():
            memory.write(file.descriptor, data, position)
            file.note(position, len(data))
        file.cuts += [*(block.position for block in layout.blocks[:1]), end]
        file.size = end
        cells = sources.collect(self._filenames)
        file.write(pickle.dumps(Contents(len(self._labels), layout.blocks, layout.windows, cells)))
        return Payload(file.descriptor, end, cuts=tuple(file.cuts), attachments=attachments)

    def reducer_override(self, value: Any) -> Any:
        if is_definition(value):
            return self.reduce_definition(value)
        try:
            reduced = self.reduce_instance(value)
            is_model = issubclass(type(value), torch.nn.Module)
            return libraries.tidy_model(value, reduced) if is_model else reduced
        except (MemoryError, RecursionError):
            raise
        except Exception as error:
            return self.refuse(value, error)

    def reduce_definition(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        return reduced if reduced is NotImplemented else reducers.reduce_wrapper(value) or reduced

    def refuse(self, value: Any, error: Exception) -> Any:
        raise _Refusal(value, error)

    def reduce_instance(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            # cloudpickle may drop the file name, which is how a traceback finds its cell.
            self._filenames.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if kind is torch.Tensor:
            return self._tensor(value)
        if kind is torch.UntypedStorage or kind is torch.TypedStorage:
            data = memory.as_bytes(torch_compat.untyped(value))
            return unpacking.storage, (data, getattr(value, "dtype", None))
        if kind is np.memmap and self.shares_files and _is_whole_file(value):
            order = "F" if np.isfortran(value) else "C"
            return kind, (value.filename, value.dtype, value.mode, value.offset, value.shape, order)
        if kind in (np.ndarray, np.memmap) and value.nbytes and not value.dtype.hasobject:
            return unpacking.window, (self._view(value),)
        if (inner := self.unwrapped(value)) is not value:
            return wrappers.reduce_to(inner)
        if reduced := reducers.reduce_instance(value) or libraries.reduce(value, self.ranks):
            return reduced
        reducer = self.dispatch_table.get(kind) or copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        is_on_device = issubclass(kind, torch.Tensor) and not (value.is_cpu or value.is_meta)
        return _relocated(reduced) if is_on_device else reduced

    def unwrapped(self, value: Any) -> Any:
        return wrappers.plain(value)

    def _tensor(self, tensor: torch.Tensor) -> Any:
        unusual = tensor.is_quantized or tensor.is_nested or tensor.is_meta
        if unusual or tensor.layout is not torch.strided:
            return NotImplemented  # torch takes these apart into plain tensors and storages
        data = tensor.detach().resolve_conj().resolve_neg()
        if data.device.type not in ADDRESSED:
            data = data.cpu()  # the others have no addresses
        wants_gradient = tensor.requires_grad and tensor.is_leaf
        if not data.numel():
            return unpacking.empty, (tuple(data.shape), data.dtype, wants_gradient)
        made = unpacking.window, (self._view(data), wants_gradient)
        # `Tensor.__setstate__` is for an old format, and takes no dict.
        return *made, vars(tensor) or None, None, None, unpacking.set_attributes

    def _view(self, view: Any) -> int:
        self._views.append(view)
        return len(self._views) - 1


@dataclass(frozen=True)
class _Device:
    """Unpacks as the device to which the data of this kind of device goes."""

    type: str

    def __reduce__(self) -> Any:
        return unpacking.device, (self.type,)


def _relocated(recipe: Any) -> Any:
    """A tensor subclass's recipe, in which the device that it names follows its data."""
    if type(recipe) is torch.device and recipe.type != "meta":
        return _Device(recipe.type)
    if type(recipe) is dict:
        return {name: _relocated(part) for name, part in recipe.items()}
    return type(recipe)(map(_relocated, recipe)) if type(recipe) in (tuple, list) else recipe


def _is_whole_file(array: Any) -> bool:
    mapped = isinstance(array.base, mmap.mmap) and array.mode in ("r", "r+")
    return bool(mapped and array.filename and os.path.exists(array.filename))


def _too_large(labels: list[str], error: MemoryError) -> TransferError:
    return TransferError(
        f"There is not enough memory to send {', '.join(labels)}: {error or 'none is left'}. "
        "Keep the data in a file, and have each rank read the part that it needs."
    )


class ToRanks(Packer):
    """Packs the kernel's values. Functions of `namespace` will live in the rank's `__main__`."""

    def __init__(self, namespace: dict[str, Any], shared: SharedObjects, ranks: int) -> None:
        super().__init__()
        self.namespace, self.shared, self.ranks = namespace, shared, ranks
        self.shares_files = shared.shares_files
        self.introduced: dict[int, Any] = {}
        self.used: dict[str, Any] = {}
        """The variables of `namespace` that the packed functions use."""

    def introduce(self, value: Any) -> None:
        """Add `value` to the `SharedObjects` of both sides."""
        self.introduced[id(value)] = value

    def finish(self) -> Payload:
        entries = {self.shared.enter(value): value for value in self.introduced.values()}
        self.dump(entries)  # only references, since the pickler remembers what it has packed
        return super().finish()

    def reduce_definition(self, value: Any) -> Any:
        if type(value) is FunctionType and value.__globals__ is self.namespace:
            self.introduce(value)
            return self._cells_function(value)
        reduced = super().reduce_definition(value)
        # Otherwise the rank can import it, or make it again.
        if reduced is not NotImplemented and len(reduced) >= 3:
            self.introduce(value)
        return reduced

    def _cells_function(self, function: FunctionType) -> Any:
        reduced = super().reduce_definition(functions.with_blank_globals(function))
        make, (code, _, *rest), (state, slots), *tail = reduced
        used = {name: self.namespace[name] for name in slots["__globals__"]}
        reached = functions.submodules(used.values(), functions.names_in(code))
        slots["_cloudpickle_submodules"] += [sys.modules[name] for name in reached]
        self.used.update(used)
        slots["__globals__"] = self.globals_to_pack(used)
        return make, (code, _RankNamespace(), *rest), (state, slots), *tail

    def globals_to_pack(self, used: dict[str, Any]) -> dict[str, Any]:
        return used

    def unwrapped(self, value: Any) -> Any:
        # What the user compiled is meant to run compiled.
        keep = not wrappers.is_prepared(value) and type(value) is not DistributedDataParallel
        return value if keep else wrappers.plain(value)


class _RankNamespace:
    def __reduce__(self) -> Any:
        return unpacking.namespace, ()


class ToKernel(Packer):
    """Packs a rank's values, with a placeholder for each part that cannot be pickled.

    Args:
        known: The tokens that the reader is sure to have, if it may not be the kernel that sent
            them. The other classes and functions then go along as the payload's `definitions`.
    """

    def __init__(self, shared: SharedObjects, known: Collection[int] | None = None) -> None:
        super().__init__()
        self._shared, self._known = shared, known
        self.shares_files = shared.shares_files
        self._roots: Mapping[str, Any] = {}
        self._unknown: dict[int, Any] = {}
        self._definitions: Payload | None = None

    def add(self, label: str, value: Any) -> None:
        self._roots = {label: value}
        super().add(label, value)
        # Not in `finish`, since a function may use a sharded model, which takes every rank.
        if self._unknown:
            readers = SharedObjects()
            for token in filter(self._shared.__contains__, self._known or ()):
                readers.add(token, self._shared[token])
            packer = ToKernel(readers)
            packer.add("definitions", self._unknown)
            self._definitions = packer.finish()

    def finish(self) -> Payload:
        tokens = frozenset(self._unknown)
        return replace(super().finish(), definitions=self._definitions, tokens=tokens)

    def add_variables(self, values: Mapping[str, Any]) -> None:
        """Pack one dict, whose parts errors will call by their keys."""
        self._roots = values
        super().add(", ".join(values), values)

    def reduce_definition(self, value: Any) -> Any:
        # By value, it would rebind the methods of the kernel's own class to a copy of its globals.
        if (token := self._shared.token(value)) is None:
            return super().reduce_definition(value)
        if self._known is not None and token not in self._known:
            self._unknown[token] = value
        return unpacking.held, (token,)

    def reduce_instance(self, value: Any) -> Any:
        return wrappers.custom_reduction(value) or super().reduce_instance(value)

    def unwrapped(self, value: Any) -> Any:
        sharding = sys.modules.get("torch.distributed.tensor")
        if sharding is not None and issubclass(type(value), sharding.DTensor):
            whole = value.detach().full_tensor().cpu()
            is_parameter = isinstance(value, torch.nn.Parameter)
            return torch.nn.Parameter(whole, value.requires_grad) if is_parameter else whole
        return wrappers.plain(value)

    def refuse(self, value: Any, error: Exception) -> Any:
        path = paths.path_to(value, self._roots)
        if echoes.is_echo(error):  # A model with placeholders for weights would be of no use.
            raise TransferError(f"`{path}` has parts on other ranks, which cannot be reached now.")
        return LeftBehind(path, type(value).__name__, str(error)).__reduce__()
