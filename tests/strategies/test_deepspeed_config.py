"""DeepSpeed's JSON and our arguments become one config. None of this needs DeepSpeed."""

import json
import sys

import pytest
import torch

from nbaccel import Accelerator, ConfigError, DeepSpeedPlugin, RankError, notebook_launcher
from nbaccel._config.resolve import resolve
from nbaccel._strategies.deepspeed import config
from nbaccel.utils import DummyOptim, DummyScheduler

AUTO = {
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
    "zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto", "sub_group_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
REAL = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)


def complete(values=None, optimizer=REAL, scheduler=None, plugin=None, **arguments):
    """For two ranks, with batches of 8 and a hidden size of 10."""
    found, _ = config.begin(DeepSpeedPlugin(values, **plugin or {}), resolve(**arguments))
    config.describe_training(found, optimizer, scheduler)
    config.size_batches(found, 8, 2)
    config.size_buckets(found, 10)
    return config.finish(found)


def test_every_auto_is_filled(tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps(AUTO), "utf-8-sig")
    found = complete(
        optimizer=DummyOptim([], lr=0.5, weight_decay=0.25),
        scheduler=DummyScheduler(None, total_num_steps=90, warmup_num_steps=9),
        deepspeed_config={"deepspeed_config_file": str(path), "zero_stage": 3},
        mixed_precision="bf16",
        gradient_accumulation_steps=4,
    )
    assert found["bf16"] == {"enabled": True}
    assert found["optimizer"]["params"] == {"lr": 0.5, "weight_decay": 0.25}
    assert list(found["scheduler"]["params"].values()) == [0, 0.5, 9, 90]
    assert found["zero_optimization"] == {"stage": 3, "reduce_bucket_size": 100}
    assert [found[key] for key in list(AUTO)[-4:]] == [4, 1.0, 64, 8]


def test_without_a_json_it_is_stage_two_and_nothing_is_clipped():
    found = complete()
    assert (found["zero_optimization"], found["gradient_clipping"]) == ({"stage": 2}, 0)


def test_what_only_the_json_says_becomes_a_setting():
    plugin = DeepSpeedPlugin({"bfloat16": {"enabled": True}, "gradient_accumulation_steps": 3})
    _, settings = config.begin(plugin, resolve())
    assert (settings.mixed_precision, settings.gradient_accumulation_steps) == ("bf16", 3)


def test_what_one_of_several_plugins_says_holds_for_all():
    plugins = {
        "teacher": DeepSpeedPlugin({"bf16": {"enabled": True}}),
        "student": DeepSpeedPlugin(gradient_accumulation_steps=3),
    }
    configs, settings = config.begin_all(plugins, resolve())
    assert (settings.mixed_precision, settings.gradient_accumulation_steps) == ("bf16", 3)
    assert configs["student"].get("bf16.enabled") is True
    plugins["third"] = DeepSpeedPlugin({"fp16": {"enabled": True}})
    with pytest.raises(ConfigError, match=r"mixed_precision.*'teacher': 'bf16', 'third': 'fp16'"):
        config.begin_all(plugins, resolve())


def test_no_mixed_precision_from_the_launcher_conflicts_with_the_json():
    plugin = DeepSpeedPlugin({"bf16": {"enabled": True}})
    with pytest.raises(RankError, match="mixed_precision='no' makes it False"):
        notebook_launcher(lambda: Accelerator(deepspeed_plugin=plugin), mixed_precision="no")


def test_offloading_weights_below_stage_three_warns():
    with pytest.warns(UserWarning, match="offload_param_device has no effect"):
        found = complete(deepspeed_config={"zero_stage": 2, "offload_param_device": "cpu"})
    assert found["zero_optimization"]["offload_param"] == {"device": "none"}


def test_every_conflict_is_named():
    values = {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True}}
    with pytest.raises(ConfigError) as caught:
        complete(values, plugin={"zero_stage": 3}, mixed_precision="bf16")
    assert str(caught.value).splitlines()[1:3] == [
        "  zero_optimization.stage is 2 in the JSON, but zero_stage makes it 3",
        "  fp16.enabled is True in the JSON, but mixed_precision='bf16' makes it False",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": {"train_micro_batch_size_per_gpu": 4}}, "loader's batch size makes it 8"),
        ({"values": {"train_batch_size": 32}}, "train_batch_size is 32 .* makes it 16"),
        ({"values": {"train_batch_size": "32"}}, "train_batch_size is '32'. It must be 1 or more"),
        ({"values": {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps": 3}, "is 2"),
        ({"plugin": {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps": 3}, "is 3"),
        ({"values": AUTO}, "and another in the code"),
        ({"optimizer": DummyOptim([])}, "which has none"),
        ({"scheduler": DummyScheduler(REAL)}, "lr_scheduler_callable"),
        ({"values": AUTO, "optimizer": DummyOptim([])}, 'total_num_steps is "auto"'),
        ({"values": {"zero_optimization": {"stage": "2"}}}, "must be 0, 1, 2 or 3"),
        ({"values": {"zero_optimization": True}}, "must be an object"),
        ({"plugin": {"zero_stage": 4}}, "zero_stage"),
        ({"values": {"bf16": {"enabled": True}}, "mixed_precision": "no"}, "'no' makes it False"),
        ({"values": {"gradient_accumulation_steps": 2}, "gradient_accumulation_steps": 1}, "is 2"),
        ({"plugin": {"offload_optimizer_device": "nvme"}}, "needs zero_stage=3"),
        ({"plugin": {"offload_param_device": "nvme", "zero_stage": 3}}, "offload_param_nvme_path"),
        ({"values": "absent.json"}, "absent.json cannot be read"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        complete(**arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a": 1,}', "line 1 column"), ('{"a": 1, "a": 2}', "'a' is given twice"), ("[]", "braces")],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (path := tmp_path / "ds.json").write_text(text)
    with pytest.raises(ConfigError, match=f"ds.json.*{message}"):
        DeepSpeedPlugin(path)


def test_the_missing_library_comes_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ConfigError, match=r'pip install "nbaccel\[deepspeed\]"'):
        Accelerator(deepspeed_plugin=DeepSpeedPlugin())
