"""The kernel's side of sharing variables, as a session sees it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch

from nbaccel._display import surface
from nbaccel._driver import keyboard
from nbaccel._driver.foreground import Foreground, attend
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job import reports
from nbaccel._runtime.topology import on_machine
from nbaccel.errors import ConfigError, NbaccelError, RankError
from nbaccel.magics import _records
from nbaccel.magics._sharing import activity, modules, names, whereabouts
from nbaccel.magics._sharing.changes import ChangeSender
from nbaccel.magics._sharing.delivery import VariableSender
from nbaccel.magics._sharing.divergence import Divergence
from nbaccel.magics._sharing.tracking import Sharing
from nbaccel.magics._tasks import receiving
from nbaccel.magics._tasks.merging import Compare, CompareSettings


class Exchange:
    def __init__(self, shell: Any, group: WorkerGroup) -> None:
        self.sharing = Sharing(shell.user_global_ns, shell.user_ns_hidden)
        self._group, self._activity = group, activity.of(shell)
        self._sender = VariableSender(self.sharing, group.shared, group.world_size)
        self._changes, self._divergence = ChangeSender(self._sender), Divergence(self._sender)
        self._settings = modules.Settings()
        self._seen_activity = -1
        self._used_in_kernel: set[str] = set()
        self._failed_in_ranks = False

    def begin(self) -> bool:
        """Call this before sending. Returns whether the kernel may have changed anything."""
        self._sender.forget_the_dead()
        before, self._seen_activity = self._seen_activity, self._activity.count()
        if before != self._seen_activity:
            self._sender.current.clear()
            self._divergence.unedited.clear()
        return before != self._seen_activity

    def deliver(self, cell: Foreground, ranks: Sequence[int], usage: names.Usage) -> None:
        """Bring up to date all that a cell can reach."""
        self.sharing.lasting |= usage.later
        self._divergence.compared.clear()
        self._settings.compared.clear()
        self._sender.deliver(cell, ranks, usage.reads, usage.guessed, usage.writes)
        # A library may call a function, such as a hook, that no variable leads to.
        roots = usage.reads | usage.guessed | (self._used_in_kernel & self.sharing.lasting)
        reached = self._changes.deliver(cell, ranks, roots, usage.reads)
        if len(ranks) == len(self._group.ranks):
            self._used_in_kernel.clear()
        with keyboard.interruptible():
            for note in self._divergence.edited_copies(reached - (roots - usage.reads)):
                cell.view.note(note)

    def adopt(self, cell: Foreground, stamps: Mapping[str, int]) -> None:
        """Take over ranks that another kernel has left. Their variables hold against `stamps`."""
        sharing, ranks = self.sharing, self._group.free_ranks
        theirs = cell.run(dict.fromkeys(ranks, receiving.ForgetKernel()))
        with sharing.as_of(stamps):
            for rank in ranks:
                sharing.assigned_in_rank(rank, theirs[rank])
        both = {name for rank in ranks for name in sharing.followed(rank)}
        both = {name for name in both if not isinstance(sharing.namespace[name], ModuleType)}
        answers = cell.run(dict.fromkeys(ranks, Compare(dict.fromkeys(both)))).values()
        ours = {name: _records.summary(sharing.namespace[name]) for name in both}
        if differ := sorted({n for each in answers for n in each if each[n] != ours[n]}):
            cell.view.note(
                f"The kernel has other values than the ranks for {', '.join(differ)}. The ranks "
                "keep theirs until you assign one again, or `%nbaccel push` it."
            )

    def require_in_kernel(self, wanted: Sequence[str]) -> None:
        for name in wanted:
            if not self.sharing.has(name):
                hint = whereabouts.for_kernel(name, self._names_in_ranks())
                hint = hint or whereabouts.suggestion(name, self._names_in_kernel())
                raise ConfigError(f"The kernel has no variable `{name}`. {hint}".strip())

    def push(self, cell: Foreground, ranks: Sequence[int], pushed: Sequence[str]) -> None:
        for name in pushed:
            self.sharing.force(name, ranks)
        self._sender.deliver(cell, ranks, pushed)
        self._changes.deliver(cell, ranks, pushed, pushed)
        self._divergence.pushed(pushed)

    def require_in_ranks(
        self, cell: Foreground, ranks: Sequence[int], wanted: Sequence[str]
    ) -> None:
        known = cell.run(dict.fromkeys(self._group.free_ranks, receiving.ListNames()))
        for rank, name in ((r, n) for r in ranks for n in wanted if n not in known[r]):
            hint = whereabouts.for_rank(name, rank, known, self._names_in_kernel(), pulling=True)
            who = f"rank {rank}{on_machine(rank)}"
            raise ConfigError(f"{who} has no variable `{name}`. {hint}".strip())

    def take_pulled(
        self, cell: Foreground, ranks: Sequence[int], pulled: Mapping[str, Any]
    ) -> None:
        """Bind the values that have come from `ranks`."""
        self.sharing.take_pulled(pulled, self._group.ranks)
        self._divergence.pulled(cell, pulled, ranks)
        models = {n: v for n, v in pulled.items() if isinstance(v, torch.nn.Module)}
        if models:
            tokens = {name: self._sender.enter_parameters(m) for name, m in models.items()}
            cell.run(dict.fromkeys(self._group.free_ranks, receiving.Match(tokens)))

    @contextmanager
    def explaining_names(self) -> Iterator[None]:
        """Add to the error of a `%%distributed` cell where the name that it missed lives."""
        try:
            yield
        except RankError as error:
            self._failed_in_ranks = True
            if name := whereabouts.undefined_name(error):
                ranks, kernel = self._names_in_ranks(), self._names_in_kernel()
                if hint := whereabouts.for_rank(name, error.rank, ranks, kernel, pulling=False):
                    reports.extend(error, hint)
            raise

    def after_cell(self, usage: names.Usage, error: BaseException | None) -> None:
        """Take stock after any cell of the notebook."""
        used, notes = names.used(usage, self.sharing.namespace), list[str]()
        self._used_in_kernel |= used
        name = None if self._failed_in_ranks else whereabouts.undefined_name(error)
        if name and name not in self.sharing.namespace:
            notes += filter(None, [whereabouts.for_kernel(name, self._names_in_ranks())])
        self._failed_in_ranks = False
        ranks = [] if self._group.is_lent else self._group.free_ranks
        questions = self._divergence.to_compare(used, ranks)
        evaluated = map(self.sharing.namespace.get, usage.evaluates)
        settings = self._settings.used(evaluated, usage.attributes) if ranks else {}
        if (questions or settings) and not isinstance(error, KeyboardInterrupt):
            # The next %%distributed cell reports a rank that has died.
            with suppress(NbaccelError, KeyboardInterrupt), attend(self._group) as cell:
                notes += self._divergence.stale_reads(cell.run(questions))
                asked = dict.fromkeys(ranks if settings else (), CompareSettings(settings))
                notes += self._settings.notes(cell.run(asked).values())
        for note in notes:
            surface.current().note(note)
        self.sharing.after_cell(usage.surely_writes if error is None else ())
        self._sender.forget_the_dead()

    def _names_in_kernel(self) -> Collection[str]:
        return list(filter(self.sharing.has, self.sharing.namespace))

    def _names_in_ranks(self) -> whereabouts.Names:
        return self._group.ask_quietly(receiving.ListNames(), 5)
