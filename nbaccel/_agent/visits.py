"""Carries out a `pull` or a `call` on paused ranks, and leaves them fit to train on."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from nbaccel._config import values
from nbaccel._driver import repair
from nbaccel._driver.foreground import Foreground
from nbaccel._job import stopping
from nbaccel._job.job import Job
from nbaccel._runs.outcome import Error, Outcome
from nbaccel._runs.requests import Visit
from nbaccel._runtime.topology import name_ranks
from nbaccel._worker import visits
from nbaccel.errors import ConfigError, NbaccelError, RunError


def perform(cell: Foreground, visit: Visit) -> tuple[Outcome, str]:
    """Also gives the reason, if there is one, why the training cannot go on."""
    group, error = cell.group, NbaccelError()
    wanted = group.ranks if visit.all_results else group.ranks[:1]
    cell.intervened = False
    try:
        variables = cell.run(dict.fromkeys(group.ranks, visits.ListVariables()))
        _require(visit.names, {r: variables[r] for r in (variables if visit.function else wanted)})
        tasks = {
            rank: visits.Visit(visit.names, visit.function, visit.known, rank in wanted)
            for rank in group.ranks
        }
        packed = cell.follow(Job(group, tasks, in_step=True))
        return Outcome("finished", {rank: packed[rank] for rank in wanted}), ""
    except NbaccelError as raised:
        error = raised
    except KeyboardInterrupt as interruption:
        error = RunError(f"The call was interrupted: {interruption}")
    described = Error.of(error, group.states)
    if not cell.intervened:
        return Outcome("failed", error=described), ""
    trouble = _recover(cell)
    message = f"{described.message}\n{trouble or 'The run goes on.'}"
    return Outcome("failed", error=replace(described, message=message)), trouble


def _require(names: Collection[str], variables: Mapping[int, Collection[str]]) -> None:
    for name in names:
        if lacking := [rank for rank in variables if name not in variables[rank]]:
            own = sorted(each for each in variables[lacking[0]] if not each.startswith("_"))
            hint = values.suggestion(name, own) or f" It has {', '.join(own[:40])}."
            raise ConfigError(
                f"The function has no variable `{name}` on {name_ranks(lacking)} now.{hint}"
            )


def _recover(cell: Foreground) -> str:
    """Returns why it could not. The ranks are at one update, so no replica needs to be copied."""
    group = cell.group
    while group.busy:
        group.interrupts = 0
        cell.drive(stopping.await_stragglers(group, group.states))
    group.interrupts = 0
    if dead := [state.rank for state in group.states if not state.alive]:
        return f"The run cannot go on, since {name_ranks(dead)} died in a call."
    try:
        conditions = cell.run(dict.fromkeys(group.ranks, repair.Examine()))
        if not repair.needs_new_groups(conditions):
            return ""
        if strategies := sorted({name for each in conditions.values() for name in each.strategies}):
            return (
                "The run cannot go on: a call left the ranks in different collectives, from which "
                f"{' and '.join(strategies)} cannot recover."
            )
        repair.regroup(cell, conditions)
        cell.run(dict.fromkeys(group.ranks, repair.Realign({})))
    except (NbaccelError, KeyboardInterrupt) as error:
        return f"The run cannot go on: the ranks could not be joined up after a call. {error}"
    return ""
