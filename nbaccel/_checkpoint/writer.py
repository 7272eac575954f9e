"""Writes named sections of state, from all ranks, as one checkpoint."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from nbaccel._checkpoint import store, tensorfile
from nbaccel._checkpoint.encode import Encoder
from nbaccel._checkpoint.ranks import Ranks
from nbaccel._runtime.topology import on_machine
from nbaccel.errors import CheckpointError

# Several files are written and checked side by side, and a cloud drive uploads them one by one.
_FILE_SIZE = 256 << 20
# A rank's own state, up to this size, goes to rank 0 as JSON, so ranks need share no disk.
_INLINE_SIZE = 1 << 20


@dataclass(frozen=True)
class Sections:
    """What one rank has to save."""

    common: Mapping[str, Any]
    """The same on every rank, except that each holds its own blocks of a sharded tensor."""
    own: Mapping[str, Any] = field(default_factory=dict)
    """Saved for each rank on which it differs from rank 0's."""


Collect = Callable[[Path], Sections]


@dataclass
class _Part:
    """The JSON that one rank has for the state file."""

    sections: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    blocks: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    writes: bool = False


def needs_every_rank(reason: str) -> CheckpointError:
    return CheckpointError(
        f"Every rank must call save_state(): {reason}. Move the call out of "
        "`if accelerator.is_main_process:`. Nothing was saved."
    )


class Save:
    """Only `prepare` reads the training's state, if it is to take a snapshot.

    Args:
        replaces: Whether a checkpoint elsewhere will be removed in favour of this one.
    """

    def __init__(self, folder: Path, ranks: Ranks, replaces: bool = False) -> None:
        self.folder, self.ranks, self.rank = folder, ranks, ranks.me.rank
        # One rank for each disk writes what is common, and commits.
        self.commits = self.rank == 0
        self.flush = replaces
        self.token = ""
        self.encoded: dict[str, tuple[Any, Encoder]] = {}
        self.base = _Part()
        self.parts: list[_Part] = []
        self.unwritten: dict[str, dict[str, Tensor]] = {}
        """This rank's files, by name."""
        self.files: dict[str, store.Record] = {}

    @property
    def writers(self) -> list[int]:
        return [rank for rank, part in enumerate(self.parts) if part.writes]

    def prepare(self, collect: Collect, snapshot: bool = False) -> None:
        """`collect` is given a folder that it may make and write files in."""
        with self._tidied_after_failure():
            self.token, self.flush = self._agree(self._stage(self._begin))
            if self.ranks.on_each_node:
                self._stage(self._choose_committers)
            digests = self._stage(lambda: self._encode(collect))
            differing = {
                n for n, digest in digests[self.rank].items() if digest != digests[0].get(n)
            }
            self.parts = self._stage(lambda: self._lay_out(differing, set(digests[0]), snapshot))

    def finish(self, then: Callable[[], None] = lambda: None) -> None:
        """`then` is called, once it is safe, by the rank that looks after the folder on a disk."""
        with self._tidied_after_failure():
            records = self._stage(self._write_tensors)
            self._stage(lambda: self._write_state(records))
            self._stage(lambda: self._commit(then), "finish saving")

    @contextlib.contextmanager
    def _tidied_after_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.commits:
                with contextlib.suppress(OSError):
                    store.sweep(self.folder)
            raise

    def _stage(self, work: Callable[[], Any], action: str = "save") -> list[Any]:
        def explained() -> Any:
            try:
                return work()
            except OSError as error:
                kept = action == "save" and store.has_checkpoint(self.folder)
                raise CheckpointError(
                    f"Could not {action} the checkpoint in {self.folder}: {error}."
                    + (" The one saved there before is intact." if kept else "")
                ) from error

        return self.ranks.together(explained)

    def _begin(self) -> tuple[str, bool, str]:
        token = store.new_token()
        if self.rank == 0:
            store.sweep(self.folder)
            store.hook_folder(self.folder, token).mkdir(parents=True)
        # Waiting for the disk is slow, and matters only if an older checkpoint is given up.
        return token, self.flush or store.has_checkpoint(self.folder), str(self.folder)

    def _agree(self, beginnings: list[tuple[str, bool, str]]) -> tuple[str, bool]:
        if len(folders := {folder for _, _, folder in beginnings}) > 1:
            raise CheckpointError(
                f"The ranks asked to save in different folders: {', '.join(sorted(folders))}. "
                "They write one checkpoint together, so give each the same folder."
            )
        return beginnings[0][:2]

    def _choose_committers(self) -> None:
        if self.ranks.writes and not store.hook_folder(self.folder, self.token).exists():
            self.commits = True
            self.folder.mkdir(parents=True, exist_ok=True)

    def _encode(self, collect: Collect) -> dict[str, str]:
        sections = collect(store.hook_folder(self.folder, self.token))
        for name, value in sections.common.items():
            self.encoded[name] = _encoded(name, value)
        for name, value in sections.own.items():
            self.encoded[name] = _, encoder = _encoded(name, value)
            if 0 < sum(tensor.nbytes for tensor in encoder.tensors.values()) <= _INLINE_SIZE:
                self.encoded[name] = _encoded(name, value, inline=True)
        if self.ranks.absent and (sharded := [n for n, (_, e) in self.encoded.items() if e.blocks]):
            raise needs_every_rank(f"each holds a part of {sharded[0]}")
        if self.rank == 0:
            _warn_of_pickles([p for _, encoder in self.encoded.values() for p in encoder.pickled])
        alone = self.ranks.me.world_size == 1
        return {name: "" if alone else _digest(*self.encoded[name]) for name in sections.own}

    def _lay_out(self, differing: set[str], own: set[str], snapshot: bool) -> _Part:
        part, mine, common = _Part(), {}, {}
        for name, (node, encoder) in self.encoded.items():
            mine.update(encoder.block_tensors)
            part.blocks.update(encoder.blocks)
            if name in differing:
                mine.update(encoder.tensors)
            if name in differing or (self.rank == 0 and name in own and not encoder.tensors):
                part.sections[name] = node
            if self.commits:
                common.update(encoder.tensors)
                self.base.sections[name] = node
        self.encoded = {}
        self._divide(part, f"rank{self.rank}", mine, snapshot)
        self._divide(self.base, "common", common, snapshot)
        part.writes = self.commits or bool(self.unwritten)
        for blocks in part.blocks.values():
            for block in blocks:
                block["file"] = part.tensors.pop(block["key"])
        return part

    def _divide(self, part: _Part, label: str, tensors: dict[str, Tensor], snapshot: bool) -> None:
        sizes = {key: tensor.nbytes for key, tensor in tensors.items()}
        for number, keys in enumerate(tensorfile.split(sizes, _FILE_SIZE)):
            name = store.name_for(self.token, f"{label}-{number}.safetensors")
            part.tensors.update(dict.fromkeys(keys, name))
            content = {key: tensors[key] for key in keys}
            self.unwritten[name] = tensorfile.snapshot(content) if snapshot else content

    def _write_tensors(self) -> dict[str, dict[str, Any]]:
        """Returns the records of this rank's own files, as JSON."""
        try:
            store.in_parallel(self._write_file, self.unwritten)
        finally:
            self.unwritten = {}
        common = set(self.base.tensors.values())
        return {name: vars(record) for name, record in self.files.items() if name not in common}

    def _write_file(self, name: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        chunks = tensorfile.chunks(self.unwritten.pop(name))
        self.files[name] = store.write(self.folder / name, chunks, flush=self.flush)

    def _write_state(self, records: list[dict[str, dict[str, Any]] | None]) -> None:
        if not self.commits:
            return
        files, parts = self.files, self.parts
        blocks: dict[str, list[dict[str, Any]]] = {}
        for rank, part in enumerate(parts):
            written = {name: store.Record(**each) for name, each in (records[rank] or {}).items()}
            files.update(written)
            for key, some in part.blocks.items():
                # A DTensor on a part of the mesh does not know of its copies on the other parts.
                known = [block["offset"] for block in blocks.setdefault(key, [])]
                blocks[key] += [block for block in some if block["offset"] not in known]
            if unseen := [name for name in written if not (self.folder / name).exists()]:
                raise CheckpointError(
                    f"Rank {self.rank}{on_machine(self.rank)} cannot see "
                    f"{self.folder / unseen[0]}, which rank {rank}{on_machine(rank)} "
                    "wrote. State that is sharded, or large and different on each rank, needs a "
                    "folder that all machines share."
                )
        first = {"sections": self.base.sections | parts[0].sections, "tensors": self.base.tensors}
        others = [{"sections": part.sections, "tensors": part.tensors} for part in parts[1:]]
        absent = {"absent_ranks": self.ranks.absent} if self.ranks.absent else {}
        text = json.dumps({"ranks": [first, *others], "blocks": blocks, **absent}, allow_nan=False)
        name = store.name_for(self.token, "state.json")
        files[name] = store.write(self.folder / name, [text.encode()], flush=self.flush)

    def _commit(self, then: Callable[[], None]) -> None:
        if self.commits:
            store.commit(
                self.folder, self.token, dict(sorted(self.files.items())), flush=self.flush
            )
            then()


def _encoded(name: str, value: Any, *, inline: bool = False) -> tuple[Any, Encoder]:
    encoder = Encoder(inline=inline)
    return encoder.encode(value, name), encoder


def _digest(node: Any, encoder: Encoder) -> str:
    digest = xxhash.xxh3_128(json.dumps(node).encode())
    for tensor in encoder.tensors.values():
        digest.update(tensorfile.bytes_of(tensor))
    return digest.hexdigest()


def _warn_of_pickles(paths: list[str]) -> None:
    if paths:
        warnings.warn(
            f"{', '.join(paths[:3])} could be saved only by pickle, so loading will need "
            '`load_state(..., load_kwargs={"weights_only": False})`. To avoid that, let '
            "`state_dict()` return tensors, arrays and Python's own types.",
            stacklevel=1,
        )
