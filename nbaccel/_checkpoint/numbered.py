"""The folders `checkpoint_0`, `checkpoint_1`... of automatic naming."""

import re
from pathlib import Path

from nbaccel._checkpoint import foreign, store


def folder_for(root: Path, number: int) -> Path:
    return root / f"checkpoint_{number}"


def finished(root: Path) -> list[int]:
    """The numbers of the saves that were completed, in order."""
    return [
        number
        for number, folder in _folders(root)
        if store.has_checkpoint(folder) or foreign.recognises(folder)
    ]


def prune(root: Path, keep: int | None) -> None:
    """Remove all but the last `keep` of our checkpoints, and the remains of unfinished ones."""
    folders = [folder for _, folder in _folders(root)]
    ours = [folder for folder in folders if store.has_checkpoint(folder)]
    for folder in folders:
        if folder in ours[: -keep if keep else 0] or (
            folder not in ours and store.unfinished(folder)
        ):
            store.remove(folder)


def _folders(root: Path) -> list[tuple[int, Path]]:
    return sorted(
        (int(match[1]), path)
        for path in root.glob("checkpoint_*")
        if (match := re.fullmatch(r"checkpoint_(0|[1-9][0-9]*)", path.name)) and path.is_dir()
    )
