"""What the user can do with the last cell: follow it, wait for it, stop it, or see it again."""

from collections.abc import Callable

from nbaccel._display import surface
from nbaccel._driver import keyboard
from nbaccel._driver.workers import WorkerGroup
from nbaccel._job import reports
from nbaccel._runtime.topology import on_machine
from nbaccel.errors import ConfigError, NbaccelError
from nbaccel.magics._background import BackgroundCell, LastCell, replay


class Following:
    """`finish` does what the end of a cell needs, which a background cell's thread cannot."""

    def __init__(self, group: WorkerGroup, finish: Callable[[BackgroundCell], None]) -> None:
        self._group, self._finish = group, finish
        self.last: LastCell | None = None
        self.running: BackgroundCell | None = None
        """Until the kernel has taken stock of its end."""

    def drop(self) -> None:
        """Take the ranks back from the background cell, which is left to itself."""
        running, self.running = self.running, None
        if running is not None:
            running.give_back()

    def _settle(self) -> None:
        ended = self.running
        assert ended is not None
        self.drop()
        try:
            self._finish(ended)
        except (NbaccelError, KeyboardInterrupt) as error:
            ended.last.error = error.with_traceback(None)
            ended.last.is_error_unseen = not isinstance(error, KeyboardInterrupt)

    def after_cell(self) -> None:
        if (running := self.running) is None:
            return
        if running.has_ended():
            self._settle()
            self._mention_unseen_error()
        elif running.question and not running.has_mentioned_question:
            running.has_mentioned_question = True
            rank = running.question.rank
            surface.current().note(
                f"rank {rank}{on_machine(rank)} waits at a breakpoint() or input() in the "
                "background. `%nbaccel show` lets you answer."
            )

    def _mention_unseen_error(self) -> None:
        if self.last and self.last.is_error_unseen:
            surface.current().note(
                f"In the background, {self.last.label} has failed. `%nbaccel show` has its error."
            )

    def wait(self, must_succeed: bool = False) -> None:
        """With `must_succeed`, an error that nobody has seen is raised, as Run All would stop."""
        if (running := self.running) is not None:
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
            self._settle()
        if (last := self.last) and last.error and last.is_error_unseen and must_succeed:
            last.is_error_unseen = False
            surface.current().note(f"This cell was not run, since {last.label} had failed:")
            raise last.error
        self._mention_unseen_error()

    def show(self) -> None:
        if (last := self.last) is None:
            raise ConfigError("These ranks have not run a %%distributed cell yet.")
        view, running = last.view(), self.running
        try:
            if running:
                running.follow(view, with_output=True)
            else:
                replay(view, last.backlog.events())
        except KeyboardInterrupt:
            view.leave()
            surface.current().note("No longer following. `%nbaccel interrupt` stops the cell.")
            return
        if running:
            self._settle()
        view.close(last.error is not None, isinstance(last.error, KeyboardInterrupt))
        last.is_error_unseen = False
        if isinstance(last.error, KeyboardInterrupt):
            surface.current().note(f"It was interrupted: {last.error}")
        elif last.error:
            raise last.error

    def interrupt(self) -> None:
        if (running := self.running) is None:
            raise ConfigError("No cell is running in the background.")
        self._group.interrupt()
        with keyboard.on_interrupt(lambda *_: self._group.interrupt()):
            running.has_ended(None)
        self._settle()
        if isinstance(error := running.last.error, KeyboardInterrupt):
            surface.current().note(f"Interrupted {running.last.label}: {error}")
        self._mention_unseen_error()
