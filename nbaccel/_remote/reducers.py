"""How parts of the ranks' messages are pickled for another machine."""

import functools
from typing import Any

from nbaccel._remote.stream import Reducers
from nbaccel._runtime import sources
from nbaccel._runtime.flight_recorder import Channel
from nbaccel._runtime.sources import Frame


def _frame(frame: Frame) -> tuple[Any, ...]:
    """The other machine has none of these files."""
    return Frame, (sources.library_name(frame.filename), frame.line, frame.function, frame.code)


@functools.lru_cache(maxsize=1024)
def _channel(channel: Channel) -> tuple[Any, ...]:
    """If every rank listed every member, traffic would grow as the square of the ranks."""
    first, *_ = members = channel.members
    step = members[1] - first if members[1:] else 1
    spaced = range(first, first + step * len(members), step or 1)
    return _rebuild, (
        channel.group,
        spaced if tuple(spaced) == members else members,
        channel.is_p2p,
    )


@functools.lru_cache(maxsize=4096)
def _rebuild(group: str, members: range | tuple[int, ...], is_p2p: bool) -> Channel:
    return Channel(group, tuple(members), is_p2p)


FROM_RANKS: Reducers = {Frame: _frame, Channel: _channel}
