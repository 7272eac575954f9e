"""Gives each weight of a model its values, resident or offloaded as its target says."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from nbaccel._bigmodel import hooking, offload_storage
from nbaccel._bigmodel.fetching import Announce, Fetcher, page_in
from nbaccel._bigmodel.layout import CPU, Target
from nbaccel._bigmodel.offload_storage import BackingStore
from nbaccel._bigmodel.streaming import StreamedTensor, show_stored_values
from nbaccel._bigmodel.weights import Weight
from nbaccel.errors import ConfigError

Folder = str | os.PathLike[str]

_mapped = WeakIdKeyDictionary()
"""The backing store and address of each ordinary tensor whose memory is a mapped file."""


def backing_of(tensor: Tensor) -> BackingStore | None:
    """Where `tensor` is offloaded to, if it is."""
    if isinstance(tensor, StreamedTensor):
        return tensor.backing
    if is_composite(tensor):
        return next(filter(None, map(backing_of, parts_of(tensor).values())), None)
    backing, address = _mapped.get(tensor, (None, None))
    return backing if backing and address == tensor.data_ptr() else None


def is_composite(tensor: Tensor) -> bool:
    """Whether `tensor` is made of others, as a quantised weight is."""
    return hasattr(tensor, "__tensor_flatten__")


class Installer:
    """Fills one model. Call `finish` once every weight has been given."""

    def __init__(self, model: nn.Module, targets: Mapping[Weight, Target], folder: Folder | None):
        self._model, self._targets, self._folder = model, targets, folder
        offloaded = (target.device for target in targets.values() if target.offload)
        self._fetcher = Fetcher(next(offloaded, CPU))
        self._announced: dict[nn.Module, str] = {}

    def require_folder(self, weight: Weight, reason: str, argument: str) -> None:
        """Refuse early, if `weight` would have to be written and there is nowhere to put it."""
        if self._targets[weight].offload == "disk" and self._folder is None:
            raise ConfigError(
                f"{weight.name} goes to the disk and has to be written there, because {reason}. "
                f"Pass a folder as {argument}."
            )

    def install(
        self, weight: Weight, backing: BackingStore, dtype: torch.dtype, *, copy: bool
    ) -> None:
        """Fill `weight` from `backing`. With `copy`, a resident weight shares no memory with it."""
        old = weight.tensor
        outline = torch.empty_like(old, dtype=dtype, device="meta", requires_grad=False)
        value, backing = self._settle(weight, backing, outline, copy)
        weight.assign(value)
        _note(weight.tensor, backing)

    def install_tensor(self, weight: Weight, tensor: Tensor) -> None:
        """Fill `weight` from a tensor that the model may keep, which may itself be offloaded."""
        if not is_composite(tensor):
            self.install(weight, _source(tensor), weight.tensor.dtype, copy=False)
            return
        settled = {
            name: self._settle(weight, _source(part), torch.empty_like(part, device="meta"), False)
            for name, part in parts_of(tensor).items()
        }
        weight.assign(_assembled(tensor, {name: part for name, (part, _) in settled.items()}))
        for name, part in parts_of(weight.tensor).items():
            _note(part, settled[name][1])

    def finish(self) -> None:
        self._fetcher.expect([weight.slots[0].block for weight in self._targets])
        hooking.clear(self._model, "offload")
        for module, block in self._announced.items():
            hook = module.register_forward_pre_hook(Announce(self._fetcher, block))
            hooking.keep(module, "offload", hook)
        streamed = (w for w in self._targets if isinstance(w.tensor, StreamedTensor))
        for module in {slot.module for weight in streamed for slot in weight.slots}:
            hook = module.register_state_dict_post_hook(show_stored_values)
            hooking.keep(module, "offload", hook)

    def _settle(
        self, weight: Weight, backing: BackingStore, outline: Tensor, copy: bool
    ) -> tuple[Tensor, BackingStore]:
        target, block = self._targets[weight], weight.slots[0].block
        copy = copy or backing.on_disk
        if target.offload is None:
            value = _shaped(backing.read(), outline, target.device, copy)
            return value, offload_storage.holding(value)
        if target.offload == "cpu":
            backing = offload_storage.holding(_shaped(backing.read(), outline, CPU, copy))
        elif not backing.on_disk:
            assert self._folder is not None
            backing = offload_storage.spill(backing.read().to(outline.dtype), self._folder)
        if backing.lasting and _is_shaped(value := backing.read(), outline, target.device):
            # The system pages it in and out by itself, so using it costs nothing extra.
            self._fetcher.add(block, partial(page_in, value))
            self._announced.update({slot.module: block for slot in weight.slots})
            return value.detach(), backing
        fetch = self._fetcher.add(block, partial(_fetch, backing.read, outline, target.device))
        return StreamedTensor(weight.name, backing, fetch, outline, target.device), backing


def _fetch(read: Callable[[], Tensor], outline: Tensor, device: torch.device) -> Tensor:
    stored = read()
    value = _shaped(stored, outline, device, copy=False)
    return page_in(value) if value is stored else value


def _shaped(tensor: Tensor, outline: Tensor, device: torch.device, copy: bool) -> Tensor:
    if not copy and _is_shaped(tensor, outline, device):
        return tensor
    return torch.empty_like(outline, device=device).copy_(tensor)


def _is_shaped(tensor: Tensor, outline: Tensor, device: torch.device) -> bool:
    wanted = device, outline.dtype, outline.stride()
    return (tensor.device, tensor.dtype, tensor.stride()) == wanted


def _source(tensor: Tensor) -> BackingStore:
    if isinstance(tensor, StreamedTensor):
        return tensor.backing
    # A mapped tensor is read itself and not through its backing store, as it may have been edited.
    values = tensor.detach()
    return BackingStore(lambda: values, on_disk=backing_of(tensor) is not None)


def _note(tensor: Tensor, backing: BackingStore) -> None:
    if backing.on_disk and not isinstance(tensor, StreamedTensor):
        _mapped[tensor] = (backing, tensor.data_ptr())
    else:
        _mapped.pop(tensor, None)


def parts_of(tensor: Any) -> dict[str, Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def _assembled(like: Any, parts: dict[str, Tensor]) -> Tensor:
    context = like.__tensor_flatten__()[1]
    tensor: Tensor = type(like).__tensor_unflatten__(parts, context, like.shape, like.stride())
    return tensor
