"""Flags, `config` and `env`, none of which starts a process."""

import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from nbaccel import __version__
from nbaccel._cli import flags, launch
from nbaccel._cli.main import main
from nbaccel._config import files, resolve
from nbaccel._config.settings import Settings
from nbaccel._runtime import devices
from tests.cli.support import NBACCEL


def invoke(line, answers=None, status=0):
    result = CliRunner().invoke(main, line.split(), input=answers, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        found = devices.Devices("cuda", tuple(range(count))) if count else devices.Devices()
        monkeypatch.setattr(devices, "detect", lambda: found)

    pretend(0)
    return pretend


def settings_of(line):
    with main.make_context("nbaccel", ["launch"]) as parent:
        context = launch.launch.make_context("launch", [*line.split(), "train.py"], parent)
    return flags.explain(context.params).settings


def test_help_answers_without_torch():
    code = """if True:
        import sys
        from nbaccel._cli.main import main
        for command in ([], *([name] for name in main.commands)):
            main([*command, "--help"], "nbaccel", standalone_mode=False)
        assert "torch" not in sys.modules
    """
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    for name in ("config", "env", "test", "launch", "estimate-memory"):
        assert f"Usage: nbaccel {name} " in output


@pytest.mark.parametrize("command", [[NBACCEL], [sys.executable, "-m", "nbaccel"]])
def test_both_ways_to_start_it_work(command):
    output = subprocess.check_output([*command, "--version"], text=True)
    assert output == f"nbaccel, version {__version__}\n"


@pytest.mark.parametrize("joint", ["_", "-"])
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--cpu --num_processes 2 --debug", Settings(cpu=True, num_processes=2, debug=True)),
        ("--gpu_ids=1,0 --mixed_precision BF16", Settings(gpu_ids=(1, 0), mixed_precision="bf16")),
        ("--multi_gpu --same_network -q --monitor_interval 5", Settings(strategy="ddp")),
        ("--tpu --max_restarts 2", Settings(strategy="xla", max_restarts=2)),
        ("--mixed_precision fp8 --fp8_backend AO", Settings(mixed_precision="fp8")),
        (
            "--num_machines 2 --machine_rank 1 --main_process_ip a --main_process_port 7",
            Settings(num_machines=2, machine_rank=1, main_process_ip="a", main_process_port=7),
        ),
        (
            "--use_fsdp --fsdp_version 2 --fsdp_transformer_layer_cls_to_wrap A,B",
            Settings(
                strategy="fsdp",
                fsdp_config={"fsdp_version": 2, "fsdp_transformer_layer_cls_to_wrap": ["A", "B"]},
            ),
        ),
        (
            "--use_deepspeed --zero_stage 0 --gradient_clipping 1 --gradient_accumulation_steps 2",
            Settings(
                strategy="deepspeed",
                deepspeed_config={"zero_stage": 0, "gradient_clipping": 1.0},
                gradient_accumulation_steps=2,
            ),
        ),
        (
            "--dynamo_backend eager --dynamo_use_fullgraph",
            Settings(dynamo_config={"dynamo_backend": "eager", "dynamo_use_fullgraph": True}),
        ),
    ],
)
def test_flags_in_either_spelling(joint, line, expected):
    assert settings_of(line.replace("_", joint)) == expected


def test_flags_change_only_what_they_name():
    zero = {"zero_stage": 2, "offload_param_device": "cpu"}
    files.save(Settings(cpu=True, debug=True, strategy="deepspeed", deepspeed_config=zero))
    assert settings_of("--zero_stage 3") == Settings(
        cpu=True, debug=True, strategy="deepspeed", deepspeed_config={**zero, "zero_stage": 3}
    )


def test_multi_gpu_overrides_a_file_for_one_cpu_process():
    files.save(Settings(cpu=True, num_processes=1))
    assert settings_of("--multi_gpu") == Settings(strategy="ddp")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.py", "absent.py: no such file"),
        ("-m train.py", "Leave out -m"),
        ("--no_python ./absent", "no such program"),
        ("--config_file absent.yaml train.py", "absent.yaml: cannot read"),
        ("--mixed_precision bf61 train.py", "Did you mean 'bf16'?"),
        ("--num_processes 0 train.py", "num_processes: '0' is not a whole number"),
        ("--cpu --multi_gpu train.py", "--cpu and --multi_gpu cannot"),
        ("--use_fsdp --use_deepspeed train.py", "--use_fsdp and --use_deepspeed cannot"),
        ("--zero_stage 2 train.py", "--zero_stage has no effect without --use_deepspeed"),
        ("--multi_gpu train.py", "torch sees no GPU"),
        ("--gpu_ids 3 train.py", "names GPU 3"),
        ("--num_machines 2 train.py", "need --main_process_ip"),
        ("--num_machines 2 --machine_rank 2 train.py", "numbered from 0"),
        ("--num_machines 2 --main_process_ip localhost --num_processes 3 train.py", "equally"),
        ("--num_machines 2 --main_process_ip localhost --main_process_port 0 train.py", "port 0"),
        ("broken.ipynb", "broken.ipynb: cannot read this notebook"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_in_one_line(shell, monkeypatch, gpus, line, words):
    shell.write("train.py", "")
    shell.write("broken.ipynb", "[]")
    monkeypatch.chdir(shell.folder)
    [message] = invoke(f"launch {line}", status=1).splitlines()
    assert words in message


def test_a_misspelt_flag_gets_a_suggestion():
    assert "--num-processes" in invoke("launch --num_proceses 2 train.py", status=2)


@pytest.mark.parametrize(("found", "processes"), [(0, None), (4, 4)])
def test_config_default_saves_what_is_detected(gpus, found, processes):
    gpus(found)
    assert str(files.location()) in invoke("config default --mixed_precision bf16")
    assert resolve.stored() == Settings(num_processes=processes, mixed_precision="bf16")


def test_config_default_replaces_a_file_only_when_told_to(gpus, tmp_path):
    path = files.save(Settings(debug=True), tmp_path / "mine.yaml")
    assert "unchanged" in invoke(f"config default --config_file {path}")
    invoke(f"config default --config_file {path} --mixed_precision fp16", status=1)
    assert resolve.stored(path) == Settings(debug=True)
    invoke(f"config --config_file {path} default --force")
    assert resolve.stored(path) == Settings()


def test_config_asks_again_after_a_wrong_answer(gpus):
    gpus(4)
    answers = ["2", "2", "1", "node0", "", "0,1", "2", "bf61", "bf16", "", "deepspeed", "3"]
    output = invoke("config", "\n".join(answers) + "\n")
    assert "Found 4 GPUs" in output
    assert "numbered from 0 to 1" in output
    assert "Did you mean 'bf16'?" in output
    assert resolve.stored() == Settings(
        num_processes=4,
        gpu_ids=(0, 1),
        mixed_precision="bf16",
        strategy="deepspeed",
        deepspeed_config={"zero_stage": 3},
        num_machines=2,
        machine_rank=1,
        main_process_ip="node0",
        main_process_port=29500,
    )


def test_config_keeps_what_is_not_answered(gpus):
    gpus(2)
    before = Settings(num_processes=1, gpu_ids=(1,), strategy="fsdp", max_restarts=2)
    files.save(before)
    invoke("config", "\n" * 6)
    assert resolve.stored() == before


def test_config_saves_nothing_when_the_answers_run_out(gpus):
    assert "config default" in invoke("config", "1\n", status=1)
    assert not files.location().exists()


def test_config_asks_before_it_replaces_a_broken_file(gpus, shell):
    path = shell.write("broken.yaml", "num_proceses: 2")
    assert "num_proceses" in invoke(f"config --config_file {path}", "n\n", status=1)
    assert path.read_text() == "num_proceses: 2"
    invoke(f"config --config_file {path}", "y\n" + "\n" * 5)
    assert resolve.stored(path) == Settings()


def test_env_says_where_each_value_came_from_and_shows_no_secret(gpus, monkeypatch):
    path = files.save(Settings(mixed_precision="bf16", debug=True))
    monkeypatch.setenv("NBACCEL_DEBUG", "no")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    output = invoke("env")
    rows = [line.split() for line in output.splitlines()]
    assert ["torch", torch.__version__] in rows
    assert ["mixed_precision", "bf16", str(path)] in rows
    assert ["debug", "false", "NBACCEL_DEBUG"] in rows
    assert ["num_processes", "1", "detected"] in rows
    assert ["max_restarts", "0", "default"] in rows
    assert "hf_secret" not in output


def test_env_still_reports_versions_beside_a_broken_file(shell):
    path = shell.write("broken.yaml", "num_proceses: 2")
    output = invoke(f"env --config_file {path}", status=1)
    assert torch.__version__ in output
    assert output.splitlines()[-1].startswith(f"Error: {path}: 'num_proceses'")
