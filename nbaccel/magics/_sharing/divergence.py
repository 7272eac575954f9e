"""Says, once, when a cell uses one side's value of a name and the other side's is later."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbaccel._driver.foreground import Foreground
from nbaccel._serialization import fingerprints
from nbaccel._serialization.fingerprints import Fingerprint
from nbaccel.magics import _records
from nbaccel.magics._sharing.delivery import VariableSender
from nbaccel.magics._tasks.merging import Compare

_MODE = ("attr", "training")


@dataclass
class _Pulled:
    stamp: int
    summaries: dict[int, int]
    """Of the value in each rank that it came from."""
    fingerprint: Fingerprint | None
    """Of the kernel's copy, until a change to that has been mentioned."""


class Divergence:
    def __init__(self, sender: VariableSender) -> None:
        self._sender, self._sharing = sender, sender.sharing
        self._pulled: dict[str, _Pulled] = {}
        self._told: dict[str, int] = {}
        """The stamp that each name had when it was mentioned."""
        self.compared: set[str] = set()
        """Names that the ranks have been asked about since their last cell."""
        self.unedited: set[str] = set()
        """Pulled names whose copies have been read since the kernel last ran anything."""

    def pushed(self, names: Iterable[str]) -> None:
        for name in names:
            self._told.pop(name, None)
            self._pulled.pop(name, None)

    def pulled(self, cell: Foreground, values: Mapping[str, Any], ranks: Collection[int]) -> None:
        self.pushed(values)
        self.compared.update(values)
        # A class comes back as itself, and now holds what the rank's does.
        records = self._sender.record(v for v in values.values() if isinstance(v, type))
        for given in self._sender.given.values():
            given.update({token: record for token, record in records.items() if token in given})
        copies = {n: v for n, v in values.items() if self._sender.shared.token(v) is None}
        answers = cell.run(dict.fromkeys(ranks, Compare(dict.fromkeys(copies))))
        for name, value in copies.items():
            summaries = {rank: each[name] for rank, each in answers.items() if name in each}
            fingerprint = fingerprints.Reader().take(value)
            self._pulled[name] = _Pulled(self._sharing.stamp(name), summaries, fingerprint)

    def edited_copies(self, names: Collection[str]) -> Iterable[str]:
        """Notes for a `%%distributed` cell that reaches `names`."""
        for name in sorted((self._pulled.keys() & names) - self.unedited):
            self.unedited.add(name)
            pulled = self._pulled[name]
            if pulled.stamp != self._sharing.stamp(name):
                del self._pulled[name]
            elif pulled.fingerprint is not None:
                now = fingerprints.Reader().take(self._sharing.namespace[name])
                changes = fingerprints.differences(pulled.fingerprint, now, by_identity=False)
                # `model.eval()` is how a pulled model is looked at.
                if any(path[-1:] != (_MODE,) for path, _ in changes):
                    pulled.fingerprint = None
                    yield (
                        f"The kernel has changed the copy of `{name}` that it pulled. The ranks "
                        f"keep their own; `%nbaccel push {name}` replaces it."
                    )

    def to_compare(self, names: Iterable[str], ranks: Collection[int]) -> dict[int, Compare]:
        """The questions for a kernel's cell that has used `names`, before it is taken stock of."""
        sharing, questions = self._sharing, dict[int, dict[str, int | None]]()
        for name in set(filter(sharing.has, names)) - self.compared:
            if not isinstance(sharing.namespace[name], ModuleType):
                for rank in ranks:
                    if (copy := sharing.copy_followed(rank, name)) is None:
                        continue
                    pulled = self._pulled_at(name, copy.stamp)
                    token = None if pulled else self._sender.tokens.get(name)
                    may_differ = (
                        rank in pulled.summaries if pulled else copy.is_own or token is not None
                    )
                    if may_differ and self._told.get(name) != copy.stamp:
                        questions.setdefault(rank, {})[name] = token
        return {rank: Compare(tokens) for rank, tokens in questions.items()}

    def _pulled_at(self, name: str, stamp: int) -> _Pulled | None:
        pulled = self._pulled.get(name)
        return pulled if pulled and pulled.stamp == stamp else None

    def stale_reads(self, answers: Mapping[int, Mapping[str, bool | int]]) -> Iterable[str]:
        """Notes, from the answers to `to_compare`."""
        sharing, kept, replaced = self._sharing, list[str](), list[str]()
        for name in sorted({name for each in answers.values() for name in each}):
            self.compared.add(name)
            told = {rank: each[name] for rank, each in answers.items() if name in each}
            copy = sharing.copy_followed(min(told), name)
            assert copy is not None
            if pulled := self._pulled_at(name, copy.stamp):
                differs = any(pulled.summaries[rank] != answer for rank, answer in told.items())
            else:
                summaries = {answer for answer in told.values() if not isinstance(answer, bool)}
                differs = any(answer is True for answer in told.values()) or bool(
                    summaries and summaries != {_records.summary(sharing.namespace[name])}
                )
            if differs:
                self._told[name] = copy.stamp
                (kept if sharing.stamp(name) == copy.stamp else replaced).append(name)
        if kept:
            yield (
                f"This cell used the kernel's {_listed(kept)}, which the ranks have changed since. "
                "Theirs holds there, except for parts to which the kernel gives new content. "
                f"`%nbaccel pull {' '.join(kept)}` brings theirs here, and "
                f"`%nbaccel push {' '.join(kept)}` replaces theirs."
            )
        if replaced:
            yield (
                f"This cell assigned {_listed(replaced)} from the kernel's value, without the "
                "changes that the ranks have made since. The next %%distributed cell will use the "
                f"kernel's, unless you `%nbaccel pull {' '.join(replaced)}` first."
            )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
