"""Pairs the calls that the ranks' devices have queued, as pure functions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nbaccel._runtime.flight_recorder import Calls, Channel, Operation


@dataclass(frozen=True)
class Queue:
    """What one rank has given its device."""

    calls: Calls = field(default_factory=dict)
    pending: Sequence[Operation] | None = ()
    """`None` if it is not known, as while the rank goes on making calls."""
    in_order: bool = False
    """Otherwise calls on different groups may be on different streams, and overtake each other."""


def can_progress(queues: Mapping[int, Queue]) -> bool:
    """Whether some pending call may finish with no rank making another.

    A member that is not in `queues` may have done anything.
    """
    if any(queue.pending is None for queue in queues.values()):
        return True
    heads = {rank: _heads(queue.pending or (), queue.in_order) for rank, queue in queues.items()}

    def has_arrived(member: int, call: Operation) -> bool:
        if member not in queues:
            return True
        if queues[member].calls.get(call.channel, 0) < call.number:
            return False
        twin = _twin(call, queues[member].pending or ())
        return twin is None or (twin.launch in heads[member] and _agree(call, twin))

    judged: dict[object, bool] = {}

    def all_have_arrived(call: Operation) -> bool:
        """Judged once, and not for each member."""
        if (key := (call.channel, call.number, call.kind, call.size)) not in judged:
            judged[key] = all(has_arrived(member, call) for member in call.channel.members)
        return judged[key]

    return any(
        all(all_have_arrived(call) for call in queue.pending or () if call.launch == launch)
        for rank, queue in queues.items()
        for launch in heads[rank]
    )


def _heads(pending: Sequence[Operation], in_order: bool) -> set[int]:
    """The launches that nothing is known to be ahead of."""
    first: dict[object, int] = {}
    for call in pending:
        pair = frozenset(call.channel.members) if call.channel.is_p2p else None
        line = (call.channel.group, pair) if pair else call.channel
        first.setdefault(None if in_order else line, call.launch)
    return set(first.values())


def _twin(call: Operation, pending: Sequence[Operation]) -> Operation | None:
    place = (call.channel, call.number)
    return next((each for each in pending if (each.channel, each.number) == place), None)


def _agree(one: Operation, other: Operation) -> bool:
    sizes = {one.size, other.size} - {None}
    return one.kind == other.kind and len(sizes) < 2


def uneven(calls: Mapping[int, Calls]) -> Iterator[tuple[Channel, dict[int, int]]]:
    """The groups whose members have made different numbers of collective calls, with those."""
    for channel in dict.fromkeys(channel for each in calls.values() for channel in each):
        counts = {r: calls[r][channel] for r in channel.members if channel in calls.get(r, {})}
        if not channel.is_p2p and len(set(counts.values())) > 1:
            yield channel, counts
