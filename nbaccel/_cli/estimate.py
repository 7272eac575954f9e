"""`nbaccel estimate-memory`: what a model needs on each device, and whether it fits."""

import dataclasses
import json
from typing import Any

import click

from nbaccel.errors import NbaccelError

_COUNT = click.IntRange(min=1)


@click.command("estimate-memory")
@click.argument("model")
@click.option("--batch-size", type=_COUNT, help="Samples on each device.")
@click.option(
    "--sequence-length",
    type=_COUNT,
    help="Tokens in each sample. With it, activations are counted too.",
)
@click.option("--num-devices", type=_COUNT, help="By default, the number of GPUs found.")
@click.option(
    "--device-memory",
    metavar="SIZE",
    help="The memory of each device, such as 16GiB. By default, that of the devices found.",
)
@click.option(
    "--optimizer", type=click.Choice(["adam", "momentum", "sgd"]), default="adam", show_default=True
)
@click.option("--lora-rank", type=_COUNT, default=8, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print each figure in bytes, as JSON.")
def estimate_memory(model: str, as_json: bool, **options: Any) -> None:
    """Show the memory that a model needs, to run and to train.

    MODEL is a name on the Hugging Face Hub, a folder or a safetensors file. No weights are loaded.
    """
    # It imports torch, which `--help` can do without.
    from nbaccel._bigmodel.estimate import survey

    try:
        estimate = survey.estimate_memory(model, **options)
    except (NbaccelError, OSError) as error:
        raise click.ClickException(str(error)) from error
    click.echo(json.dumps(dataclasses.asdict(estimate), indent=2) if as_json else estimate)
