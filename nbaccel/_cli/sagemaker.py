"""`nbaccel launch` with Accelerate's config file for SageMaker: the script runs in a job there."""

import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nbaccel._cli import flags
from nbaccel._config import dialect, files, resolve, schema
from nbaccel._config.values import Invalid, anything, choice, flag, integer, text, word
from nbaccel._protocol.script import Kind
from nbaccel.errors import ConfigError

if TYPE_CHECKING:
    from nbaccel._targets.sagemaker import TrainingJob

_POLL_SECONDS = 2.0
_ESTIMATOR = {
    **dict.fromkeys(("volume_size", "max_run", "max_wait"), integer(1)),
    **dict.fromkeys(("output_path", "checkpoint_s3_uri"), text),
    **dict.fromkeys(("subnets", "security_group_ids", "tags", "environment"), anything),
    "use_spot_instances": flag,
}
_KEYS = {
    **dict.fromkeys(("ec2_instance_type", "iam_role_name", "image_uri", "profile", "region"), text),
    **dict.fromkeys(("base_job_name", "pytorch_version", "py_version"), text),
    **dict.fromkeys(("transformers_version", "sagemaker_inputs_file"), text),
    "sagemaker_metrics_file": text,
    "compute_environment": anything,
    "distributed_type": choice("NO", "DATA_PARALLEL", aliases={"false": "NO"}),
    "additional_args": schema.section(_ESTIMATOR),
}


def read(config_file: str | None) -> dict[str, Any] | None:
    """The file's keys, if it is one for SageMaker. What is wrong with any other is said later."""
    with suppress(OSError, Invalid), open(files.location(config_file), "rb") as file:
        if data := file.read(files.MAX_BYTES):
            from nbaccel._config import documents

            document = {word(key): value for key, value in documents.parse(data).items()}
            if word(document.get("compute_environment", "")) == "amazon_sagemaker":
                return document
    return None


def launch(
    document: Mapping[str, Any],
    given: Mapping[str, Any],
    kind: Kind | None,
    script: str,
    arguments: tuple[str, ...],
) -> int:
    """The exit status. The script's whole folder goes along, and is its working folder."""
    from nbaccel._targets.sagemaker import SageMaker

    if kind not in ("script", None):
        raise ConfigError("SageMaker runs a script or a notebook, not a module or a program.")
    try:
        own = schema.read_keys({k: v for k, v in document.items() if k in _KEYS}, _KEYS)
        saved = dialect.translate({k: v for k, v in document.items() if k not in _KEYS})
        for key in {"ec2_instance_type", "iam_role_name"} - own.keys():
            raise Invalid(f"{key} is missing.")
    except Invalid as problem:
        raise ConfigError(f"{files.location(given['config_file'])}: {problem}") from None
    settings = flags.explain(given, saved).settings
    if own.get("distributed_type") == "NO" and settings.num_processes is None:
        settings = replace(settings, num_processes=settings.num_machines)
    settings.processes_per_machine  # noqa: B018 (it refuses a number that cannot be shared)
    folder, (framework, requirements) = Path(script).absolute().parent, _framework(own)
    if (folder / "requirements.txt").exists():
        requirements.append("-r code/requirements.txt")
    target = SageMaker(
        own["iam_role_name"],
        own["ec2_instance_type"],
        settings.num_machines,
        requirements=requirements + ["nbclient", "ipykernel"] * (kind is None),
        **_options(own),
    )
    environment = target._variables() | resolve.for_ranks(settings)
    order = {"environment": environment, "command": ["--", Path(script).name, *arguments]}
    from nbaccel._driver import far  # It imports torch, which `--help` should not wait for.

    with far.watched() as watcher:
        job = target._submit(order, dict(_contents(folder, "code")), framework, watcher)
    click.echo(
        f"nbaccel: submitted SageMaker job {job.name}. Its files are in {job.folder}.", err=True
    )
    try:
        return _follow(job)
    except KeyboardInterrupt:
        job.stop()
        click.echo("nbaccel: SageMaker is stopping the job.", err=True)
        return 130


def _framework(own: Mapping[str, Any]) -> tuple[tuple[str | None, str | None], list[str]]:
    """The versions of torch and Python, and what Accelerate's image has that AWS's lacks."""
    torch, python = own.get("pytorch_version"), own.get("py_version")
    if "image_uri" in own:
        return (None, None), []
    if torch and tuple(map(int, re.findall(r"\d+", torch)[:2])) < (2, 8):
        warnings.warn(
            f"The config file has pytorch_version {torch}, and nbaccel needs 2.8 or later. "
            "The job gets AWS's newest PyTorch image, and the newest transformers.",
            stacklevel=1,
        )
        return (None, None), ["transformers"]
    pin = own.get("transformers_version")
    return (torch, python), [f"transformers=={pin}" if pin else "transformers"]


def _options(own: Mapping[str, Any]) -> dict[str, Any]:
    more = own.get("additional_args", {})
    options = {key: own[key] for key in ("image_uri", "profile") if key in own}
    options |= {key: more[key] for key in ("volume_size", "max_run", "output_path") if key in more}
    options |= {
        "region": own.get("region", "us-east-1"),
        "job_name": own.get("base_job_name", "nbaccel"),
        "env": more.get("environment"),
        "inputs": dict(_table(own.get("sagemaker_inputs_file"))),
    }
    if metrics := _table(own.get("sagemaker_metrics_file")):
        definitions = [{"Name": name, "Regex": pattern} for name, pattern in metrics]
        options["AlgorithmSpecification"] = {"MetricDefinitions": definitions}
    if more.get("use_spot_instances"):
        options["EnableManagedSpotTraining"] = True
    if "max_wait" in more:
        options["StoppingCondition"] = {"MaxWaitTimeInSeconds": more["max_wait"]}
    if "checkpoint_s3_uri" in more:
        options["CheckpointConfig"] = {"S3Uri": more["checkpoint_s3_uri"]}
    if more.keys() & {"subnets", "security_group_ids"}:
        groups = more.get("security_group_ids")
        options["VpcConfig"] = {"Subnets": more.get("subnets"), "SecurityGroupIds": groups}
    return options | ({"Tags": more["tags"]} if "tags" in more else {})


def _table(path: str | None) -> list[tuple[str, str]]:
    """Two columns with a tab between them, below a heading."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()[1:] if path else []
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}.") from None
    rows = [line.strip().split("\t", 1) for line in lines if line.strip()]
    for row in (row for row in rows if len(row) != 2):
        raise ConfigError(f"{path}: {row[0]!r} must be two columns with a tab between them.")
    return [(name.strip(), value.strip()) for name, value in rows]


def _contents(folder: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Without hidden files, which hold secrets, and without Python's environments."""
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_file():
            yield f"{name}/{path.name}", path
        is_environment = any(os.path.exists(path / each) for each in ("pyvenv.cfg", "conda-meta"))
        if path.is_dir() and not (path.is_symlink() or is_environment):
            yield from _contents(path, f"{name}/{path.name}")


def _follow(job: "TrainingJob") -> int:
    cursors, told = dict[str, str](), ""
    while True:
        status = job.status()
        for line in job.read_log(cursors):
            click.echo(line.removesuffix("\n"))
        if status.text != told:
            click.echo(f"nbaccel: {(told := status.text)}", err=True)
        if status.is_over:
            return int(status.state != "Completed")
        time.sleep(_POLL_SECONDS)
