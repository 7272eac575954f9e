"""Pairs a model's weights with a checkpoint's tensors, before any of them is changed."""

import re
import warnings
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from nbaccel._bigmodel.reader import Checkpoint
from nbaccel._bigmodel.weights import Weight, declared
from nbaccel._display.columns import listed
from nbaccel.errors import ConfigError


def match(
    model: nn.Module, weights: list[Weight], checkpoint: Checkpoint, *, strict: bool
) -> dict[str, Weight]:
    """The weight that each key is loaded into, in the checkpoint's order."""
    by_name = {name: weight for weight in weights for name in weight.names}
    keys: dict[Weight, list[str]] = {}
    unexpected = []
    for key, name in _renamed(model, by_name, checkpoint):
        weight = by_name.get(name)
        if weight is not None and (weight.is_saved or weight.tensor.is_meta):
            keys.setdefault(weight, []).append(key)
        elif weight is None:
            unexpected.append(key)
    unexpected = _unless_excused(unexpected, declared(model, "_keys_to_ignore_on_load_unexpected"))

    absent = [weight for weight in weights if weight not in keys]
    _require_present(model, absent, unexpected, checkpoint)
    require_values(model, absent)
    _require_shapes(keys, checkpoint)
    _require_ties(keys, checkpoint)
    if unexpected:
        message = (
            f"{checkpoint.path} holds weights that {type(model).__name__} has no place for: "
            f"{listed(unexpected)}. Was it saved from a larger model, or one with another head?"
        )
        if strict:
            raise ConfigError(message)
        warnings.warn(message, stacklevel=4)
    return {found[0]: weight for weight, found in keys.items()}


def require_values(model: nn.Module, weights: list[Weight]) -> None:
    """Refuse a model in which any of `weights`, or a plain attribute, would stay empty."""
    empty = [weight for weight in weights if weight.tensor.is_meta]
    if saved := [weight.name for weight in empty if weight.is_saved]:
        raise ConfigError(
            f"These weights are empty: {listed(saved)}. Load them first, or use "
            "load_checkpoint_and_dispatch."
        )
    if unsaved := [*(weight.name for weight in empty), *_empty_attributes(model)]:
        raise ConfigError(
            f"These tensors are empty, and checkpoints do not hold them: {listed(unsaved)}. Build "
            "the model under init_empty_weights() without include_buffers, which keeps them real."
        )


def _empty_attributes(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        own = [name for name, _ in module.named_parameters(recurse=False)]
        for name, value in vars(module).items():
            # `weight_norm` and the like compute `weight` anew from `weight_g` before each call.
            derived = any(parameter.startswith(f"{name}_") for parameter in own)
            if isinstance(value, Tensor) and value.is_meta and not derived:
                yield f"{path}.{name}".lstrip(".")


def _renamed(
    model: nn.Module, names: Collection[str], keys: Collection[str]
) -> list[tuple[str, str]]:
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    in_model = any(name.startswith(prefix) for name in names)
    in_checkpoint = any(key.startswith(prefix) for key in keys)
    if in_model and not in_checkpoint:
        return [(key, prefix + key if prefix + key in names else key) for key in keys]
    if in_checkpoint and not in_model:
        return [(key, key.removeprefix(prefix)) for key in keys]
    return [(key, key) for key in keys]


def _unless_excused(names: list[str], patterns: set[str]) -> list[str]:
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _require_present(
    model: nn.Module, absent: list[Weight], unexpected: list[str], checkpoint: Checkpoint
) -> None:
    # torch itself accepts checkpoints from before batch norm counted its batches.
    optional = declared(model, "_keys_to_ignore_on_load_missing") | {r"\bnum_batches_tracked$"}
    missing = [
        weight.name
        for weight in absent
        if weight.is_saved and (weight.tensor.is_meta or _unless_excused([weight.name], optional))
    ]
    if not missing:
        return
    cause = (
        f"It does hold {listed(unexpected)}, which the model lacks. Was it saved from another "
        "architecture, or from inside a wrapper that adds to the names, such as DDP?"
        if unexpected
        else "Is it one shard of several, or from a smaller model or one without this head?"
    )
    raise ConfigError(
        f"{checkpoint.path} is missing weights that {type(model).__name__} needs: "
        f"{listed(missing)}. {cause}"
    )


def _require_shapes(keys: dict[Weight, list[str]], checkpoint: Checkpoint) -> None:
    pairs = [(key, weight, checkpoint[key]) for weight, found in keys.items() for key in found]
    misshapen = [
        f"{key} is {info.shape} there and {weight.shape} in the model"
        for key, weight, info in pairs
        if info.shape != weight.shape
    ]
    if misshapen:
        raise ConfigError(
            f"{checkpoint.path} has weights of the wrong shape: {listed(misshapen, '; ')}. "
            "Was the model built from the config that belongs to this checkpoint?"
        )
    for key, weight, info in pairs:
        is_whole = not (info.dtype.is_floating_point or info.dtype.is_complex)
        if is_whole and weight.is_parameter and weight.tensor.is_floating_point():
            raise ConfigError(
                f"{key} is {info.dtype} in {checkpoint.path} and {weight.tensor.dtype} in the "
                "model. A checkpoint that is already quantised needs the library that wrote it."
            )


def _require_ties(keys: dict[Weight, list[str]], checkpoint: Checkpoint) -> None:
    for first, *others in keys.values():
        for other in others:
            if not torch.equal(checkpoint.tensor(first), checkpoint.tensor(other)):
                raise ConfigError(
                    f"{first} and {other} are tied in the model, but differ in {checkpoint.path}. "
                    "Build the model without the tie (in transformers, tie_word_embeddings=False)."
                )
