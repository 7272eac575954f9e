"""Reads torch's flight recorder, to tell which collectives a device has not finished."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbaccel._runtime.sources import Frame

Entry = Mapping[str, Any]

_TRANSFER = re.compile(r"(?:send|recv) (\d+)(->|<-)(\d+)")
_VARIANTS = re.compile(r"_|base|oop|into_tensor|coalesced")
# In the others, such as `gather` and `all_to_all`, ranks may pass different amounts.
_SAME_SIZE = ("allreduce", "broadcast", "reduce", "allgather", "reducescatter", "transfer")
_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Byte": 1}


@dataclass(frozen=True)
class Channel:
    """Calls that pair up in order: a group's collectives, or its sends from one rank to another."""

    group: str
    members: tuple[int, ...]
    """Global ranks. For sends, the sender and then the receiver."""
    is_p2p: bool = False

    def __hash__(self) -> int:
        return hash((self.group, self.members[:2], self.is_p2p))  # There may be thousands.


Calls = Mapping[Channel, int]
"""How many calls a rank has made on each channel, finished or not."""


@dataclass(frozen=True)
class Operation:
    """A call that a device has been given and has not finished."""

    channel: Channel
    number: int
    """Its place among the channel's calls, from 1."""
    name: str
    """As torch has it: `all_reduce`, `recv 0<-1`."""
    size: int | None = None
    """In bytes, if every member must pass the same."""
    launch: int = 0
    """Rises with time. The calls of one batch have the same, and end together."""
    created_ns: int = 0
    in_backward: bool = False
    stack: tuple[Frame, ...] = field(default=(), compare=False)

    @property
    def kind(self) -> str:
        """Equal for calls that can pair."""
        return "transfer" if self.channel.is_p2p else _VARIANTS.sub("", self.name.lower())


def unfinished(
    entries: Sequence[Entry],
    channels: Mapping[int, Channel],
    calls: Calls,
    launching: bool = False,
    is_busy: bool = False,
) -> tuple[Operation, ...]:
    """What a whole record shows as pending, oldest first. `channels` are by the groups' ids.

    `launching` says that the host is still inside the newest call. That has no event yet, which
    the recorder takes for completion. `is_busy` says that the device's stream has work left.
    """
    launches: dict[tuple[int, int, int], list[Entry]] = {}
    for entry in entries:
        if entry["pg_id"] in channels:
            key = (entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"])
            launches.setdefault(key, []).append(entry)
    found: list[Operation] = []
    later: Counter[Channel] = Counter()
    for number, parts in reversed(list(enumerate(launches.values()))):
        transfers = [part for part in parts if _TRANSFER.search(part["profiling_name"])]
        # The parts of a coalesced call stay "scheduled" for ever, and only its last entry tells.
        # A blocking one's last entry is of another stream, and so ends before its parts do.
        is_unsure = is_busy and len(parts) > 1 and not transfers
        is_begun = launching and not parts[-1]["retired"]
        is_newest = number == len(launches) - 1
        is_pending = parts[-1]["state"] != "completed" or (is_newest and (is_begun or is_unsure))
        for part in reversed(transfers or parts[:1]):
            channel, place = channels[part["pg_id"]], part["collective_seq_id"]
            if transfers:
                channel = _channel_of_transfer(part, channel)
                place = calls.get(channel, 0) - later[channel]
                later[channel] += 1
            if is_pending:
                alone = bool(transfers) or len(parts) == 1
                found.append(_operation(part, channel, place, number, alone))
    return tuple(reversed(found))


def _channel_of_transfer(entry: Entry, group: Channel) -> Channel:
    [(me, arrow, peer)] = _TRANSFER.findall(entry["profiling_name"])
    pair = (group.members[int(me)], group.members[int(peer)])
    return Channel(group.group, pair if arrow == "->" else pair[::-1], is_p2p=True)


def _operation(entry: Entry, channel: Channel, place: int, launch: int, alone: bool) -> Operation:
    name = entry["profiling_name"].partition(":")[2]
    same_size = alone and Operation(channel, place, name).kind in _SAME_SIZE
    frames = reversed(entry.get("frames", ()))
    return Operation(
        channel,
        place,
        name,
        _size(entry["input_sizes"], entry["input_dtypes"]) if same_size else None,
        launch,
        entry["time_created_ns"],
        "autograd" in entry.get("thread_name", ""),
        tuple(Frame(frame["filename"], frame["line"], frame["name"]) for frame in frames),
    )


def _size(shapes: Iterable[Sequence[int]], dtypes: Sequence[str]) -> int | None:
    if not dtypes or not set(dtypes) <= _BYTES.keys():
        return None
    return sum(math.prod(s) * _BYTES[dtype] for s, dtype in zip(shapes, dtypes, strict=True))
