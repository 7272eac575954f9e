"""The ranks that `%%distributed` keeps running, and what can be asked of them."""

import __future__

import ast
import itertools
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbaccel._driver import keyboard
from nbaccel._driver.foreground import Foreground, attend
from nbaccel._driver.workers import WorkerGroup
from nbaccel._host.plan import Plan
from nbaccel._job import reports
from nbaccel._job.diagnosis import Gone, Place
from nbaccel._protocol.messages import Done
from nbaccel._runtime import sources
from nbaccel._runtime.topology import name_ranks
from nbaccel._serialization import functions, process_state, unpacking
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel.errors import ConfigError, NbaccelError
from nbaccel.magics._health import Health
from nbaccel.magics._sharing import modules, names
from nbaccel.magics._sharing.exchange import Exchange
from nbaccel.magics._tasks import cells, receiving

_cell_numbers = itertools.count(1)


class Code:
    """A cell's text, compiled once here so that a syntax error needs no ranks."""

    def __init__(self, shell: Any, line: str, body: str) -> None:
        self.filename = f"<distributed-{next(_cell_numbers)}>"
        # With these, line numbers are those of the cell as the user sees it.
        blank = body[: len(body) - len(body.lstrip())].count("\n")
        label = sources.running_cell()
        with _shown_as_in_a_cell(label, body.splitlines()[blank:], first=2 + blank):
            text = shell.input_transformer_manager.transform_cell(body)
        lines = (f"# %%distributed {line}\n", *["\n"] * blank, *text.splitlines(keepends=True))
        self.source = sources.Source(label, lines)
        sources.remember({self.filename: self.source})
        self.flags = shell.compile.flags & __future__.annotations.compiler_flag
        with _shown_as_in_a_cell(label, lines, first=1):
            tree = ast.parse("".join(lines), self.filename)
            cells.compile_cell(tree, self.filename, self.flags)
        self.usage = names.analyse(tree)


@contextmanager
def _shown_as_in_a_cell(label: str, lines: Sequence[str], first: int) -> Iterator[None]:
    """IPython shows every frame above a `SyntaxError` from a magic, so raise a namesake."""
    try:
        yield
    except SyntaxError as error:
        number = error.lineno or 1
        error.text = error.text or "".join(lines[number - 1 : number])
        *excerpt, _ = traceback.format_exception_only(error)[1:] or [""]
        where = f"{label}, line {number + first - 1}"
        namesake = type(type(error).__name__, (NbaccelError,), {})(error.msg)
        namesake._remote_traceback = f"  \x1b[32m{where}\x1b[0m\n{''.join(excerpt)}"
        raise namesake from None


class Session:
    def __init__(self, shell: Any, plan: Plan) -> None:
        self.plan = plan
        self.transform = shell.input_transformer_manager.transform_cell
        self._process_state = process_state.capture()
        self.group = WorkerGroup(plan, SharedObjects())
        self._exchange = Exchange(shell, self.group)
        self._sharing = self._exchange.sharing
        self.health = Health(self.group, self._sharing)
        self._reloads = modules.Reloads()
        self.last_places: dict[int, Place] = {}
        self.has_variables = False
        """Whether a cell has run, so that the ranks may hold what the kernel does not."""
        try:
            with attend(self.group) as cell:
                cell.run(dict.fromkeys(self.group.ranks, cells.Begin()))
        except BaseException:
            self.group.close()
            raise

    def after_cell(self, usage: names.Usage, error: BaseException | None) -> None:
        self._exchange.after_cell(usage, error)

    def stop(self) -> None:
        with attend(self.group) as cell:
            cell.drive(self.group.stop())

    @contextmanager
    def _attending(
        self, ranks: Sequence[int], show: Collection[int] | None = None, collective: bool = True
    ) -> Iterator[Foreground]:
        with attend(self.group, ranks, show) as cell:
            self.health.make_ready(cell, ranks, collective)
            try:
                yield cell
            except BaseException as error:
                if cell.intervened:
                    self.last_places = cell.places
                    reports.extend(error, self.health.after_failure(cell))
                raise
            if cell.intervened:
                self.health.after_failure(cell)

    def _catch_up(self, cell: Foreground) -> None:
        """Tell the ranks what has changed in the kernel's process."""
        was_active, reloaded = self._exchange.begin(), self._reloads.take()
        now = process_state.capture(
            None if was_active or reloaded else self._process_state.overrides
        )
        if reloaded or now != self._process_state:
            self._process_state = now
            cell.run(dict.fromkeys(self.group.free_ranks, receiving.Follow(now, reloaded)))

    def run(self, code: Code, ranks: Sequence[int], show: Collection[int] | None) -> None:
        usage, sharing = code.usage, self._sharing
        with self._exchange.explaining_names(), self._attending(ranks, show) as cell:
            self._catch_up(cell)
            self._exchange.deliver(cell, ranks, usage)
            used = map(sharing.namespace.get, usage.reads | usage.guessed)
            submodules = functions.submodules(used, usage.attributes)
            tasks = {
                rank: cells.Cell(
                    code.filename,
                    code.source,
                    code.flags,
                    submodules,
                    sharing.outdated(rank),
                    frozenset(usage.writes),
                    frozenset(usage.surely_writes),
                )
                for rank in ranks
            }
            self.last_places, self.has_variables = {}, True
            try:
                cell.run_with_other_machines(tasks)
            finally:
                for rank in ranks:
                    if isinstance(outcome := self.group[rank].outcome, Done):
                        sharing.assigned_in_rank(rank, outcome.value or ())
                        cell.intervened |= outcome.exited
                self.health.note_outcomes(ranks)

    def push(self, names: Sequence[str], ranks: Sequence[int]) -> None:
        self._exchange.require_in_kernel(names)
        with self._attending(ranks, collective=False) as cell:
            self._catch_up(cell)
            self._exchange.push(cell, ranks, names)
            cell.run({rank: cells.Review(self._sharing.outdated(rank)) for rank in ranks})

    def pull(self, names: Sequence[str], ranks: Sequence[int], as_list: bool) -> None:
        with self._attending(ranks, collective=False) as cell:
            self._exchange.require_in_ranks(cell, ranks, names)
            if set(ranks) & set(self.health.damaged):
                cell.view.note(self.health.damage())
            free = self.group.free_ranks
            payloads = cell.run(
                {r: receiving.PackVariables(tuple(names), r in ranks, as_list) for r in free}
            )
            by_rank = []
            for rank in ranks:
                label = ", ".join(names)
                with keyboard.interruptible():
                    brought, left = unpacking.in_kernel(payloads[rank], self.group.shared, label)
                by_rank.append(brought)
                if left:
                    cell.view.note(unpacking.describe(left, f"rank {rank}'s variables"))
            pulled = {n: [each[n] for each in by_rank] if as_list else by_rank[0][n] for n in names}
            # A placeholder for a whole variable is not worth what the kernel has under that name.
            pulled = {n: v for n, v in pulled.items() if not isinstance(v, unpacking.LeftBehind)}
            self._exchange.take_pulled(cell, ranks, pulled)

    def debug(self, rank: int | None) -> None:
        failed = self.health.failed_ranks
        if not failed:
            raise ConfigError(
                "The last %%distributed cell did not fail, so there is nothing to debug."
            )
        rank = failed[0] if rank is None else rank
        if rank not in failed:
            raise ConfigError(
                f"rank {rank} raised nothing in the last cell; {name_ranks(failed)} did."
            )
        with attend(self.group, [rank]) as cell:
            self.health.make_ready(cell, [rank], collective=False)
            cell.run({rank: cells.PostMortem()})

    def stacks(self) -> str:
        with attend(self.group) as cell:
            cell.catch_up()
            now = cell.drive(self.group.locate(self.group.busy))
        idle = {s.rank: Gone("is idle" if s.alive else "has died") for s in self.group.states}
        dead = {s.rank: s.death.stack for s in self.group.states if s.death and s.death.stack}
        last = {r: p for r, p in {**self.last_places, **dead}.items() if r not in now}
        parts = [reports.stacks({**idle, **now})]
        if last:
            parts += ["When the last cell stopped:", reports.stacks(last)]
        return "\n".join(parts)
