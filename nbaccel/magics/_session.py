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
from nbaccel.magics._background import BackgroundCell, LastCell, replay
from nbaccel.magics._code import Code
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
        self._last: LastCell | None = None
        self._background: BackgroundCell | None = None
        self._stamps_at_attach: Mapping[str, int] | None = None
        """Until the ranks have been free to say which variables they have."""

    def begin(self) -> "Session":
        try:
            self._process_state = process_state.capture()
            with attend(self.group) as cell:
                cell.run(dict.fromkeys(self.group.ranks, cells.Begin(self.name is not None)))
        except BaseException:
            self.group.close()
            raise
        return self

    def adopt(self, found: Attached) -> None:
        self.has_variables, self._stamps_at_attach = True, self._sharing.stamps()
        self._last = LastCell("the last kernel's cell", found.in_cell or self.group.ranks, None)
        if found.has_failed:
            self.health.assume_failure()
        if found.in_cell:
            job = Job(self.group, dict.fromkeys(found.in_cell), in_step=True, has_begun=True)
            self._background = BackgroundCell(
                self.group, job, self._last, self._stamps_at_attach, found.events
            )
            if not self._background.has_ended(0.5):
                surface.current().note("They are running a cell, which `%nbaccel show` follows.")
                return
            self._settle(self._background)
            self._mention_unseen_error()
        else:
            for rank, event in found.events:
                self._last.backlog.add(rank, event)
        with attend(self.group) as cell:
            self._adopt_variables(cell)

    def _adopt_variables(self, cell: Foreground) -> None:
        if self._stamps_at_attach is not None and not self.group.busy:
            self._exchange.adopt(cell, self._stamps_at_attach)
            self._stamps_at_attach = None

    def after_cell(self, usage: names.Usage, error: BaseException | None) -> None:
        self._exchange.after_cell(usage, error)
        if (running := self._background) is None:
            return
        if running.has_ended():
            self._settle(running)
            self._mention_unseen_error()
        elif running.question and not running.has_mentioned_question:
            running.has_mentioned_question = True
            surface.current().note(
                f"rank {running.question.rank} waits at a breakpoint() or input() in the "
                "background. `%nbaccel show` lets you answer."
            )

    def _mention_unseen_error(self) -> None:
        if self._last and self._last.is_error_unseen:
            surface.current().note(
                f"In the background, {self._last.label} has failed. `%nbaccel show` has its error."
            )

    def stop(self) -> None:
        if self._background is not None:
            self._background.give_back()
        with attend(self.group) as cell:
            cell.drive(self.group.stop())

    def leave(self) -> None:
        """Kept ranks go on without this kernel."""
        if self._background is not None:
            self._background.give_back()
        assert isinstance(self.group, KeptGroup)
        self.group.host.leave()

    @contextmanager
    def _attending(
        self, ranks: Sequence[int], show: Collection[int] | None = None, collective: bool = True
    ) -> Iterator[Foreground]:
        self.await_background()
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

    def await_background(self, must_succeed: bool = False) -> None:
        """With `must_succeed`, an error that nobody has seen is raised, as Run All would stop."""
        if (running := self._background) is not None:
            if not running.has_ended(0.1):
                surface.current().note(
                    f"Waiting for {running.last.label}, which the ranks are running in the "
                    "background. The stop button ends only the waiting; `%nbaccel interrupt` "
                    "stops that cell."
                )
                view = running.last.view()
                try:
                    running.follow(view, with_output=False)
                except KeyboardInterrupt:
                    raise reports.interruption("the background cell goes on.") from None
                finally:
                    view.leave()
            self._settle(running)
        if (last := self._last) and last.error and last.is_error_unseen and must_succeed:
            last.is_error_unseen = False
            surface.current().note(f"This cell was not run, since {last.label} had failed:")
            raise last.error
        self._mention_unseen_error()

    def _settle(self, ended: BackgroundCell) -> None:
        """Do what the end of a cell needs, which the thread could not."""
        self._background, last = None, ended.last
        ended.give_back()
        try:
            with (
                self._exchange.explaining_names(),
                self._sharing.as_of(ended.stamps),
                attend(self.group, last.ranks, last.show) as cell,
                self._taking_stock(cell),
            ):
                self._finish(cell, ended.job, last.ranks)
        except (NbaccelError, KeyboardInterrupt) as error:
            last.error = error.with_traceback(None)
            last.is_error_unseen = not isinstance(error, KeyboardInterrupt)

    def show(self) -> None:
        if (last := self._last) is None:
            raise ConfigError("These ranks have not run a %%distributed cell yet.")
        view, running = last.view(), self._background
        try:
            running.follow(view, with_output=True) if running else replay(
                view, last.backlog.events()
            )
        except KeyboardInterrupt:
            view.leave()
            surface.current().note("No longer following. `%nbaccel interrupt` stops the cell.")
            return
        if running:
            self._settle(running)
        view.close(last.error is not None, isinstance(last.error, KeyboardInterrupt))
        last.is_error_unseen = False
        if isinstance(last.error, KeyboardInterrupt):
            surface.current().note(f"It was interrupted: {last.error}")
        elif last.error:
            raise last.error

    def interrupt(self) -> None:
        if (running := self._background) is None:
            raise ConfigError("No cell is running in the background.")
        self.group.interrupt()
        with keyboard.on_interrupt(lambda *_: self.group.interrupt()):
            running.has_ended(None)
        self._settle(running)
        if isinstance(error := running.last.error, KeyboardInterrupt):
            surface.current().note(f"Interrupted {running.last.label}: {error}")
        self._mention_unseen_error()

    def _catch_up(self, cell: Foreground) -> None:
        """Tell the ranks what has changed in the kernel's process."""
        was_active, reloaded = self._exchange.begin(), self._reloads.take()
        before = self._process_state
        now = process_state.capture(
            None if was_active or reloaded or not before else before.overrides
        )
        if reloaded or now != before:
            self._process_state = now
            cell.run(dict.fromkeys(self.group.free_ranks, receiving.Follow(now, reloaded)))

    def run(
        self, code: Code, ranks: Sequence[int], show: Collection[int] | None, background: bool
    ) -> None:
        self.await_background(must_succeed=True)
        last = LastCell(code.source.label, ranks, show)
        try:
            job = self._run(code, last, background)
        except (NbaccelError, KeyboardInterrupt) as error:
            last.error = error
            raise
        if background:
            self._background = BackgroundCell(self.group, job, last, self._sharing.stamps())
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
            self.last_places, self.has_variables, self._last = {}, True, last
            job = cell.start(tasks)
            if not background:
                self._finish(cell, job, ranks, last.backlog)
        return job

    def _finish(
        self, cell: Foreground, job: Job, ranks: Sequence[int], backlog: Backlog | None = None
    ) -> None:
        try:
            cell.backlog = backlog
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
        self.await_background()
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
        if self._background is not None:
            return reports.stacks(self._background.locate())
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
