"""Config files of Accelerate, early and late, as its own code writes them and as people do."""

import json

import pytest
import yaml

from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from nbaccel.errors import ConfigError

LOCAL = {"compute_environment": "LOCAL_MACHINE", "mixed_precision": "no", "use_cpu": False}

WRITTEN_BY_ACCELERATE = {
    "NO": ({"num_processes": 1, "gpu_ids": "all"}, Settings(num_processes=1)),
    "MULTI_CPU": ({"num_processes": 3}, Settings(num_processes=3, cpu=True)),
    "MULTI_XPU": ({"num_processes": -1}, Settings()),
    "MULTI_NPU": ({"num_processes": -1}, Settings()),
    "MULTI_GPU": (
        {
            "num_processes": 4,
            "gpu_ids": "0,1",
            "num_machines": 2,
            "machine_rank": 1,
            "main_process_ip": "node7",
            "main_process_port": 1234,
            "dynamo_config": {"dynamo_backend": "INDUCTOR", "dynamo_use_dynamic": True},
        },
        Settings(
            num_processes=4,
            gpu_ids=(0, 1),
            num_machines=2,
            machine_rank=1,
            main_process_ip="node7",
            main_process_port=1234,
            dynamo_config={"dynamo_backend": "inductor", "dynamo_use_dynamic": True},
        ),
    ),
    "FSDP": (
        {"fsdp_config": {"fsdp_version": 2, "fsdp_reshard_after_forward": False}},
        Settings(
            strategy="fsdp", fsdp_config={"fsdp_version": 2, "fsdp_reshard_after_forward": False}
        ),
    ),
    "DEEPSPEED": (
        {"deepspeed_config": {"zero_stage": 3, "gradient_accumulation_steps": 4}},
        Settings(
            strategy="deepspeed", gradient_accumulation_steps=4, deepspeed_config={"zero_stage": 3}
        ),
    ),
    "XLA": ({"num_processes": 8, "tpu_env": []}, Settings(num_processes=8, strategy="xla")),
}


@pytest.mark.parametrize("form", ["yaml", "json"])
@pytest.mark.parametrize("kind", WRITTEN_BY_ACCELERATE)
def test_what_the_installed_accelerate_writes_is_read(tmp_path, kind, form):
    from accelerate.commands.config.config_args import ClusterConfig

    fields, expected = WRITTEN_BY_ACCELERATE[kind]
    theirs = ClusterConfig(distributed_type=kind, debug=False, **LOCAL, **fields)
    getattr(theirs, f"to_{form}_file")(tmp_path / "config")
    assert resolve.stored(tmp_path / "config") == expected


EARLY = {
    "compute_environment": "LOCAL_MACHINE",
    "deepspeed_config": {},
    "fsdp_config": {},
    "machine_rank": 0,
    "main_process_ip": None,
    "main_process_port": None,
    "main_training_function": "main",
    "num_machines": 1,
}


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"distributed_type": "MULTI_GPU", "fp16": True}, Settings(mixed_precision="fp16")),
        ({"distributed_type": "MULTI_GPU", "fp16": False}, Settings()),
        ({"distributed_type": "TPU", "downcast_bf16": "no"}, Settings(strategy="xla")),
        ({"dynamo_backend": "NO", "megatron_lm_config": {}, "tpu_name": None}, Settings()),
        ({"dynamo_backend": "EAGER"}, Settings(dynamo_config={"dynamo_backend": "eager"})),
        ({"distributed_type": "NO", "use_cpu": True}, Settings(num_processes=1, cpu=True)),
        (
            {"fsdp_config": {"sharding_strategy": 2, "backward_prefetch_policy": "BACKWARD_PRE"}},
            Settings(
                fsdp_config={
                    "fsdp_sharding_strategy": "SHARD_GRAD_OP",
                    "fsdp_backward_prefetch": "BACKWARD_PRE",
                }
            ),
        ),
    ],
)
def test_keys_of_early_releases_are_read(write, dump, keys, expected):
    assert resolve.stored(write(dump({**EARLY, **keys}))) == expected


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("compute_environment: AMAZON_SAGEMAKER\nec2_instance_type: ml.p3", "SageMaker"),
        ("megatron_lm_config: {megatron_lm_gradient_clipping: 1.0}", "gradient_clipping"),
        ("distributed_type: MULTI_MLU", "MLU"),
        ("parallelism_config: {parallelism_config_sp_size: 2}", "sequence parallelism"),
        ("mixed_precision: fp8\nfp8_config: {backend: TE}", "backend TE"),
        ("num_machines: 2\ndeepspeed_config: {deepspeed_multinode_launcher: pdsh}", "pdsh"),
        ("tpu_use_cluster: true", "TPU pod"),
        ('{"zero_optimization": {"stage": 2}}', "DeepSpeed's own config"),
    ],
)
def test_what_we_lack_is_refused_by_name(write, text, name):
    with pytest.raises(ConfigError, match=name):
        resolve.stored(write(text))


def test_one_process_type_beside_a_larger_count_warns(write):
    with pytest.warns(UserWarning, match="num_processes of 5 is not used"):
        assert resolve.stored(write("distributed_type: NO\nnum_processes: 5")).num_processes == 1


def test_deepspeeds_json_is_found_beside_the_config(write):
    beside = write("{}", "zero.json")
    settings = resolve.stored(write("deepspeed_config: {deepspeed_config_file: zero.json}"))
    assert settings.deepspeed_config == {"deepspeed_config_file": str(beside)}
