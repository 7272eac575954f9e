"""`nbaccel test`: launches for real, and says which checks passed."""

import sys
from typing import Any

import click

from nbaccel._cli import flags


@flags.takes(*flags.HARDWARE)
@click.command()
def test(**given: Any) -> None:
    """Launch ranks on this machine, and compare their results with one process's."""
    settings = flags.explain(given).settings

    from nbaccel._driver.selftest import check as run_checks

    checks = run_checks(settings)
    width = max(len(check.name) for check in checks)
    for check in checks:
        verdict = click.style("ok    ", "green") if check.passed else click.style("FAILED", "red")
        click.echo(f"{verdict}  {check.name:<{width}}  {check.detail}")
    failed = sum(not check.passed for check in checks)
    click.echo(f"{failed} of {len(checks)} checks failed." if failed else "All checks passed.")
    sys.exit(1 if failed else 0)
