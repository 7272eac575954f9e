"""The `nbaccel` command. Nothing imports torch until a subcommand runs."""

import warnings
from typing import Any

import click

from nbaccel import __version__
from nbaccel._cli import config, env, estimate, launch, runs, test
from nbaccel.errors import NbaccelError


class _Commands(click.Group):
    """Shows our errors and warnings as plain messages, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except NbaccelError as error:
                raise click.ClickException(str(error)) from None


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


@click.group(
    cls=_Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
@click.version_option(__version__, prog_name="nbaccel")
def main() -> None:
    """Train PyTorch models on several devices and machines."""


main.add_command(config.config)
main.add_command(env.env)
main.add_command(estimate.estimate_memory)
main.add_command(launch.launch)
main.add_command(runs.runs)
main.add_command(test.test)
