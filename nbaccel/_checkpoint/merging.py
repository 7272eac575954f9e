"""Turns a model's shards in a checkpoint into one file of weights."""

import os
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nbaccel._checkpoint import export, reader, store
from nbaccel._checkpoint.ranks import Ranks
from nbaccel._runtime.topology import Topology
from nbaccel._strategies import registry
from nbaccel.errors import CheckpointError, ConfigError

_MODEL_FOLDER = re.compile(r"pytorch_model_fsdp_(\d+)")


def merge_fsdp_weights(
    checkpoint_dir: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    safe_serialization: bool = True,
    remove_checkpoint_dir: bool = False,
) -> None:
    """Write the whole weights of a model in a checkpoint. It needs no model, and no other rank.

    Where there are ranks, every rank must call it. Rank 0 does the work in the CPU's memory.

    Args:
        checkpoint_dir: A folder that `save_state` wrote, or `folder/pytorch_model_fsdp_N` for its
            model N, as Accelerate names it. Accelerate's own sharded models are read too. Those
            are pickles, so you must trust them.
        output_path: The folder for the file, which is made if need be.
        safe_serialization: Write `model.safetensors`, not `pytorch_model.bin`.
        remove_checkpoint_dir: Delete `checkpoint_dir` afterwards, with all that it holds.

    Raises:
        CheckpointError: There is no such model, or the checkpoint is damaged.
    """
    source, target = Path(checkpoint_dir).expanduser(), Path(output_path).expanduser()

    def merge() -> None:
        if remove_checkpoint_dir and target.resolve().is_relative_to(source.resolve()):
            raise ConfigError(f"remove_checkpoint_dir=True would delete the result in {target}.")
        weights = _weights(source)
        if remove_checkpoint_dir and not source.exists():
            raise ConfigError(
                f"remove_checkpoint_dir=True cannot delete one model from {source.parent}, whose "
                "files also hold the rest of the checkpoint. Leave it out, and delete that folder."
            )
        target.mkdir(parents=True, exist_ok=True)
        name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
        export.save(weights, target / name, safe=safe_serialization)
        if remove_checkpoint_dir:
            shutil.rmtree(source)

    communicator = registry.communicator()
    ranks = Ranks(communicator.topology, partial(communicator.exchange, "merge_fsdp_weights()"))
    ranks.together(merge if ranks.writes else lambda: None)


def _weights(source: Path) -> Any:
    if (source / ".metadata").is_file():
        return _from_torch_shards(source)
    named = _MODEL_FOLDER.fullmatch(source.name)
    folder, number = (source.parent, int(named[1])) if named else (source, 0)
    if not store.has_checkpoint(folder):
        inner = min(source.glob("pytorch_model_fsdp_*"), default=None)
        hint = f" Did you mean {inner}?" if inner else ""
        raise CheckpointError(f"{source} is neither a checkpoint nor a sharded model.{hint}")
    reader.verify(folder, Ranks(Topology(), lambda value: [value]))
    saved = reader.NativeCheckpoint(folder, torch.device("cpu"))
    if f"model/{number}" not in saved:
        raise CheckpointError(f"{folder} holds no model {number}.")
    if not named and "model/1" in saved:
        raise CheckpointError(
            f"{folder} holds several models. Name one, as in {folder / 'pytorch_model_fsdp_0'}."
        )
    return saved.get(f"model/{number}")


def _from_torch_shards(source: Path) -> Any:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    # Beside the shards, since the system's temporary folder may be small.
    beside = source.parent if os.access(source.parent, os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=beside) as folder:
        dcp_to_torch_save(source, file := Path(folder, "whole.pt"))
        state = torch.load(file, "cpu", weights_only=True)
    return state["model"] if state.keys() == {"model"} else state
