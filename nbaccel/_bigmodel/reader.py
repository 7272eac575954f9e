"""Finds a checkpoint's files, and reads its tensors one at a time."""

import json
import os
from pathlib import Path, PurePosixPath, PureWindowsPath

from torch import Tensor

from nbaccel._bigmodel.shards import Shard, TensorInfo, open_shard
from nbaccel.errors import ConfigError

# In order of preference. A folder from a trainer also holds files such as `optimizer.bin`.
_IN_A_FOLDER = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.safetensors.index.json",
    "*.index.json",
    "*.safetensors",
    "*.pth",
    "*.pt",
    "*.bin",
)


class Checkpoint(dict[str, TensorInfo]):
    """The shape and dtype of each tensor in a file, an index or a folder, in file order.

    Opening it checks that every file is whole, and keeps no weights in memory.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        file = _in_folder(self.path) if self.path.is_dir() else self.path
        if not file.is_file():
            raise FileNotFoundError(
                f"There is no checkpoint at {file}. For a model on the hub, pass the folder "
                "that `huggingface_hub.snapshot_download` returns."
            )
        if file.suffix == ".json":
            self._shards = _open_index(file)
        else:
            shard = open_shard(file)
            self._shards = dict.fromkeys(shard.infos, shard)
        super().__init__({name: shard.infos[name] for name, shard in self._shards.items()})
        self._reading: Shard | None = None

    def tensor(self, name: str) -> Tensor:
        """One tensor on the CPU, memory-mapped where the format allows. Copy it to keep it."""
        shard = self._shards[name]
        if self._reading is not None and self._reading is not shard:
            self._reading.release()
        self._reading = shard
        return shard.tensor(name)

    def shard(self, name: str) -> Shard:
        return self._shards[name]


def _in_folder(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise ConfigError(
                f"{folder} holds {found[0].name} and {found[1].name}, and no index that joins "
                "them. Pass the file that you mean. If they are shards, their index is missing."
            )
        if found:
            return found[0]
    raise FileNotFoundError(
        f"{folder} holds no checkpoint: no .safetensors, .bin, .pth or .index.json file."
    )


def _open_index(index: Path) -> dict[str, Shard]:
    names_by_file: dict[str, list[str]] = {}
    for name, file in _weight_map(index).items():
        names_by_file.setdefault(file, []).append(name)
    paths = {file: _beside(index, file) for file in sorted(names_by_file)}
    shards = {}
    for file, path in paths.items():
        shard = open_shard(path)
        for name in names_by_file[file]:
            if name not in shard.infos:
                raise ConfigError(
                    f"{index} says that {name} is in {file}, but it is not. "
                    "Are the index and the shards from different saves?"
                )
            shards[name] = shard
    return shards


def _weight_map(index: Path) -> dict[str, str]:
    try:
        content = json.loads(index.read_bytes())
    except ValueError as error:
        raise ConfigError(f"{index} is truncated, or is not JSON: {error}.") from error
    weight_map = content.get("weight_map", content) if isinstance(content, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise ConfigError(f"{index} is not an index: it has no `weight_map` of names to files.")
    return weight_map


def _beside(index: Path, file: str) -> Path:
    # The name is judged, not where it resolves: in the hub's cache every file is a link that
    # leads out of its folder. A linked subfolder has no such excuse.
    path = index.parent / file
    spellings = (PurePosixPath(file), PureWindowsPath(file))
    if any(spelling.anchor or ".." in spelling.parts for spelling in spellings) or (
        not path.parent.resolve().is_relative_to(index.parent.resolve())
    ):
        raise ConfigError(f"{index} points outside its folder, to {file!r}.")
    if not path.is_file():
        raise FileNotFoundError(f"{index} lists {file}, which is missing. Is the download whole?")
    return path
