"""Which source wins."""

import pytest

from nbaccel._config import files, resolve
from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

SLURM = {"num_machines": 3, "machine_rank": 2, "main_process_ip": "a", "main_process_port": 11}


def steps(**arguments):
    found = resolve.explain(**arguments)
    name = "gradient_accumulation_steps"
    return getattr(found.settings, name), found.origins.get(name)


def test_arguments_then_widget_then_environment_then_file(monkeypatch):
    assert steps() == (1, None)
    path = files.save(Settings(gradient_accumulation_steps=2))
    assert steps() == (2, str(path))
    monkeypatch.setenv("NBACCEL_GRADIENT_ACCUMULATION_STEPS", "3")
    assert steps() == (3, "NBACCEL_GRADIENT_ACCUMULATION_STEPS")
    resolve.set_notebook_defaults(gradient_accumulation_steps=4)
    assert steps(gradient_accumulation_steps=None) == (4, "widget")
    assert steps(gradient_accumulation_steps=5) == (5, "argument")


def test_a_default_given_explicitly_beats_the_file():
    files.save(Settings(cpu=True, mixed_precision="bf16", gpu_ids=(1,), num_processes=4))
    asked = {"cpu": False, "mixed_precision": "no", "gpu_ids": "all", "num_processes": "auto"}
    assert resolve.resolve(**asked) == Settings()


def test_sections_merge_key_by_key(monkeypatch):
    files.save(Settings(deepspeed_config={"zero_stage": 2, "offload_param_device": "cpu"}))
    monkeypatch.setenv("NBACCEL_DEEPSPEED_CONFIG", '{"offload_param_device": "none"}')
    found = resolve.resolve(deepspeed_config={"gradient_clipping": 1})
    expected = {"zero_stage": 2, "offload_param_device": "none", "gradient_clipping": 1}
    assert found.deepspeed_config == expected


@pytest.mark.parametrize("order", [1, -1])
def test_a_flag_beats_the_files_other_name_for_the_sharding_strategy(order):
    saved, given = ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")[::order]
    files.save(Settings(fsdp_config={saved: "FULL_SHARD"}))
    found = resolve.for_command({"fsdp_config": {given: "NO_SHARD"}})
    assert found.settings.fsdp_config == {given: "NO_SHARD"}


def test_a_default_given_as_a_flag_binds_in_the_ranks(monkeypatch):
    settings = resolve.for_command({"mixed_precision": "no"}).settings
    for variable, value in resolve.for_ranks(settings).items():
        monkeypatch.setenv(variable, value)
    assert resolve.resolve().asked == {"mixed_precision"}


def test_compilation_in_the_file_can_be_turned_off():
    files.save(Settings(dynamo_config={"dynamo_backend": "inductor", "dynamo_mode": "default"}))
    assert resolve.resolve(dynamo_config={"dynamo_backend": "no"}) == Settings()


def test_an_edited_file_is_seen_and_a_result_is_the_callers_own():
    files.save(Settings(fsdp_config={"fsdp_transformer_layer_cls_to_wrap": ["A"]}))
    resolve.resolve().fsdp_config["fsdp_transformer_layer_cls_to_wrap"].append("B")
    assert resolve.resolve().fsdp_config == {"fsdp_transformer_layer_cls_to_wrap": ["A"]}
    files.save(Settings(cpu=True))
    assert resolve.resolve() == Settings(cpu=True)


def test_a_notebook_takes_only_this_machines_share_of_a_cluster_file():
    cluster = Settings(num_processes=8, num_machines=2, machine_rank=1, main_process_ip="a")
    files.save(cluster)
    assert resolve.resolve() == Settings(num_processes=4)
    assert resolve.resolve(num_machines=2) == cluster
    assert resolve.for_command({}).settings == cluster


def test_slurm_beats_the_file_on_the_nodes_but_not_on_the_port():
    files.save(Settings(num_processes=4, main_process_port=22))
    found = resolve.for_command({}, scheduled=SLURM)
    assert found.settings == Settings(**{**SLURM, "main_process_port": 22}, num_processes=12)
    assert found.origins["machine_rank"] == "SLURM"


def test_flags_beat_slurm():
    found = resolve.for_command({"main_process_ip": "b", "num_machines": "3"}, scheduled=SLURM)
    assert found.settings == Settings(**{**SLURM, "main_process_ip": "b"})
    assert resolve.for_command({"num_machines": 1}, scheduled=SLURM).settings == Settings()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("NBACCEL_NUM_PROCESSES", "many", "NBACCEL_NUM_PROCESSES: num_processes: 'many'"),
        ("NBACCEL_NUM_PROCESES", "2", "Did you mean NBACCEL_NUM_PROCESSES"),
        ("NBACCEL_USE_CPU", "1", "Did you mean NBACCEL_CPU"),
        ("NBACCEL_FSDP_CONFIG", "{", "not a mapping"),
        ("NBACCEL_MACHINE_RANK", "1", r"is 1 \(from NBACCEL_MACHINE_RANK\), but num_machines is 1"),
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=message):
        resolve.resolve()


def test_variables_that_are_not_settings_are_left_alone(monkeypatch):
    monkeypatch.setenv("NBACCEL_PREWARM", "0")
    assert resolve.resolve() == Settings()


def test_processes_must_divide_among_the_machines():
    assert Settings(num_processes=6, num_machines=2).processes_per_machine == 3
    with pytest.raises(ConfigError, match="5 cannot be shared equally among 2"):
        _ = Settings(num_processes=5, num_machines=2).processes_per_machine
