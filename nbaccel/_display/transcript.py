"""Writes the ranks' merged lines and displays to a surface, labelled and within its limits."""

import string
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbaccel._display.flood import CHARACTERS_PER_LINE, MESSAGE_COST, Log, OutputLimiter
from nbaccel._display.merge import Ranks
from nbaccel._display.rate_limit import TokenBucket
from nbaccel._display.surface import Surface
from nbaccel._runtime.events import ClearOutput, Display
from nbaccel._runtime.topology import number_ranks

_LONGEST_LINE = 20_000
_REMEMBERED = 10_000


class Line(NamedTuple):
    stream: str
    text: str


@dataclass(frozen=True)
class Anchor:
    """The place in the output at which a bar or the charts appeared."""

    place: Callable[[], None]


Item = Line | Display | ClearOutput | Anchor


class _Entry(NamedTuple):
    ranks: Ranks
    label: str
    item: Item


class Labels:
    """Decides which output is labelled. None is, while the first rank speaks for all."""

    def __init__(
        self, ranks: Sequence[int], template: str | None, others_differ: Callable[[], bool]
    ) -> None:
        self._others_differ = others_differ
        self._ranks = ranks
        self._template = string.Template(template) if template else None
        self._diverged = False
        self._unmatched: dict[int, dict[int, int]] = {rank: {} for rank in ranks}

    def choose(self, ranks: Ranks, key: Hashable) -> str:
        if self._template is not None:
            # torchrun's meaning: every line is prefixed. A notebook's ranks share one machine.
            names = ",".join(map(str, ranks))
            return self._template.safe_substitute(rank=names, local_rank=names, role_name="default")
        if len(ranks) == len(self._ranks):
            return ""
        self._diverged = self._diverged or ranks != (self._ranks[0],)
        if self._diverged or self._others_differ():
            return f"[{number_ranks(ranks)}] "
        for rank in self._ranks[1:]:
            unmatched = self._unmatched[rank]
            unmatched[hash(key)] = unmatched.get(hash(key), 0) + 1
            if len(unmatched) > _REMEMBERED:
                unmatched.clear()
        return ""

    def is_echo(self, rank: int, key: Hashable) -> bool:
        """Whether a late rank only repeats something that was shown without a label."""
        unmatched = self._unmatched[rank]
        if not unmatched or not unmatched.get(hash(key)):
            return False
        unmatched[hash(key)] -= 1
        return True


class Transcript:
    def __init__(self, surface: Surface, labels: Labels, on_clear: Callable[[], None]) -> None:
        self._surface = surface
        self._labels = labels
        self._on_clear = on_clear
        self._batch: list[_Entry] = []
        self._limiter: OutputLimiter[_Entry] = OutputLimiter()
        self._log = Log()
        self._stream = ""
        self._text: list[str] = []
        self._clearing_rank: int | None = None
        self._display_ids: dict[tuple[int, str], str] = {}
        self._unshown_ids: set[str] = set()
        self._updates: dict[str, Display] = {}
        self._update_budget = TokenBucket(per_second=10, burst=100)

    @property
    def has_news(self) -> bool:
        return bool(self._batch or self._updates or self._limiter.held)

    def add(self, ranks: Ranks, key: Hashable, item: Item) -> None:
        match item:
            case Line():
                self._batch.append(_Entry(ranks, self._labels.choose(ranks, key), item))
            case Display(update=True, display_id=str(given)):
                shown_as = self._display_ids.get((ranks[0], given), given)
                self._updates[shown_as] = replace(item, display_id=shown_as)
            case Display():
                label = self._labels.choose(ranks, key)
                self._batch.append(_Entry(ranks, label, self._with_own_id(item, ranks, label)))
            case ClearOutput():
                self._add_clear(ranks, item)
            case Anchor():
                self._batch.append(_Entry(ranks, "", item))

    def draw(self, everything: bool = False) -> None:
        batch, self._batch = self._batch, []
        # Frames that a later `clear_output` wipes are never sent.
        clears = [i for i, entry in enumerate(batch) if isinstance(entry.item, ClearOutput)]
        wiped = clears[-1] if clears and self._surface.is_notebook else 0
        for index, entry in enumerate(batch):
            if self._surface.is_notebook:
                self._log.write(_as_text(entry))
            if isinstance(entry.item, Anchor) or (index >= wiped and self._admit(entry)):
                self._put(entry)
        if self._limiter.held and (everything or self._limiter.has_calmed()):
            self._end_flood()
        self._write_text()
        for display_id in [i for i in self._updates if i not in self._unshown_ids]:
            if not (everything or self._update_budget.take()):
                break
            self._surface.show(self._updates.pop(display_id))

    def flood_status(self) -> list[str]:
        """What to show in place of a flood while it lasts."""
        if not self._limiter.held:
            return []
        latest = [_as_text(entry)[:200].rstrip() for entry in self._limiter.tail()[-5:]]
        return [f"… {self._limiter.held:,} more so far; {self._log.whereabouts()}", *latest]

    def close(self) -> None:
        self._log.close()

    def _with_own_id(self, display: Display, ranks: Ranks, label: str) -> Display:
        if (given := display.display_id) is None:
            return display
        # Ranks that show different things under one id must not overwrite each other.
        shown_as = f"{given}-rank-{ranks[0]}" if label and ranks[0] else given
        for rank in ranks:
            self._display_ids[rank, given] = shown_as
        self._unshown_ids.add(shown_as)
        self._updates.pop(shown_as, None)
        return replace(display, display_id=shown_as)

    def _add_clear(self, ranks: Ranks, clear: ClearOutput) -> None:
        # One rank clears for all, or a late one would wipe what the others have just drawn.
        if self._clearing_rank is None or ranks[0] <= self._clearing_rank:
            self._clearing_rank = ranks[0]
            self._batch.append(_Entry(ranks, "", clear))

    def _admit(self, entry: _Entry) -> bool:
        item = entry.item
        if not self._surface.is_notebook or isinstance(item, ClearOutput):
            return True
        cost: float = MESSAGE_COST * (2 if entry.label else 1)
        if isinstance(item, Line):
            cost = 1 + min(len(item.text), _LONGEST_LINE) / CHARACTERS_PER_LINE
            if item.stream != self._stream:
                cost += MESSAGE_COST
        return self._limiter.admit(entry.ranks, entry, cost)

    def _end_flood(self) -> None:
        dropped, tail = self._limiter.end()
        if dropped:
            kind = "lines" if all(isinstance(entry.item, Line) for entry in tail) else "outputs"
            notice = f"… {dropped:,} {kind} not shown; {self._log.whereabouts()}"
            self._put_line("stdout", notice)
        for entry in tail:
            self._put(entry)

    def _put(self, entry: _Entry) -> None:
        item = entry.item
        if isinstance(item, Line):
            self._put_line(item.stream, entry.label + self._shortened(item.text))
            return
        if entry.label:
            self._put_line("stdout", entry.label.rstrip())
        self._write_text()
        match item:
            case Display():
                self._unshown_ids.discard(item.display_id or "")
                self._surface.show(item)
            case ClearOutput():
                self._limiter.cleared()
                self._surface.clear(item.wait)
                self._on_clear()
            case Anchor():
                item.place()

    def _shortened(self, text: str) -> str:
        if len(text) <= _LONGEST_LINE or not self._surface.is_notebook:
            return text
        kept = _LONGEST_LINE // 10
        gap = f"{len(text) - 2 * kept:,} characters not shown; {self._log.whereabouts()}"
        return f"{text[:kept]} … {gap} … {text[-kept:]}"

    def _put_line(self, stream: str, text: str) -> None:
        if stream != self._stream:
            self._write_text()
            self._stream = stream
        self._text.append(text)

    def _write_text(self) -> None:
        if self._text:
            lines, self._text = self._text, []
            self._surface.write(self._stream, "\n".join(lines) + "\n")


def _as_text(entry: _Entry) -> str:
    if isinstance(entry.item, Line):
        return f"{entry.label}{entry.item.text}\n"
    if isinstance(entry.item, Display):
        return f"{entry.label}{entry.item.data.get('text/plain', '<display>')}\n"
    return ""
