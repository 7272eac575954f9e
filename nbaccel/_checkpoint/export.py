"""Writes weights in the layout that `from_pretrained` and other libraries open."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from nbaccel._bigmodel.sizes import parse_size
from nbaccel._checkpoint import store, tensorfile
from nbaccel._checkpoint.encode import identity
from nbaccel._strategies.shards import is_sharded
from nbaccel.errors import CheckpointError, ConfigError


def save(obj: Any, target: str | os.PathLike[str] | BinaryIO, *, safe: bool) -> None:
    """Write `obj`. A file that is replaced stays whole until the new one is."""
    if isinstance(obj, Mapping) and (key := next((k for k in obj if is_sharded(obj[k])), None)):
        raise CheckpointError(
            f"{key} is sharded, so this rank has only a part of it. Call "
            "accelerator.get_state_dict(model) on every rank, and save what that returns."
        )
    obj = _distinct(obj) if safe else obj
    if not isinstance(target, str | os.PathLike):
        _dump(obj, target, safe)
    elif os.path.exists(target) and not os.path.isfile(target):
        with open(target, "wb") as file:  # A pipe or a device must not be renamed over.
            _dump(obj, file, safe)
    else:
        with _drafts() as draft, draft(Path(os.path.realpath(target))) as file:
            _dump(obj, file, safe)


def plan(state: Mapping[str, Any], limit: int | str, *, safe: bool) -> list[dict[str, Any]]:
    """`state` cut into the contents of files of at most `limit` bytes."""
    if not (most := parse_size(limit, "max_shard_size")):
        raise ConfigError(f"max_shard_size={limit!r} leaves no room for any weights.")
    state = _distinct(state) if safe else state
    runs = tensorfile.split({key: _size(value) for key, value in state.items()}, most)
    return [{key: state[key] for key in keys} for keys in runs or [[]]]


def write_weights(
    folder: Path, files: list[dict[str, Any]], values: Iterator[Any], *, safe: bool
) -> None:
    """Write the `files` of a plan, drawing their whole `values` one file at a time."""
    stem, suffix = ("model", ".safetensors") if safe else ("pytorch_model", ".bin")
    single, index = folder / f"{stem}{suffix}", folder / f"{stem}{suffix}.index.json"
    names = [f"{stem}-{n + 1:05d}-of-{len(files):05d}{suffix}" for n in range(len(files))]
    names = names if len(files) > 1 else [single.name]
    stale = {single.name, index.name, *_shards_listed(index)}.difference(names)
    folder.mkdir(parents=True, exist_ok=True)
    with _drafts() as draft:
        for name, content in zip(names, files, strict=True):
            with draft(folder / name) as file:
                _dump({key: next(values) for key in content}, file, safe)
        if len(files) > 1:
            total = sum(_size(value) for content in files for value in content.values())
            file_of = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
            with draft(index) as file:
                body = {"metadata": {"total_size": total}, "weight_map": file_of}
                file.write(json.dumps(body, indent=2).encode())
            stale.remove(index.name)
    # A loader would prefer last time's single file to this time's index.
    for name in stale:
        (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _drafts() -> Iterator[Callable[[Path], BinaryIO]]:
    """Opens files under other names, and renames them all once all are written."""
    drafts: dict[Path, Path] = {}

    def open_draft(path: Path) -> BinaryIO:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"Cannot write {path}: there is no folder {path.parent}.")
        drafts[path] = path.with_name(f".nbaccel-{store.new_token()}.tmp")
        return open(drafts[path], "xb")

    try:
        yield open_draft
        for path, draft in drafts.items():
            os.replace(draft, path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _dump(obj: Any, file: BinaryIO, safe: bool) -> None:
    if safe:
        file.writelines(tensorfile.chunks(obj, portable=False))
    else:
        torch.save(obj, file)


def _distinct(state: Any) -> dict[str, Any]:
    """The first key of each tied weight, which is what Hugging Face's loaders expect."""
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"safetensors holds a dict of tensors, not a {type(state).__name__}. "
            "Pass safe_serialization=False."
        )
    first: dict[object, str] = {}
    for key, value in state.items():
        dense = isinstance(value, Tensor) and value.layout is torch.strided
        if not (dense or is_sharded(value)) or not tensorfile.is_exportable(value.dtype):
            kind = f"{value.layout} tensor of {value.dtype}" if isinstance(value, Tensor) else None
            raise CheckpointError(
                f"safetensors cannot hold {key}, which is a {kind or type(value).__name__}. "
                "Pass safe_serialization=False."
            )
        first.setdefault(identity(value), key)
    return {key: state[key] for key in first.values()}


def _size(value: Any) -> int:
    if isinstance(value, Tensor) or is_sharded(value):
        return int(math.prod(value.shape) * value.dtype.itemsize)
    return 0


def _shards_listed(index: Path) -> list[str]:
    try:
        listed = json.loads(index.read_bytes())["weight_map"].values()
        return [name for name in listed if re.fullmatch(r"\w+-\d{5}-of-\d{5}\.\w+", name)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []
