"""Opens a checkpoint, once every byte of it has been checked."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from nbaccel._checkpoint import store
from nbaccel._checkpoint.decode import Decoder, TensorFiles
from nbaccel._checkpoint.ranks import Ranks


def finish_save(folder: Path, ranks: Ranks) -> str:
    """Do what a save killed just after its commit left undone, and return its token."""
    token = store.read_manifest(folder).token
    if ranks.writes:
        store.publish_hook_files(folder, token)
    return token


def verify(folder: Path, ranks: Ranks) -> None:
    """Check this rank's share of the files."""
    manifest = store.read_manifest(folder)
    store.verify(folder, ranks.share_of([*manifest.files.items(), *manifest.hook_files.items()]))


class NativeCheckpoint:
    """A checkpoint that nbaccel wrote."""

    def __init__(self, folder: Path, device: torch.device, *, trusted: bool = False) -> None:
        self._path = folder / store.name_for(store.read_manifest(folder).token, "state.json")
        self._files, self._device, self._trusted = TensorFiles(folder), device, trusted
        state = json.loads(self._path.read_bytes())
        self._ranks, self._blocks = state["ranks"], state["blocks"]
        self.world_size = len(self._ranks)
        self.is_mains_alone = bool(state.get("absent_ranks"))

    def __contains__(self, section: str) -> bool:
        return section in self._ranks[0]["sections"]

    def get(self, section: str, rank: int = 0, *, lazy_at: int = -1) -> Any:
        """The section as `rank` saved it. Tensors `lazy_at` mappings deep come as `Stored`."""
        has_own = rank < self.world_size and section in self._ranks[rank]["sections"]
        part = self._ranks[rank if has_own else 0]
        decoder = Decoder(self._files, part["tensors"], self._blocks, self._device, self._trusted)
        try:
            return decoder.decode(part["sections"][section], lazy_at)
        except (ValueError, LookupError, TypeError, SafetensorError) as error:
            raise store.damaged(self._path, f"misdescribes {section} ({error})") from error
