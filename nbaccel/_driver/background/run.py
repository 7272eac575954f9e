"""`Run`: a handle on a background run, for any kernel of its user."""

import inspect
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from nbaccel._display import history, surface
from nbaccel._display.history import Series
from nbaccel._driver import arguments
from nbaccel._driver.background import mirrors, references, tables, watching
from nbaccel._driver.tracebacks import without_inner_frames
from nbaccel._runs import folder, outcome, sockets
from nbaccel._runs.folder import RunFolder, Status
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.requests import Collect, Halt, Stacks, Visit
from nbaccel._timing import report
from nbaccel.errors import ConfigError, LaunchTimeoutError, MachineError, RunError

_POLL = 0.02
_ENDING_SECONDS = 60.0
"""For killed ranks to give up their devices, and for the outcome to reach the disk."""


class Run:
    """A function that runs, or has run, in the background.

    `notebook_launcher(..., background=True)`, `attach`, `map` and `runs` give these. All that it
    knows is in the run's folder, so it may be dropped at any time.
    """

    def __init__(self, _folder: RunFolder) -> None:
        self._folder = _folder

    @property
    def name(self) -> str:
        """What `attach` takes."""
        return self._folder.name

    @property
    def status(self) -> Status:
        """One of "queued", "running", "finished", "failed", "stopped" and "lost".

        A run on other machines is "disconnected" while they cannot be reached.
        """
        mirrors.reconnect(self._folder, patiently=True)
        return self._folder.status()

    @property
    def metrics(self) -> list[dict[str, float]]:
        """A dict for each logged step, with `"step"` and the means over the ranks."""
        return history.rows(self.history())

    @without_inner_frames
    def result(self, timeout: float | None = None) -> Any:
        """Wait for the run's end. An interrupt ends only the waiting.

        Args:
            timeout: Seconds after which to raise `LaunchTimeoutError`. The run goes on.

        Returns:
            What `notebook_launcher` would have returned. What it would have raised is raised, and
            a `RunError` if the run was lost, or was stopped before it had returned.
        """
        self._require_function()
        if timeout is not None and timeout != 0:
            arguments.check_seconds("timeout", timeout)
        if not self._await_end(math.inf if timeout is None else timeout):
            raise LaunchTimeoutError(
                f"The run {self.name!r} is still {self.status} after {timeout:g} s."
            )
        ending = self._outcome()
        for note in () if ending.error else ending.notes:
            surface.current().note(note)
        shared = references.of(self._folder).shared
        return ending.result(shared, self._folder.description.all_results)

    @without_inner_frames
    def show(self) -> None:
        """Replay the output, bars and charts, and follow them to the run's end.

        An interrupt ends only the following. A rank's `breakpoint()` or `input()` prompts here.
        """
        self._require_function()
        try:
            watching.follow(self._folder)
        except KeyboardInterrupt:
            surface.current().note(f"No longer following {self.name!r}, which goes on.")
            return
        if error := self._outcome().error:
            shown = "\n".join(filter(None, [error.traceback, f"{error.kind}: {error.message}"]))
            surface.current().write("stderr", f"{shown}\n")

    def output(self) -> str:
        """All the text so far, with nothing left out.

        Returns:
            The ranks' lines, merged and labelled as in a cell.
        """
        self._catch_up()
        return watching.text(self._folder)

    def history(self, rank: int | None = None) -> dict[str, Series]:
        """What `nbaccel.history` would give for this run so far.

        Args:
            rank: Whose values to give. By default each is the mean over the ranks that logged it.

        Returns:
            For each name, its `steps` and `values` as NumPy arrays.
        """
        self._catch_up()
        return history.series_of(watching.logged(self._folder), rank)

    def report(self) -> report.Report:
        """What `nbaccel.report` would give for this run so far.

        Returns:
            Where each rank's time has gone. While it runs, that may be a minute old.
        """
        self._catch_up()
        if not (timings := watching.timings(self._folder)):
            raise RunError(f"The run {self.name!r} is {self.status}, and has nothing to report.")
        return report.of(timings)

    @without_inner_frames
    def pull(self, name: str) -> Any:
        """A variable of the running function, as it is after the next optimizer step.

        Example:
            >>> model = run.pull("model")

        Args:
            name: A local variable of the function, or else of one that it has called, or a global.

        Returns:
            Rank 0's value: on the CPU, without wrappers, and whole even if it is sharded.
        """
        if not (isinstance(name, str) and name.isidentifier()):
            raise ConfigError(
                f"pull takes a variable's name, and was given {name!r:.80}. For a part of one, "
                "use `call`, as in `run.call(lambda trainer: trainer.model)`."
            )
        return self._visit((name,), None, False)

    @without_inner_frames
    def call(self, fn: Callable[..., Any], results: Literal["main", "all"] = "main") -> Any:
        """Run `fn` on every rank after the same optimizer step, so it may use collectives.

        An error in `fn` is raised here, and the run goes on.

        Example:
            >>> run.call(lambda optimizer: optimizer.param_groups[0].update(lr=1e-4))

        Args:
            fn: Its parameters are given the running function's variables of those names. One with
                a default keeps it. Its globals are the kernel's.
            results: "all" returns a list with each rank's value.

        Returns:
            What `fn` returned on rank 0.
        """
        arguments.check_results(results)
        return self._visit(_parameters(fn), fn, results == "all")

    @without_inner_frames
    def stacks(self) -> str:
        """Where each rank is now.

        Returns:
            Their Python stacks, from your own code on.
        """
        answer = self._ask(Stacks())
        if answer.error:
            raise RunError(answer.error.message)
        return _Text(answer.notes[0])

    @without_inner_frames
    def stop(self, timeout: float = 30.0) -> None:
        """Interrupt the ranks, so that their `finally` blocks can save, and wait for their end.

        Args:
            timeout: Seconds after which they are killed.
        """
        arguments.check_seconds("timeout", timeout)
        mirrors.require_connected(self._folder)
        if not self._folder.path.exists() or self._folder.is_over():
            return
        with suppress(EOFError, ConnectionError):
            sockets.connect(self._folder).send(Halt(timeout))
        try:
            has_ended = self._await_end(timeout + _ENDING_SECONDS)
        except RunError:  # Kept ranks leave no folder.
            return
        mirrors.require_connected(self._folder)
        if not has_ended:
            raise RunError(
                f"The agent of {self.name!r} does not answer. Its process id is in "
                f"{self._folder.path / 'agent.lock'}, and its ranks end with it."
            )
        for note in self._outcome().notes:
            surface.current().note(note)

    @without_inner_frames
    def delete(self) -> None:
        """Remove the run's folder, with its result. A run that has not ended is refused."""
        if trouble := mirrors.reconnect(self._folder):
            surface.current().note(f"{trouble}\nOnly its folder on this machine is removed.")
        elif not self._folder.path.exists():  # Kept ranks that have ended leave none.
            return
        elif not self._folder.is_over():
            raise RunError(f"The run {self.name!r} is {self.status}. Call stop() first.")
        self._folder.remove()
        references.forget(self._folder)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other._folder.description == self._folder.description

    def __hash__(self) -> int:
        return hash(self._folder.description.id)

    def __repr__(self) -> str:
        return tables.summary(self._folder).text

    def _repr_html_(self) -> str:
        return tables.summary(self._folder).html

    def _require_function(self) -> None:
        self._folder.require()
        if self._folder.description.kept:
            raise RunError(
                f"{self.name!r} names kept ranks, which run cells. Use `%nbaccel attach`, and then "
                "`%nbaccel show` or `%nbaccel pull`."
            )

    def _catch_up(self) -> None:
        self._require_function()
        if trouble := mirrors.reconnect(self._folder, patiently=True):
            surface.current().note(trouble)

    def _await_end(self, seconds: float) -> bool:
        start, has_said, told = time.monotonic(), False, ""
        while (state := self._folder.state()) in ("queued", "running", "asking", "disconnected"):
            if state == "disconnected":
                if not (trouble := mirrors.reconnect(self._folder, patiently=True)):
                    continue
                if trouble != told:
                    surface.current().note(told := trouble)
            if (waited := time.monotonic() - start) >= seconds:
                return False
            if state == "asking" and not has_said and waited > 1:
                has_said = True
                surface.current().note(f"The run {self.name!r} {tables.ASKING}")
            time.sleep(min(_POLL + waited / 100, 0.5))
        return True

    def _outcome(self) -> Outcome:
        with suppress(EOFError):
            if not self._folder.outcome.exists() and self._folder.has_agent:
                return watching.ask(self._folder, Collect())
        try:
            return outcome.load(self._folder)
        except FileNotFoundError:
            return Outcome.refusal(
                f"The run {self.name!r} is lost: its agent was killed, or its machine restarted. "
                "No rank is left. Its output() and history() can still be read.",
                "lost",
            )

    def _ask(self, request: object) -> Outcome:
        self._require_function()
        mirrors.require_connected(self._folder)
        with suppress(EOFError):
            if not self._folder.is_over():
                return watching.ask(self._folder, request)
        if self._folder.state() == "disconnected":
            raise MachineError(f"The link to {self.name!r} broke before it had answered.")
        self._await_end(_ENDING_SECONDS)
        raise RunError(
            f"The run {self.name!r} is over, and has no ranks to ask: its status is "
            f"{self.status!r}. result() gives what it returned or raised."
        )

    def _visit(
        self, names: tuple[str, ...], function: Callable[..., Any] | None, all_results: bool
    ) -> Any:
        known = references.of(self._folder)
        packed = known.pack(function, self._folder.description.ranks) if function else None
        visit = Visit(names, packed, known.shared.definitions(), all_results)
        return self._ask(visit).result(known.shared, all_results)


@without_inner_frames
def attach(name: str) -> Run:
    """Find a background run, from any kernel or script of the user who launched it.

    Args:
        name: As `runs` lists it.

    Returns:
        The run, whether it is queued, running or over.
    """
    run = Run(folder.find(name))
    if trouble := mirrors.reconnect(run._folder):
        surface.current().note(trouble)
    return run


class _Text(str):
    """As a cell's value it shows its lines."""

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        printer.text(str(self))


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those that are to be filled in."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        raise ConfigError(
            "call takes a function whose parameters name the run's variables, as in "
            "`run.call(lambda model: model.training)`."
        ) from None
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    names = tuple(each.name for each in named if each.default is each.empty)
    arguments.check_call(function, (), dict.fromkeys(names))
    return names
