"""`nbaccel runs`: lists, follows, stops and deletes background runs."""

import sys
from typing import TYPE_CHECKING

import click

from nbaccel._driver.background import tables
from nbaccel._runs import folder

if TYPE_CHECKING:
    from nbaccel._driver.background.run import Run


def _attach(name: str) -> "Run":
    from nbaccel._driver.background.run import attach

    return attach(name)


@click.group(invoke_without_command=True)
@click.pass_context
def runs(context: click.Context) -> None:
    """List, follow, stop and delete background runs."""
    if context.invoked_subcommand is None:
        context.invoke(list_runs)


@runs.command("list")
def list_runs() -> None:
    """List the runs, oldest first."""
    click.echo(tables.listing(folder.listed()).text)


@runs.command()
@click.argument("name")
def follow(name: str) -> None:
    """Print a run's output until it is over. Ctrl-C ends only the following.

    The exit status is 1 if the run has failed, was stopped or is lost.
    """
    run = _attach(name)
    run.show()
    sys.exit(int(run.status in ("failed", "stopped", "lost")))


@runs.command()
@click.argument("names", nargs=-1, required=True)
@click.option("--timeout", default=30.0, show_default=True, help="Seconds until ranks are killed.")
def stop(names: tuple[str, ...], timeout: float) -> None:
    """Interrupt runs, so that their `finally` blocks can save, and wait for their end."""
    # The queued ones first, or each would start as the one before it ends.
    for run in sorted(map(_attach, names), key=lambda each: each.status != "queued"):
        run.stop(timeout)


@runs.command()
@click.argument("names", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Remove the folders of runs that are over, with their results."""
    for run in list(map(_attach, names)):
        run.delete()
