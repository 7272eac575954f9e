"""Reads a folder that Hugging Face Accelerate's `save_state` wrote."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbaccel._bigmodel.shards import open_shard
from nbaccel._checkpoint import store
from nbaccel._checkpoint.decode import OPT_IN
from nbaccel._strategies.shards import Stored
from nbaccel.errors import CheckpointError, ConfigError

_FILES = {
    "model": ("model{}.safetensors", "pytorch_model{}.bin", "pytorch_model_fsdp{}.bin"),
    "optimizer": ("optimizer{}.bin",),
    "scheduler": ("scheduler{}.bin",),
}
# Its file of random states holds a NumPy array, which torch does not admit unless told to.
_NUMPY: list[Any] = [np.ndarray, np.dtype, type(np.dtype(np.uint32)), np.zeros(0).__reduce__()[0]]


def recognises(folder: Path) -> bool:
    """Whether Accelerate finished a save here: it writes the random states after the rest."""
    return any(folder.glob("random_states_*.pkl"))


class AccelerateCheckpoint:
    """Its files, as our sections. It has no checksums, and no position of the loaders."""

    def __init__(self, folder: Path, device: torch.device, *, trusted: bool = False) -> None:
        if any(folder.glob("pytorch_model_fsdp_0/*.distcp")) or (folder / "latest").is_file():
            raise CheckpointError(
                f"{folder} is a sharded checkpoint of Accelerate's (FSDP or DeepSpeed), which "
                "nbaccel does not read. Load it with Accelerate, and save it whole."
            )
        self._folder, self._device, self._trusted = folder, device, trusted
        self.world_size = len(list(folder.glob("random_states_*.pkl")))
        self.is_mains_alone = self.world_size == 1

    def __contains__(self, section: str) -> bool:
        return self._file(section) is not None

    def get(self, section: str, rank: int = 0, *, lazy_at: int = -1) -> Any:
        path = self._file(section, rank) or self._file(section)
        assert path is not None
        value = self._read(path)
        return self._random(value) if section == "random" else _defer(value, lazy_at)

    def _file(self, section: str, rank: int = 0) -> Path | None:
        kind, _, number = section.partition("/")
        names = {
            "object": [f"custom_checkpoint_{number}.pkl"],
            "scaler": ["scaler.pt"],
            "random": [f"random_states_{rank}.pkl"],
        }.get(kind) or [
            n.format(f"_{number}" if number != "0" else "") for n in _FILES.get(kind, ())
        ]
        return next((path for name in names if (path := self._folder / name).is_file()), None)

    def _read(self, path: Path) -> Any:
        try:
            if path.suffix == ".safetensors":
                shard = open_shard(path)
                return {name: shard.mapped(name) for name in shard.infos}
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise store.damaged(path, f"has changed since it was written, in {member}")
            with torch.serialization.safe_globals(_NUMPY):
                return torch.load(path, "cpu", weights_only=not self._trusted)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            what = f"a {found[1]}" if found else "Python objects"
            raise CheckpointError(f"{path} holds {what} as a pickle. {OPT_IN}") from error
        except (ConfigError, zipfile.BadZipFile) as error:
            raise store.damaged(path, f"cannot be read ({error})") from error

    def _random(self, theirs: dict[str, Any]) -> dict[str, Any]:
        ours = {
            "python": theirs["random_state"],
            "numpy": theirs["numpy_random_seed"],
            "torch": theirs["torch_manual_seed"],
        }
        # One state for each device of the machine, or one alone.
        states = theirs.get(f"torch_{self._device.type}_manual_seed", [])
        states, index = (
            ([states], 0) if isinstance(states, Tensor) else (states, self._device.index)
        )
        if (index or 0) < len(states):
            ours["device"] = {"type": self._device.type, "state": states[index or 0]}
        return ours


def _defer(value: Any, depth: int) -> Any:
    if depth == 0 and type(value) is Tensor and not (value.is_sparse or value.is_quantized):
        return Stored.of(value)
    if depth > 0 and isinstance(value, dict):
        value.update({key: _defer(item, depth - 1) for key, item in value.items()})
    return value
