"""Decides where each block of a model goes, as pure functions of sizes and budgets."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nbaccel._bigmodel.sizes import format_size
from nbaccel.errors import ConfigError

Place = int | str
"""A GPU's index, `"cpu"` or `"disk"`."""


@dataclass(frozen=True)
class Block:
    """Modules that must share a place: one that cannot be split, and any that are tied to it."""

    names: tuple[str, ...]
    size: int
    pinned: int = 0
    """The bytes of `size` that stay on the device that runs it, even when it is offloaded."""


def place(blocks: Sequence[Block], budgets: Mapping[Place, int]) -> dict[Block, Place]:
    """Fill the GPUs in order, then the CPU, then the disk.

    Offloaded blocks run on the first GPU in the result, or on the CPU if there is no GPU. That
    device keeps room for two of them: the one that runs and the one being fetched.
    """
    runners = {gpu: budgets[gpu] for gpu in _gpus(budgets)} or {"cpu": budgets.get("cpu", 0)}
    placed = _fill(blocks, runners)
    if len(placed) < len(blocks):
        placed = _fill_leaving_room(blocks, runners)
    if "cpu" not in runners:
        placed |= _fill([b for b in blocks if b not in placed], {"cpu": budgets.get("cpu", 0)})
    on_disk = sum(block.size for block in blocks if block not in placed)
    if on_disk > budgets.get("disk", on_disk):
        raise ConfigError(
            f"max_memory is too small: {format_size(on_disk)} of the model is left for the disk, "
            f"whose budget is {format_size(budgets['disk'])}."
        )
    return {block: placed.get(block, "disk") for block in blocks}


def balance(
    blocks: Sequence[Block], budgets: Mapping[Place, int], *, spare_first: bool = False
) -> dict[Place, int]:
    """`budgets`, lowered so that `place` loads the fullest GPU as little as it can.

    With `spare_first`, the first GPU takes only what the others cannot hold. A model that
    overflows the GPUs needs all of each, so its budgets are unchanged.
    """
    gpus = {gpu: budgets[gpu] for gpu in _gpus(budgets)}

    def fits(limits: Mapping[Place, int]) -> bool:
        return len(_fill(blocks, limits)) == len(blocks)

    def lowest(limits: Callable[[int], dict[Place, int]]) -> dict[Place, int]:
        caps = range(max(gpus.values()))
        return limits(bisect_left(caps, True, key=lambda cap: fits(limits(cap))))

    if len(gpus) < 2 or not fits(gpus):
        return dict(budgets)
    if spare_first:
        gpus = lowest(lambda cap: gpus | {next(iter(gpus)): min(cap, next(iter(gpus.values())))})
    return {**budgets, **lowest(lambda cap: {gpu: min(cap, size) for gpu, size in gpus.items()})}


def shorten(places: Mapping[str, Place]) -> dict[str, Place]:
    """The same map, with one entry for each module that lies wholly in one place."""
    within: dict[str, set[Place]] = {}
    for name, where in places.items():
        for parent in lineage(name):
            within.setdefault(parent, set()).add(where)
    return {
        next(parent for parent in lineage(name) if len(within[parent]) == 1): where
        for name, where in places.items()
    }


def lineage(name: str) -> list[str]:
    """The modules around `name` from the root down, and then `name`."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _gpus(budgets: Mapping[Place, int]) -> list[Place]:
    return [*sorted(key for key, size in budgets.items() if isinstance(key, int) and size)]


def _fill(blocks: Sequence[Block], budgets: Mapping[Place, int]) -> dict[Block, Place]:
    """Never goes back to an earlier device, and leaves out what fits on none of the rest."""
    room, ahead, placed = dict(budgets), list(budgets), {}
    for block in blocks:
        for position, device in enumerate(ahead):
            if block.size <= room[device]:
                room[device] -= block.size
                placed[block], ahead = device, ahead[position:]
                break
    return placed


def _fill_leaving_room(blocks: Sequence[Block], runners: dict[Place, int]) -> dict[Block, Place]:
    # A GPU that held nothing would be absent from the map, and so would run nothing.
    smallest = min(blocks, key=lambda block: block.size)
    needed = _working_room(blocks) + (0 if "cpu" in runners else smallest.size)
    main = next((device for device, size in runners.items() if size >= needed), None)
    if main is None:
        raise _too_small(blocks, runners, needed)
    runners = dict(list(runners.items())[list(runners).index(main) :])
    reserved = 0
    while True:
        placed = _fill(blocks, runners | {main: runners[main] - reserved})
        room = _working_room([block for block in blocks if block not in placed])
        if room <= reserved:
            return placed if main in {"cpu", *placed.values()} else placed | {smallest: main}
        reserved = room


def _working_room(offloaded: Sequence[Block]) -> int:
    moving = heapq.nlargest(2, (block.size - block.pinned for block in offloaded))
    return sum(moving) + sum(block.pinned for block in offloaded)


def _too_small(blocks: Sequence[Block], runners: Mapping[Place, int], needed: int) -> ConfigError:
    largest = max(blocks, key=lambda block: block.size)
    device = max(runners, key=runners.__getitem__)
    needed = min(needed, sum(block.size for block in blocks))
    return ConfigError(
        f"max_memory is too small: {'the CPU' if device == 'cpu' else f'GPU {device}'} has "
        f"{format_size(runners[device])}, and needs {format_size(needed)} ({needed} bytes) to run "
        f"one block while it fetches the next. The largest is {largest.names[0] or 'the model'}, "
        f"at {format_size(largest.size)}. Raise the budget, choose a smaller dtype, or name "
        "fewer classes in no_split_module_classes."
    )
