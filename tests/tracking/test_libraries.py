"""Each tracker's real library, offline, as someone who has just installed it would use it."""

import json
import os
import sqlite3
import struct
import subprocess
import sys
import zipfile
from contextlib import closing
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from nbaccel import Accelerator
from tests.engine.support import on_ranks
from tests.tracking import offline

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
POINTS = [(0, 0.5), (10, 1.5), (20, 2.5)]
PROGRAM = """
import json, sys, offline
tried = offline.stay_on_this_machine()
from nbaccel import Accelerator

accelerator = Accelerator(log_with=sys.argv[1], project_dir="runs")
accelerator.init_trackers("job", {"model": {"width": 8}}, {sys.argv[1]: json.loads(sys.argv[2])})
for step in range(3):
    accelerator.log({"loss": step + 0.5}, step=step * 10)
accelerator.end_training()
assert tried == [], tried
"""


def installed_with(requirements, found):
    """Adds to `found` the distributions that pip would install for `requirements`."""
    for wanted in requirements:
        for extra in ("", *wanted.extras):
            library = metadata.distribution(wanted.name)
            if found.setdefault((library.name, extra), library) is library:
                needs = map(Requirement, library.requires or ())
                applies = {"extra": extra}
                installed_with(
                    (n for n in needs if not n.marker or n.marker.evaluate(applies)), found
                )
    return found


def as_a_new_user(folder, tracker, requirements=None, **init_kwargs):
    """Track in a Python that has only nbaccel's extra for `tracker`, and an empty home."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + (requirements or project["optional-dependencies"][tracker])
    (site := folder / "site").mkdir()
    sources = {ROOT / "nbaccel", Path(offline.__file__)}
    for library in installed_with(map(Requirement, wanted), {}).values():
        names = {line.split(",")[0].split("/")[0] for line in library.read_text("RECORD").split()}
        sources |= {library.locate_file(name) for name in names - {"..", "__pycache__"}}
    for source in sources:
        (site / source.name).symlink_to(source)
    command = [sys.executable, "-S", "-c", PROGRAM, tracker, json.dumps(init_kwargs)]
    environment = {"PATH": os.defpath, "HOME": str(folder), "PYTHONPATH": str(site)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def query(database, statement):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(statement).fetchall()


def test_mlflow_writes_to_its_default_store(tmp_path):
    done = as_a_new_user(tmp_path, "mlflow", run_name="first")
    assert done.returncode == 0, done.stderr
    store = tmp_path / "mlflow.db"
    assert query(store, "select step, value from metrics order by step") == POINTS
    assert query(store, "select name, status from runs") == [("first", "FINISHED")]
    assert query(store, "select key, value from params") == [("model/width", "8")]


def test_mlflow_without_its_store_says_what_to_install(tmp_path):
    done = as_a_new_user(tmp_path, "mlflow", ["mlflow-skinny"])
    assert done.stderr.endswith('SQLite store: pip install "nbaccel[mlflow]".\n')


def test_tensorboard_needs_only_its_extra(tmp_path):
    done = as_a_new_user(tmp_path, "tensorboard")
    assert done.returncode == 0, done.stderr
    (events,) = tmp_path.glob("runs/job/events.*[0-9].0")
    assert events.read_bytes().count(b"loss") == 3


def test_wandb_needs_only_its_extra(tmp_path):
    done = as_a_new_user(tmp_path, "wandb", mode="offline", name="first")
    assert done.returncode == 0, done.stderr
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(text in log.read_bytes() for text in (b"job", b"first", b"width", b"0.5", b"2.5"))


def lines_in_zip(folder, member):
    (archive,) = folder.rglob("*.zip")
    with zipfile.ZipFile(archive) as opened:
        return [json.loads(line) for line in opened.read(member).splitlines()]


def from_aim(folder):
    import aim

    (chunk,) = (folder / ".aim/meta/chunks").iterdir()
    run = aim.Run(chunk.name, repo=str(folder), system_tracking_interval=None)
    (metric,) = (each for each in run.metrics() if each.name == "loss")
    return sorted((step, row[0]) for step, row in metric.data.items())


def from_clearml(folder):
    events = (event for line in lines_in_zip(folder, "metrics.jsonl") for event in line)
    return [(event["iter"], event["value"]) for event in events if event["metric"] == "loss"]


def from_comet(folder):
    metrics = (line["payload"].get("metric") for line in lines_in_zip(folder, "messages.json"))
    return [(m["step"], m["metricValue"]) for m in metrics if m and m["metricName"] == "loss"]


def from_dvclive(folder):
    rows = (folder / "dvclive/plots/metrics/loss.tsv").read_text().splitlines()[1:]
    return [tuple(map(float, row.split())) for row in rows]


def from_swanlab(folder):
    (log,) = folder.rglob("*.swanlab")
    return [p for p in POINTS if struct.pack("<d", p[1]) in log.read_bytes()]


def from_trackio(folder):
    rows = query(next(folder.rglob("job.db")), "select step, metrics from metrics order by step")
    return [(step, json.loads(metrics)["loss"]) for step, metrics in rows]


BORROWED = {
    "aim": ({"system_tracking_interval": None}, from_aim),
    "clearml": (
        # To find the requirements, it would parse every file of the repository and its .venv.
        {
            "auto_resource_monitoring": False,
            "auto_connect_frameworks": {"detect_repository": False},
        },
        from_clearml,
    ),
    "comet_ml": ({"online": False}, from_comet),
    "dvclive": ({"save_dvc_exp": False, "dvcyaml": None}, from_dvclive),
    "swanlab": ({"mode": "offline"}, from_swanlab),
    "trackio": ({}, from_trackio),
}


@pytest.mark.parametrize("name", BORROWED)
def test_accelerates_other_trackers_record_rank_zeros_values(tmp_path, name):
    if name in ("aim", "dvclive", "swanlab") and find_spec(name) is None:
        pytest.skip(f"{name} holds other packages back, so it is installed only by hand")
    options, read = BORROWED[name]

    def track():
        tried = offline.stay_on_this_machine()
        os.chdir(tmp_path)
        os.environ.update(dict.fromkeys(("HOME", "TRACKIO_DIR"), str(tmp_path)))
        if name == "clearml":
            # It would wait long for a process of its own, and look for a newer release.
            Path("clearml.conf").write_text("sdk.development.report_use_subprocess: false")
            from clearml.utilities.check_updates import CheckPackageUpdates

            CheckPackageUpdates._package_version_checked = True
        accelerator = Accelerator(log_with=name, project_dir=tmp_path)
        accelerator.init_trackers("job", {"lr": 0.1}, {name: options})
        for step, value in POINTS:
            accelerator.log({"loss": torch.tensor(value + accelerator.process_index)}, step=step)
        home = type(accelerator.get_tracker(name, unwrap=True)).__module__.partition(".")[0]
        accelerator.end_training()
        return home, tried

    assert on_ranks(2, track) == [(name, []), ("nbaccel", [])]
    assert read(tmp_path) == POINTS
