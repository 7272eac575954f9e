"""What each release offered still stands, and what it wrote still opens. See `record.py`."""

import json
import pickle
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import nbaccel
from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from tests.compatibility import interface, samples

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def takes_every_call(old, new):
    """Whether calls that fit the `old` parameters mean the same to the `new` ones."""
    positional = [each for each in old if each[1] in BY_POSITION]
    loosened = [[name, "KEYWORD_ONLY", default] for name, kind, default in new if "KEYWORD" in kind]
    added = [each for each in new if each[0] not in [name for name, _, _ in old]]
    return (
        new[: len(positional)] == positional
        and all(each in new or each in loosened for each in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def still_holds(old, new):
    return new is not None and all(
        takes_every_call(fact, new.get(key, [])) if key == "parameters" else new.get(key) == fact
        for key, fact in old.items()
    )


@pytest.mark.parametrize(
    ("changed", "is_allowed"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=3, *, e=4, c=2, **more: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_a_signature_may_only_gain_what_old_calls_can_leave_out(changed, is_allowed):
    old = interface.parameters(lambda a, b=1, *, c=2: None)
    assert takes_every_call(old, interface.parameters(changed)) == is_allowed


def test_its_names_signatures_flags_and_variables_still_stand(release):
    then, now = json.loads((release / "interface.json").read_text()), interface.describe()
    broken = [name for name, facts in then.items() if not still_holds(facts, now.get(name))]
    assert {name: now.get(name) for name in broken} == {name: then[name] for name in broken}


@pytest.mark.parametrize("name", ["alone", "two-ranks"])
def test_its_checkpoint_resumes_to_the_losses_that_it_had(release, tmp_path, name):
    arguments = shutil.copytree(release / name, tmp_path / name), True
    if name == "alone":
        losses = samples.train(*arguments)
    else:
        losses = nbaccel.debug_launcher(samples.train, arguments)
    expected = json.loads((release / "losses.json").read_text())[name]
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(expected))


def test_its_config_file_gives_the_same_settings(release):
    assert resolve.stored(release / "config.yaml") == Settings(
        num_processes=8,
        mixed_precision="bf16",
        gradient_accumulation_steps=3,
        strategy="deepspeed",
        deepspeed_config={"zero_stage": 3},
        num_machines=2,
        machine_rank=1,
        main_process_ip="node-0",
        main_process_port=29501,
    )


@pytest.mark.parametrize("runs", [r / "runs" for r in RELEASES if (r / "runs").exists()])
def test_its_runs_open(runs, tmp_path, monkeypatch):
    for path in shutil.copytree(runs, tmp_path / "runs").rglob("*"):
        path.chmod(0o700)
    monkeypatch.setenv("NBACCEL_RUNS_DIR", str(tmp_path / "runs"))
    finished, failed = nbaccel.runs()
    assert (finished.status, failed.status, failed.name) == ("finished", "failed", "Failed!")
    model, array = finished.result()
    assert type(model).__name__ == "Tuned" and model.weight.tolist() == [[1, 1]]
    assert array.tolist() == [0, 1, 2] and finished.output() == "trained\n"
    assert finished.metrics == [{"step": 0, "loss": 0.5}, {"step": 1, "loss": 1.5}]
    assert "fails" in repr(nbaccel.compare(finished, failed))
    with pytest.raises(KeyError, match="typo"):
        failed.result()


def contents(values):
    return [(type(value), getattr(value, "value", None) or vars(value)) for value in values]


def test_its_options_load_as_they_were_made(release):
    loaded = torch.load(release / "options.pt", weights_only=False)
    assert contents(loaded) == contents(samples.options())


def test_its_options_load_without_running_code(release):
    plugin = nbaccel.DeepSpeedPlugin, "nbaccel._strategies.deepspeed.plugin.DeepSpeedPlugin"
    kinds = [plugin, samples.timedelta, nbaccel.DDPCommunicationHookType]
    kinds += map(type, samples.options())
    with torch.serialization.safe_globals(kinds):
        assert contents(torch.load(release / "options.pt")) == contents(samples.options())


def test_whatever_else_it_handed_out_loads_and_works(release):
    saved = torch.load(release / "others.pt", weights_only=False)
    assert saved["accelerator"].mixed_precision == saved["state"].mixed_precision == "bf16"
    for model, optimizer, scheduler, loader in (saved["prepared"], saved["result"]["prepared"]):
        assert scheduler.optimizer is optimizer
        assert model(next(iter(loader))[0]).shape == (2, 1)
    assert saved["result"]["lock"].path == "result['lock']"
    assert isinstance(saved["error"].original, KeyError)
    assert [array.tolist() for array in saved["history"]["loss"]] == [[2], [0.5]]
    assert saved["estimate"]["inference", "fp32", "single"].weights == 4 * (8 * 8 + 8)
    assert "72 parameters" in repr(saved["estimate"])
    for name in ("offloaded", "dispatched"):
        assert saved[name](torch.ones(2)).shape == (2,)


@pytest.mark.parametrize(
    "name",
    [
        "nbaccel._bigmodel.quantizing:QuantizedLinear",
        "nbaccel._bigmodel.routing:_Carry",
        "nbaccel._bigmodel.streaming:show_stored_values",
        "nbaccel._engine.fp8:Fp8Linear",
    ],
)
def test_what_a_model_saved_from_other_hardware_names_is_still_there(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize("value", samples.options(), ids=lambda value: type(value).__name__)
def test_an_option_is_pickled_under_its_public_module(value):
    assert type(value).__module__ == "nbaccel.utils"
    assert b"nbaccel._" not in pickle.dumps(value)


def test_so_are_the_options_that_an_accelerator_makes_for_itself():
    code = "import nbaccel; print(type(nbaccel.Accelerator().project_configuration).__module__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "nbaccel.utils\n"
