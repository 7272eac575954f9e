"""Finds the kernel's changes in place among the objects that a cell reaches, and sends them."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from nbaccel._driver import keyboard
from nbaccel._driver.foreground import Foreground
from nbaccel._runtime.topology import name_ranks
from nbaccel._serialization import edits, fingerprints
from nbaccel._serialization.shared_objects import is_definition
from nbaccel.errors import TransferError
from nbaccel.magics._records import APART, Record, with_parts
from nbaccel.magics._sharing.delivery import FOLLOWERS, SharingPacker, VariableSender
from nbaccel.magics._tasks.merging import Edit, Holder, Merge, Reach


@dataclass(frozen=True)
class _Packed:
    task: Merge
    records: dict[int, Record]
    """What the rank will have been given."""
    variables_met: set[str]


class ChangeSender:
    def __init__(self, sender: VariableSender) -> None:
        self._sender, self._sharing, self._shared = sender, sender.sharing, sender.shared

    def deliver(
        self,
        cell: Foreground,
        ranks: Collection[int],
        names: Collection[str],
        required: Collection[str],
    ) -> set[str]:
        """Bring all that `names` lead to up to date. Returns the names that were found on the way.

        A change to a `required` variable that cannot be pickled is an error.
        """
        reached, done = set(names), set[tuple[int, int]]()
        # What an edit brings may lead to more.
        while reached:
            found = self._find(cell, ranks, reached)
            found = {r: [e for e in found[r] if (r, e.token) not in done] for r in ranks}
            if not any(found.values()):
                break
            done.update((rank, edit.token) for rank in ranks for edit in found[rank])
            met = self._send(cell, found, required)
            self._sender.deliver(cell, ranks, (), met)
        return reached

    def _find(
        self, cell: Foreground, ranks: Collection[int], names: set[str]
    ) -> dict[int, list[Edit]]:
        """Adds to `names`. The ranks are asked what they reach only if that could matter."""
        given, current, namespace = (
            self._sender.given,
            self._sender.current,
            self._sharing.namespace,
        )
        own = [self._shared.token(namespace[name]) for name in names if name in namespace]
        tokens = {rank: set(with_parts(own, given[rank].get)) for rank in ranks}
        unsure = [
            rank
            for rank in ranks
            if any(
                current.get(t) is not r and t not in tokens[rank] for t, r in given[rank].items()
            )
        ]
        for rank, answer in cell.run(dict.fromkeys(unsure, Reach(frozenset(names)))).items():
            more, reached = answer or ((), given[rank])
            names.update(more)
            tokens[rank].update(with_parts(reached, given[rank].get))
        with keyboard.interruptible():
            unread = set().union(*tokens.values()) - current.keys()
            self._sender.record([self._shared[token] for token in unread if token in self._shared])
            compared: dict[Record, list[tuple[fingerprints.Path, fingerprints.Action]]] = {}
            found = {}
            for rank in ranks:
                changed = {}
                for token in sorted(tokens[rank] & current.keys()):
                    before, now = given[rank][token], current[token]
                    if before not in compared and before is not now:
                        differences = fingerprints.differences(before.fingerprint, now.fingerprint)
                        compared[before] = list(differences)
                    if compared.get(before):
                        changed[token] = compared[before]
                    else:
                        given[rank][token] = now
                variables = self._variables(rank) if changed else {}
                found[rank] = [
                    Edit(token, path, action, name, self._is_repeat(token, name))
                    for token, differences in changed.items()
                    for name in [variables.get(token, "")]
                    for path, action in differences
                ]
        return found

    def _token(self, name: str) -> int | None:
        return self._shared.token(self._sharing.namespace.get(name))

    def _is_repeat(self, token: int, variable: str) -> bool:
        value = self._shared[token]
        return not (
            is_definition(value) or isinstance(value, APART) or self._token(variable) == token
        )

    def _variables(self, rank: int) -> dict[int, str]:
        """For each token, the variable that it is, or else the nearest that holds it."""
        followed, namespace = self._sharing.followed(rank), self._sharing.namespace
        found: dict[int, str] = {}
        names = sorted(followed, key=lambda name: (followed[name], name))
        for name in names:
            if (token := self._token(name)) is not None:
                found.setdefault(token, name)
        for is_follower in (False, True):
            waiting = [
                t for t, n in found.items() if isinstance(namespace[n], FOLLOWERS) == is_follower
            ]
            for token in waiting:
                record = self._sender.given[rank].get(token)
                inside = record.holds.difference(found) if record else frozenset()
                found.update(dict.fromkeys(inside, found[token]))
                waiting += inside
        return found

    def _send(
        self, cell: Foreground, found: Mapping[int, list[Edit]], required: Collection[str]
    ) -> set[str]:
        """Returns the variables that the new parts refer to."""
        lacking = {rank: frozenset[int]() for rank, wanted in found.items() if wanted}
        outcomes: dict[tuple[Edit, Holder], list[int]] = {}
        met: set[str] = set()
        while lacking:
            alike: dict[Hashable, _Packed] = {}
            packed = {}
            for rank, tokens in lacking.items():
                assigned = {name for name, is_own in self._sharing.followed(rank).items() if is_own}
                assigned &= {edit.variable for edit in found[rank]}
                if (key := (tokens, tuple(found[rank]), frozenset(assigned))) not in alike:
                    with keyboard.interruptible():
                        alike[key] = self._pack(cell, found[rank], tokens, assigned, required)
                packed[rank] = alike[key]
            answers = cell.run({rank: each.task for rank, each in packed.items()})
            for rank, (tokens, holders) in answers.items():
                if not tokens:
                    self._sender.given[rank].update(packed[rank].records)
                    met |= packed[rank].variables_met
                for outcome in holders.items():
                    outcomes.setdefault(outcome, []).append(rank)
            lacking = {rank: lacking[rank] | more for rank, (more, _) in answers.items() if more}
        for note in self._notes(outcomes, len(cell.group.ranks)):
            cell.view.note(note)
        return met

    def _pack(
        self,
        cell: Foreground,
        wanted: list[Edit],
        lacking: frozenset[int],
        assigned: set[str],
        required: Collection[str],
    ) -> _Packed:
        changed = {edit.token: self._shared[edit.token] for edit in wanted}
        while True:
            packer = SharingPacker(self._sender, lacking, lambda _: False)
            try:
                for edit in wanted:
                    label, root = self._spell(edit), changed[edit.token]
                    value = None if edit.action == "remove" else edits.look_up(root, edit.path)
                    is_in_place = edit.action == "refill" or not edit.path
                    (packer.add_contents if is_in_place else packer.add)(label, value)
                break
            except TransferError as error:
                if edit.variable in required and edit.variable not in assigned:
                    raise
                cell.view.note(f"The kernel's change to `{label}` was not sent. {error}")
                wanted = [each for each in wanted if each is not edit]
        payload, referred = packer.finish(), frozenset(packer.referred.values())
        task = Merge(
            payload, tuple(wanted), referred, {name: self._token(name) for name in assigned}
        )
        values = [*changed.values(), *packer.introduced.values()]
        return _Packed(task, self._sender.record(values), packer.variables_met)

    def _spell(self, edit: Edit) -> str:
        if self._token(edit.variable) == edit.token:
            return edits.spell(edit.variable, edit.path)
        return edit.variable or type(self._shared[edit.token]).__name__

    def _notes(
        self, outcomes: Mapping[tuple[Edit, Holder], list[int]], everyone: int
    ) -> Iterable[str]:
        """One for each variable and side."""
        grouped: dict[tuple[str, Holder], tuple[set[str], set[int]]] = {}
        for (edit, holder), ranks in outcomes.items():
            parts, where = grouped.setdefault((edit.variable, holder), (set(), set()))
            parts.add(self._spell(edit))
            where.update(ranks)
        for (variable, holder), (parts, where) in grouped.items():
            what = min(parts) if len(parts) == 1 else variable or min(parts)
            who = "the ranks" if len(where) == everyone else name_ranks(where)
            name = variable or "NAME"
            if holder == "kernel":
                yield (
                    f"The kernel and {who} both changed `{what}`. The kernel's change was the "
                    f"later, and holds. To build on the ranks' next time, "
                    f"`%nbaccel pull {name}` first."
                )
            else:
                yield (
                    f"The kernel's change to `{what}` does not fit what {who} made of it, and was "
                    "not applied. Make it in a %%distributed cell, or replace the ranks' value "
                    f"with `%nbaccel push {name}`."
                )
