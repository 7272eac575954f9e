"""The ranks that `%%distributed` keeps running, and what can be asked of them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from nbaccel._display import surface
from nbaccel._display.backlog import Backlog
from nbaccel._driver import keyboard
from nbaccel._driver.background.kept import KeptGroup
from nbaccel._driver.foreground import Foreground, attend
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job import reports
from nbaccel._job.diagnosis import Gone, Place
from nbaccel._job.job import Job
from nbaccel._protocol.messages import Done
from nbaccel._runs.requests import Attached
from nbaccel._runtime.topology import name_ranks
from nbaccel._serialization import functions, process_state, unpacking
from nbaccel.errors import ConfigError, NbaccelError
from nbaccel.magics._background import BackgroundCell, LastCell
from nbaccel.magics._code import Code
from nbaccel.magics._following import Following
from nbaccel.magics._health import Health
from nbaccel.magics._sharing import modules, names
from nbaccel.magics._sharing.exchange import Exchange
from nbaccel.magics._tasks import cells, receiving


class Session:
    def __init__(self, shell: Any, group: WorkerGroup) -> None:
        """Call `begin` next for new ranks, or `adopt` for those that another kernel has left."""
        self.group, self.plan = group, group.plan
        self.name = group.name if isinstance(group, KeptGroup) else None
        """Under which the ranks outlive the kernel."""
        self.transform = shell.input_transformer_manager.transform_cell
        self._process_state: process_state.ProcessState | None = None
        self._exchange = Exchange(shell, self.group)
        self._sharing = self._exchange.sharing
        self.health = Health(self.group, self._sharing)
        self._reloads = modules.Reloads()
        self.last_places: dict[int, Place] = {}
        self.has_variables = False
        """Whether a cell has run, so that the ranks may hold what the kernel does not."""
        self.following = Following(group, self._finish_background)
        self._stamps_at_attach: Mapping[str, int] | None = None
        """Until the ranks have been free to say which variables they have."""

    def begin(self) -> "Session":
        try:
            self._process_state = self.group.kernel_state()
            with attend(self.group) as cell:
                begin = cells.Begin(self.name is not None, self.plan.is_scheduled)
                cell.run(dict.fromkeys(self.group.ranks, begin))
        except BaseException:
            self.group.close()
            raise
        return self

    def adopt(self, found: Attached) -> None:
        self.has_variables, self._stamps_at_attach = True, self._sharing.stamps()
        last = LastCell("the last kernel's cell", found.in_cell or self.group.ranks, None)
        self.following.last = last
        if found.has_failed:
            self.health.assume_failure()
        if found.in_cell:
            job = Job(self.group, dict.fromkeys(found.in_cell), in_step=True, has_begun=True)
            running = BackgroundCell(self.group, job, last, self._stamps_at_attach, found.events)
            self.following.running = running
            if not running.has_ended(0.5):
                surface.current().note("They are running a cell, which `%nbaccel show` follows.")
                return
            self.following.wait()
        else:
            for rank, event in found.events:
                last.backlog.add(rank, event)
        with attend(self.group) as cell:
            self._adopt_variables(cell)

    def _adopt_variables(self, cell: Foreground) -> None:
        if self._stamps_at_attach is not None and not self.group.busy:
            self._exchange.adopt(cell, self._stamps_at_attach)
            self._stamps_at_attach = None

    def after_cell(self, usage: names.Usage, error: BaseException | None) -> None:
        self._exchange.after_cell(usage, error)
        self.following.after_cell()

    def stop(self) -> None:
        self.following.drop()
        with attend(self.group) as cell:
            cell.drive(self.group.stop())

    def leave(self) -> None:
        """Kept ranks go on without this kernel."""
        self.following.drop()
        assert isinstance(self.group, KeptGroup)
        self.group.host.leave()

    @contextmanager
    def _attending(
        self, ranks: Sequence[int], show: Collection[int] | None = None, collective: bool = True
    ) -> Iterator[Foreground]:
        self.following.wait()
        with attend(self.group, ranks, show) as cell:
            self.health.make_ready(cell, ranks, collective)
            self._adopt_variables(cell)
            with self._taking_stock(cell):
                yield cell

    @contextmanager
    def _taking_stock(self, cell: Foreground) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if cell.intervened:
                self.last_places = cell.places
                reports.extend(error, self.health.after_failure(cell))
            raise
        if cell.intervened:
            self.health.after_failure(cell)

    def _finish_background(self, ended: BackgroundCell) -> None:
        with (
            self._exchange.explaining_names(),
            self._sharing.as_of(ended.stamps),
            attend(self.group, ended.last.ranks, ended.last.show) as cell,
            self._taking_stock(cell),
        ):
            self._finish(cell, ended.job, ended.last.ranks)

    def _catch_up(self, cell: Foreground) -> None:
        """Tell the ranks what has changed in the kernel's process."""
        was_active, reloaded = self._exchange.begin(), self._reloads.take()
        before = self._process_state
        now = self.group.kernel_state(
            None if was_active or reloaded or not before else before.overrides
        )
        if reloaded or now != before:
            self._process_state = now
            cell.run(dict.fromkeys(self.group.free_ranks, receiving.Follow(now, reloaded)))

    def run(
        self, code: Code, ranks: Sequence[int], show: Collection[int] | None, background: bool
    ) -> None:
        self.following.wait(must_succeed=True)
        last = LastCell(code.source.label, ranks, show)
        try:
            job = self._run(code, last, background)
        except (NbaccelError, KeyboardInterrupt) as error:
            last.error = error
            raise
        if background:
            self.following.running = BackgroundCell(self.group, job, last, self._sharing.stamps())
            surface.current().note("Running in the background. `%nbaccel show` follows it.")

    def _run(self, code: Code, last: LastCell, background: bool) -> Job:
        usage, sharing, ranks, show = code.usage, self._sharing, last.ranks, last.show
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
            self.last_places, self.has_variables, self.following.last = {}, True, last
            job = cell.start(tasks)
            if not background:
                self._finish(cell, job, ranks, last.backlog)
        return job

    def _finish(
        self, cell: Foreground, job: Job, ranks: Sequence[int], backlog: Backlog | None = None
    ) -> None:
        try:
            cell.backlog = backlog
            with self.group.naming_eviction(), self.group.in_foreground():
                cell.follow(job)
        finally:
            cell.backlog = None
            for rank in ranks:
                if isinstance(outcome := self.group[rank].outcome, Done):
                    self._sharing.assigned_in_rank(rank, outcome.value or ())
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
        self.following.wait()
        failed = self.health.failed_ranks
        if not failed:
            raise ConfigError(
                "The last %%distributed cell did not fail, so there is nothing to debug."
            )
        rank = failed[0] if rank is None else rank
        if rank not in failed:
            raise ConfigError(
                f"{name_ranks([rank])} raised nothing in the last cell; {name_ranks(failed)} did."
            )
        with attend(self.group, [rank]) as cell:
            self.health.make_ready(cell, [rank], collective=False)
            cell.run({rank: cells.PostMortem()})

    def stacks(self) -> str:
        if self.following.running is not None:
            return reports.stacks(self.following.running.locate())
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
