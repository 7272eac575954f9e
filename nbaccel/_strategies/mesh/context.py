"""Context parallelism: a rank has a part of each sequence, and for attention all of some heads."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nbaccel._config.mesh_shape import divisors
from nbaccel._runtime import torch_compat
from nbaccel._strategies.mesh import functional, plans
from nbaccel.errors import ConfigError

_attend = nn.functional.scaled_dot_product_attention
_HEADS, _SEQUENCE = -3, -2
_IGNORED = -100


class Sequences:
    """The state of `maybe_context_parallel`."""

    def __init__(self, group: functional.Group) -> None:
        self.group, self._ranks = group, group.size()
        self.wholes: list[tuple[Tensor, int, Tensor]] = []
        """While it is entered: each buffer, the dimension of its sequence, and its whole values."""
        self.is_divided = self._is_in_a_model = False

    @contextmanager
    def divided(
        self, buffers: Sequence[Tensor], dims: Sequence[int], kept: Sequence[Tensor]
    ) -> Iterator[None]:
        self._check(buffers, dims)
        distinct = {id(b): (b, dim, b.data) for b, dim in zip(buffers, dims, strict=True)}
        self.wholes = list(distinct.values())
        try:
            self.show(None, divided=True)
            yield
        finally:
            self.wholes = [each for each in self.wholes if not any(each[0] is k for k in kept)]
            self.show(None, divided=False)
            self.wholes = []

    @contextmanager
    def in_a_model(self) -> Iterator[None]:
        """Around a call of a prepared model. Any other would get its positions wrong unnoticed."""
        before, self._is_in_a_model = self._is_in_a_model, True
        try:
            yield
        finally:
            self._is_in_a_model = before

    def show(self, length: int | None, *, divided: bool) -> None:
        """Set each buffer to its sequence, or to `length` entries from its middle, whole or cut."""
        for buffer, dim, values in self.wholes:
            if length is not None:
                values = values.narrow(dim, (values.shape[dim] - length) // 2, length).contiguous()
            if divided:
                values = values.chunk(self._ranks, dim)[self.group.rank()].contiguous()
            buffer.data = values
        self.is_divided = divided
        # As torch's own context parallelism does. A function mode would slow every other call.
        vars(nn.functional)[_attend.__name__] = self._attention if divided else _attend

    def _check(self, buffers: Sequence[Tensor], dims: Sequence[int]) -> None:
        ranks = self._ranks
        if self.wholes:
            raise ConfigError("maybe_context_parallel() cannot be entered inside itself.")
        if not buffers or len(buffers) != len(dims):
            raise ConfigError(
                "maybe_context_parallel() needs the tensors to divide as `buffers`, and the "
                "dimension of the sequence in each as `buffer_seq_dims`."
            )
        for number, (buffer, dim) in enumerate(zip(buffers, dims, strict=True)):
            is_plain = isinstance(buffer, Tensor) and not buffer.requires_grad
            if not is_plain or dim not in range(-buffer.ndim, buffer.ndim):
                raise ConfigError(
                    f"Buffer {number} must be a tensor that has a dimension {dim} and no gradient."
                )
            if (length := buffer.shape[dim]) % ranks or length < 2 * ranks:
                raise ConfigError(
                    f"cp_size={ranks} cannot divide buffer {number}, whose sequences have {length} "
                    f"entries. Pad them to {max(math.ceil(length / ranks), 2) * ranks}."
                )

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not self._is_in_a_model and torch_compat.graph_task_id() == -1:
            raise ConfigError(
                "Inside maybe_context_parallel(), attention can run only in a call of a model that "
                "prepare() has put on the mesh. Prepare a frozen model in that way too."
            )
        group, ranks = self.group, self._ranks
        heads = query.shape[_HEADS] if query.ndim > 3 else 1
        if heads % ranks:
            raise _too_few_heads(ranks, heads)
        if key.shape[_HEADS] % ranks:  # Several query heads share each.
            copies = math.lcm(key.shape[_HEADS], ranks) // key.shape[_HEADS]
            key, value = (each.repeat_interleave(copies, _HEADS) for each in (key, value))
            kwargs["enable_gqa"] = True
        if attn_mask is not None:
            attn_mask = self._whole_mask(attn_mask, query.shape[_SEQUENCE], key.shape[_SEQUENCE])
        query, key, value = (
            functional.all_to_all(each, _HEADS, _SEQUENCE, group) for each in (query, key, value)
        )
        output = _attend(query, key, value, attn_mask, *args, **kwargs)
        return functional.all_to_all(output, _SEQUENCE, _HEADS, group)

    def _whole_mask(self, mask: Tensor, queries: int, keys: int) -> Tensor:
        ranks, (heads, rows, columns) = self._ranks, (1, 1, *mask.shape)[-3:]
        if heads == 1 and not mask.requires_grad:
            if rows in (1, queries * ranks) and columns == keys * ranks:
                return mask
            if rows == 1 and columns == keys:
                return self.joined(mask)
        raise ConfigError(
            f"Context parallelism cannot use an attention mask of shape {tuple(mask.shape)}. It "
            "takes is_causal=True, a padding mask with one row, or one mask of the whole sequence "
            "for all heads."
        )

    def joined(self, part: Tensor) -> Tensor:
        return functional.joined(part, part.shape[-1] * self._ranks, self.group)


def _too_few_heads(ranks: int, heads: int) -> ConfigError:
    return ConfigError(
        f"cp_size={ranks} does not divide the {heads} attention head(s) that each rank has. "
        f"cp_size can be {' or '.join(map(str, divisors(heads)))}."
    )


def text_model(model: nn.Module) -> Any:
    """The outermost transformers model in `model`, if there is one."""
    return next(
        (
            m
            for m in model.modules()
            if hasattr(type(m), "get_input_embeddings") and hasattr(type(m), "config_class")
        ),
        None,
    )


def check(model: nn.Module, ranks: int, plan: plans.Plan, tp_size: int) -> None:
    """Refuse a transformers model that cannot have its sequences divided."""
    if (inner := text_model(model)) is None:
        return
    config = inner.config
    if (kind := getattr(config, "_attn_implementation", "sdpa")) != "sdpa":
        raise ConfigError(f"Context parallelism needs attn_implementation='sdpa', not {kind!r}.")
    if getattr(config, "is_encoder_decoder", False):
        raise ConfigError("Context parallelism does not support an encoder with a decoder.")
    for attention in filter(plans.head_counts, model.modules()):
        is_divided = any(plan.get(part) == plans.COLWISE for part in attention.modules())
        heads = max(plans.head_counts(attention).values()) // (tp_size if is_divided else 1)
        if heads % ranks:
            raise _too_few_heads(ranks, heads)


class TransformersInputs:
    """Gives a transformers model the positions, mask and labels that it would work out wrongly
    from a part of a sequence, and makes its loss that of the whole.
    """

    def __init__(self, inner: Any, sequences: Sequences) -> None:
        self._sequences, self._config = sequences, inner.config
        self._names = list(inspect.signature(inner.forward).parameters)
        self._is_causal = any(vars(module).get("is_causal") for module in inner.modules())
        self._shifts = self._is_causal and inner.can_generate()
        # peft's wrappers call the `forward` of the model inside, past its hooks.
        forward = inner.forward

        def adapted(*args: Any, **kwargs: Any) -> Any:
            if not sequences.is_divided:
                return forward(*args, **kwargs)
            given = dict(zip(self._names, args, strict=False), **kwargs)
            return self._with_whole_loss(forward(**self._completed(given)), given)

        vars(adapted)["__signature__"] = inspect.signature(forward)
        vars(inner)["forward"] = adapted

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        sequences, group = self._sequences, self._sequences.group
        tokens = next(
            (given[n] for n in ("input_ids", "inputs_embeds") if given.get(n) is not None), None
        )
        if tokens is None:
            raise ConfigError("Context parallelism needs input_ids or inputs_embeds.")
        part = tokens.shape[1]
        start, length = part * group.rank(), part * group.size()
        self._require_full_attention(length)

        def whole(name: str) -> Any:
            value: Any = given.get(name)
            is_part = value is not None and value.ndim == 2 and value.shape[1] == part
            return sequences.joined(value) if is_part else value

        mask, positions = self._mask(whole("attention_mask")), whole("position_ids")
        changes = {"attention_mask": mask}
        if positions is not None and mask is None and bool((positions.diff() != 1).any()):
            raise ConfigError("Context parallelism does not support packed sequences.")
        if "position_ids" in self._names:
            counted = torch.arange(length, device=tokens.device)[None]
            positions = counted if positions is None else positions
            changes["position_ids"] = positions[..., start : start + part]
        if self._shifts and given.get("labels") is not None:
            if (shifted := whole("shift_labels")) is None:
                shifted = nn.functional.pad(whole("labels")[:, 1:], (0, 1), value=_IGNORED)
            changes["shift_labels"] = shifted[:, start : start + part].contiguous()
            count = given.get("num_items_in_batch")
            count = (shifted != _IGNORED).sum() if count is None else count
            changes["num_items_in_batch"] = count / group.size()
        return given | changes

    def _require_full_attention(self, length: int) -> None:
        kinds = set(getattr(self._config, "layer_types", None) or ["unknown"]) - {"full_attention"}
        for name in ("sliding_window", "attention_chunk_size") if kinds else ():
            if (window := getattr(self._config, name, None)) and window <= length:
                raise ConfigError(
                    f"Context parallelism does not support {name}={window} on sequences of "
                    f"{length}, which must be shorter than that."
                )

    def _mask(self, mask: Tensor | None) -> Tensor | None:
        if mask is None or mask.ndim != 2:
            return mask
        if bool(mask.all()):
            return None
        keys = mask.bool()[:, None, None, :]
        return keys.expand(-1, 1, mask.shape[1], -1).tril() if self._is_causal else keys

    def _with_whole_loss(self, output: Any, given: dict[str, Any]) -> Any:
        if not self._shifts or given.get("labels") is None:
            return output
        if isinstance(output, tuple):
            return functional.mean(output[0], self._sequences.group), *output[1:]
        output["loss"] = functional.mean(output["loss"], self._sequences.group)
        return output
