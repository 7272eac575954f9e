"""A tensor that seems to be on its device, and is fetched for each operation that reads it.

It works wherever a model uses the weight, even outside the module that owns it. Autograd saves the
stand-in and not the values, so a backward pass needs no more room for weights than a forward pass.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nbaccel._bigmodel.offload_storage import BackingStore
from nbaccel._runtime import nested, torch_compat
from nbaccel.errors import ConfigError

_aten = torch.ops.aten
_DEFERRED_VIEWS = {
    _aten.alias.default,
    _aten.detach.default,
    _aten.expand.default,
    _aten.permute.default,
    _aten.select.int,
    _aten.slice.Tensor,
    _aten.squeeze.dim,
    _aten.t.default,
    _aten.transpose.int,
    _aten.unsqueeze.default,
    _aten.view.default,
}


class StreamedTensor(Tensor):
    """An offloaded weight, or a view of one. It cannot be changed."""

    weight_name: str
    backing: BackingStore
    _fetch: Callable[[], Tensor]
    _outline: Tensor

    __torch_function__ = torch_compat.no_torch_function

    @staticmethod
    def __new__(
        cls: type["StreamedTensor"],
        name: str,
        backing: BackingStore,
        fetch: Callable[[], Tensor],
        outline: Tensor,
        device: torch.device,
    ) -> "StreamedTensor":
        """`outline` is a meta tensor that says how this one lies within what `fetch` gives."""
        self: StreamedTensor = torch_compat.wrapper_subclass(
            cls,
            outline.shape,
            strides=outline.stride(),
            storage_offset=outline.storage_offset(),
            dtype=outline.dtype,
            device=device,
        )
        self.weight_name, self.backing, self._fetch, self._outline = name, backing, fetch, outline
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DEFERRED_VIEWS:
            base = args[0]
            outline = func(base._outline, *args[1:], **kwargs)
            with torch.inference_mode(base.is_inference()):
                return cls(base.weight_name, base.backing, base._fetch, outline, base.device)
        for written in _written(func, args, kwargs):
            if isinstance(written, cls):
                raise ConfigError(
                    f"{written.weight_name} is offloaded, so it cannot be changed. Freeze it, or "
                    "give the model enough memory for it to be resident."
                )

        def real(value: Any) -> Any:
            if not isinstance(value, cls):
                return value
            # What was fetched is released with its block, so no view of it may get out.
            return value._values().clone() if func.is_view else value._values()

        return func(*nested.apply(real, args), **nested.apply(real, kwargs))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # This is how `model.float()` and `model.to` convert a parameter.
        if getattr(value, "_fetch", None) is not self._fetch:
            raise ConfigError(
                f"{self.weight_name} is offloaded, so it cannot be converted or replaced. Pass "
                "dtype= when you load the model, and move it with dispatch_model."
            )

    def _values(self) -> Tensor:
        whole = self._fetch()
        if (whole.shape, whole.stride()) == (self.shape, self.stride()):
            return whole
        offset = whole.storage_offset() + self.storage_offset()
        return whole.as_strided(self.shape, self.stride(), offset)

    def _resident(self, device: torch.device | str) -> Tensor:
        values = self._values().to(device, copy=True)
        return (
            nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        )

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().clone().numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._resident(self.device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._resident("cpu").__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        place = "disk" if self.backing.on_disk else "cpu"
        return (
            f"StreamedTensor(size={tuple(self.shape)}, dtype={self.dtype}, "
            f"device='{self.device}', offloaded_to='{place}')"
        )


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Any]:
    if (schema := torch_compat.schema(func)).is_mutable:
        for position, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                yield from nested.leaves(value)


def show_stored_values(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A state dict hook: writers need real memory, so they get the offloaded values."""
    for name, _tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
        value = state.get(prefix + name)
        if isinstance(value, StreamedTensor) and not isinstance(value, nn.Parameter):
            state[prefix + name] = value.backing.read()
