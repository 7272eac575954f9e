import json
import os

import numpy as np
import pytest
import torch

from nbaccel import Accelerator, ConfigError
from nbaccel.tracking import GeneralTracker
from tests.engine.support import on_ranks

CONFIG = {"lr": 0.1, "model": {"width": 8}}


def track(name, folder, /, **init_kwargs):
    accelerator = Accelerator(log_with=name, project_dir=folder)
    accelerator.init_trackers("job", CONFIG, {name: init_kwargs})
    for step in range(3):
        loss = torch.tensor(step + 0.5 + accelerator.process_index, requires_grad=True)
        accelerator.log({"loss": loss}, step=step * 10)
    return accelerator


def lines_of(folder):
    return [json.loads(line) for line in (folder / "job/metrics.jsonl").read_text().splitlines()]


def test_json_lines_are_written_once_and_need_no_end_training(tmp_path):
    def run():
        track("jsonl", tmp_path).get_tracker("jsonl").log({"note": "<b>"}, step=99)

    on_ranks(2, run)
    rows = [(row["_step"], row.get("loss", row.get("note"))) for row in lines_of(tmp_path)]
    assert rows == [(0, 0.5), (10, 1.5), (20, 2.5), (99, "<b>")]
    assert json.loads((tmp_path / "job/config.json").read_text()) == CONFIG


def test_json_lines_stay_valid_json_and_survive_a_torn_line(tmp_path):
    (tmp_path / "job").mkdir()
    (path := tmp_path / "job/metrics.jsonl").write_text('{"torn')
    accelerator = Accelerator(log_with="jsonl", project_dir=tmp_path)
    accelerator.init_trackers("job")
    accelerator.log({"loss": float("nan"), "count": np.int64(3), "row": torch.ones(2)})
    accelerator.end_training()
    row = json.loads(path.read_text().splitlines()[1], parse_constant=pytest.fail)
    assert (row["loss"], row["count"], row["row"]) == ("NaN", 3, [1, 1])


def test_tensorboard_reads_back_what_was_logged(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run():
        track("tensorboard", tmp_path)

    on_ranks(2, run)
    events = EventAccumulator(str(tmp_path / "job")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(0, 0.5), (10, 1.5), (20, 2.5)]
    assert "model/width: 8" in (tmp_path / "job/hparams.yml").read_text()


@pytest.mark.integration
def test_wandb_offline(tmp_path, monkeypatch):
    for name in "DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def run():
        import wandb

        accelerator = track("wandb", tmp_path, name="first")
        own = accelerator.get_tracker("wandb", unwrap=True)
        facts = accelerator.is_main_process and (own.project, own.name, dict(own.config))
        accelerator.end_training()
        assert wandb.run is None
        wandb.teardown()
        return facts

    assert on_ranks(2, run) == [("job", "first", CONFIG), False]
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(value in log.read_bytes() for value in (b"loss", b"0.5", b"1.5", b"2.5"))


class Calls(GeneralTracker):
    name = "calls"

    def __init__(self, main_process_only=True):
        self.main_process_only, self.seen = main_process_only, []

    def store_init_configuration(self, values):
        self.seen.append(values)

    def log(self, values, step=None, **kwargs):
        self.seen.append((values, step, kwargs))

    def finish(self):
        self.seen.append("finished")


@pytest.mark.parametrize("main_only", [True, False])
def test_a_tracker_of_the_users_own(main_only):
    def run():
        accelerator = Accelerator(log_with=[tracker := Calls(main_only)])
        accelerator.init_trackers("job", CONFIG)
        accelerator.log({"a": torch.ones(1)}, 4, {"calls": {"commit": False}})
        accelerator.end_training()
        return tracker.seen

    expected = [CONFIG, ({"a": 1.0}, 4, {"commit": False}), "finished"]
    assert on_ranks(2, run) == [expected, [] if main_only else expected]


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ConfigError, match="project_dir"):
        Accelerator(log_with="jsonl")
    accelerator = Accelerator(log_with="jsonl", project_dir=tmp_path)
    with pytest.raises(ConfigError, match="init_trackers"):
        accelerator.get_tracker("jsonl")
    with pytest.raises(ConfigError, match="No tracker is called 'other'"):
        accelerator.get_tracker("other")
    with pytest.raises(ConfigError, match="keyed by tracker"):
        accelerator.init_trackers("job", init_kwargs={"name": {}})
    with pytest.raises(TypeError, match="takes a dict"):
        accelerator.log(0.5)
    assert not os.listdir(tmp_path)
