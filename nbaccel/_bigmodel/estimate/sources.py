"""Finds the shapes of a model that is given by a hub name, a folder or a file."""

import os
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbaccel._bigmodel.empty import init_empty_weights
from nbaccel._bigmodel.reader import Checkpoint
from nbaccel.errors import ConfigError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHT_FILES = (".safetensors", ".bin", ".pth", ".pt", ".json")


def find(name: str | os.PathLike[str]) -> nn.Module | Checkpoint:
    """An empty model if `name` has a config that transformers knows, or else its checkpoint."""
    path = Path(name).expanduser()
    if path.is_file():
        return Checkpoint(path)
    if path.is_dir():
        if not (path / "config.json").is_file():
            return Checkpoint(path)
        try:
            return _build(str(path))
        except ConfigError as error:
            try:
                return Checkpoint(path)
            except FileNotFoundError:
                raise error from error.__cause__
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name) or path.suffix in _WEIGHT_FILES:
        raise ConfigError(f"There is no file or folder {path}.")
    return _build(name)


def _build(name: str) -> nn.Module:
    if find_spec("transformers") is None:
        raise ConfigError(f"Reading the config of {name} needs transformers: pip install it.")
    transformers = import_module("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with init_empty_weights():
            return _architecture(transformers, config)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{name} is not a folder or a model on the hub that transformers can build without "
            f"running its code. Pass its safetensors file, or the model itself. ({reason})"
        ) from error


def _architecture(transformers: Any, config: Any) -> nn.Module:
    config.dtype = torch.float32  # Each estimate applies its own precision.
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    model: nn.Module = next(filter(None, named), transformers.AutoModel.from_config)(config)
    return model


def token_batches(model: Any, size: int, length: int) -> tuple[Any, Any]:
    """Sample batches for a transformers model that reads text: to run it, and to train it."""
    if getattr(model, "main_input_name", None) != "input_ids":
        raise ConfigError(
            "A batch size and a sequence length describe the input only of a transformers model "
            "that reads text. In Python, pass a sample: estimate_memory(model, batch)."
        )
    ids = torch.empty(size, length, dtype=torch.long, device="meta")
    inputs = {"input_ids": ids}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = ids
    return inputs, inputs if model.get_output_embeddings() is None else inputs | {"labels": ids}
