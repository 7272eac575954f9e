"""What only DeepSpeed does, with the real library. It is slow to load, so ranks are shared."""

import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from nbaccel import (
    Accelerator,
    ConfigError,
    DeepSpeedPlugin,
    load_checkpoint_in_model,
    notebook_launcher,
)
from nbaccel.utils import DummyOptim, DummyScheduler, get_active_deepspeed_plugin
from tests.strategies import loops, support, xla
from tests.strategies.support import MAX_NORM, assert_same_weights, plain_training

pytestmark = pytest.mark.integration

STAGES = (1, 2, 3)


def zero(stage, **values):
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 20, "sub_group_size": 500}
    return {
        "cpu": True,
        "deepspeed_plugin": DeepSpeedPlugin({"zero_optimization": sharding, **values}),
    }


def from_the_json(stage, folder):
    adam = {"lr": "auto", "eps": 1e-2, "torch_adam": True}
    options = zero(
        stage,
        optimizer={"type": "AdamW", "params": adam},
        scheduler={"type": "ExponentialLR", "params": {"gamma": "auto"}},
        gradient_clipping=MAX_NORM,
    )

    def start():
        return loops.Training(
            make=lambda model: DummyOptim(support.groups(model), lr=0.02),
            schedule=lambda optimizer: DummyScheduler(optimizer, gamma=0.9),
            **options,
        )

    start().run(1, max_norm=None).accelerator.save_state(folder / str(stage))
    training = start()
    training.accelerator.load_state(folder / str(stage))
    return training.run(1, max_norm=None).weights(), training.scheduler.get_last_lr()


def scheduled_by_a_callable(stage, folder):
    def schedule(optimizer):
        return DummyScheduler(optimizer, lr_scheduler_callable=support.decay)

    return loops.Training(schedule=schedule, **zero(stage)).run().weights()


def after_a_failed_window(stage, folder):
    training = loops.Training(**zero(stage))
    words, labels = next(iter(training.loader))
    with pytest.raises(ZeroDivisionError), training.accelerator.accumulate(training.model):
        training.accelerator.backward(cross_entropy(training.model(words), labels))
        with pytest.warns(UserWarning, match="in the middle of an update"):
            training.accelerator.save_state(folder / f"midway{stage}")
        raise ZeroDivisionError
    return training.run().weights()


class WithLoss(support.Net):
    def loss(self, words, labels):
        return cross_entropy(self(words), labels)


def through_a_method(stage, folder):
    class Training(loops.Training):
        def loss(self, words, labels):
            return self.model.loss(words, labels)

    return Training(support.build(kind=WithLoss), **zero(stage)).run().weights()


def with_state_from_before(stage, folder):
    model, optimizer, _ = plain_training(epochs=1)
    optimizer.zero_grad()
    return loops.Training(model, lambda _: optimizer, **zero(stage)).run(1).weights()


def compiled(stage, folder):
    return loops.Training(dynamo_backend="aot_eager", **zero(stage)).run().weights()


def batch_norm_in_bf16(stage, folder):
    accelerator = Accelerator(mixed_precision="bf16", **zero(stage))
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    accelerator.backward(model(torch.eye(4)).pow(3).mean())
    optimizer.step()
    return model


def beside_a_frozen_model(stage, folder):
    training = loops.Training(**zero(stage))
    reference = training.accelerator.prepare(support.build(seed=3).eval())
    training.run(1)
    with torch.no_grad():
        return reference(support.dataset().tensors[0]), reference.head.weight.numel(), reference


def with_a_teacher(stage, folder):
    theirs = {"zero_optimization": {"stage": 4 - stage}, "train_micro_batch_size_per_gpu": 1}
    plugins = {"student": zero(stage)["deepspeed_plugin"], "teacher": DeepSpeedPlugin(theirs)}
    training = loops.Training(cpu=True, deepspeed_plugins=plugins)
    state = training.accelerator.state
    with pytest.raises(ConfigError, match=r"no 'tutor'. It has \['student', 'teacher'\]"):
        state.select_deepspeed_plugin("tutor")
    state.select_deepspeed_plugin("teacher")
    assert get_active_deepspeed_plugin(state).zero_stage == 4 - stage
    if stage != 2:
        integration = import_module("transformers.integrations.deepspeed")
        assert integration.is_deepspeed_zero3_enabled() == (stage == 1)
    teacher = training.accelerator.prepare(support.build(seed=3).eval())
    training.loss = partial(distilled, training.model, teacher)
    sharded = [model.head.weight.numel() == 0 for model in (training.model, teacher)]
    return training.run().weights(), sharded


def distilled(student, teacher, words, _labels):
    with torch.no_grad():
        targets = teacher(words).softmax(1)
    return cross_entropy(student(words), targets)


def loaded_from_a_file(stage, folder):
    training = loops.Training(support.build(seed=7), **zero(stage))
    training.model(support.dataset().tensors[0])  # Stage 3 then has small weights gathered.
    load_checkpoint_in_model(training.model, folder / "start.pt")
    return training.run().weights()


def loaded_from_a_state_dict(stage, folder):
    training = loops.Training(support.build(seed=7), **zero(stage))
    model, start = training.accelerator.unwrap_model(training.model), support.build()
    with pytest.raises(RuntimeError, match=r"bias is \(2,\) there and \(11,\) in the model"):
        model.head.load_state_dict({"bias": torch.ones(2)}, strict=False)
    model.blocks.load_state_dict(start.blocks.state_dict())
    rest = {key: value for key, value in start.state_dict().items() if "blocks" not in key}
    model.load_state_dict(rest, strict=False)
    return training.run().weights()


def with_idle_groups(stage, folder):
    def make(model):
        frozen, groups = model.blocks[1].up.bias, support.groups(model)
        groups[1]["params"] = [p for p in groups[1]["params"] if p is not frozen]
        idle = [{"params": [], "lr": 1.0}, {"params": [frozen], "lr": 1.0}]
        return torch.optim.AdamW(idle + groups, lr=0.02, eps=1e-2)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)

    first = loops.Training(None, make, schedule, **zero(stage)).run(1)
    first.accelerator.save_state(folder / f"idle{stage}")
    return loops.resume(folder / f"idle{stage}", make=make, schedule=schedule, **zero(stage))


def timed_in_bf16(stage, folder):
    return loops.timed_in_bf16(**zero(stage))


def refusals(stage, folder):
    accelerator, model = Accelerator(**zero(stage)), support.build()
    with pytest.raises(ConfigError, match="in the same call to prepare"):
        accelerator.prepare(support.adam(model))
    with pytest.raises(ConfigError, match="Adafactor needs each weight's shape"):
        accelerator.prepare(model, torch.optim.Adafactor(model.parameters()))
    model, first = accelerator.prepare(model, support.adam(model))
    with pytest.raises(ConfigError, match="clips all gradients together"):
        accelerator.clip_grad_norm_(model.head.parameters(), 1.0)
    accelerator.prepare(other := support.build(), support.adam(other))
    with pytest.raises(ConfigError, match="one optimizer, the last that was prepared"):
        first.step()
    with pytest.raises(ConfigError, match="no fp16 on the CPU"):
        Accelerator(mixed_precision="fp16", **zero(stage))
    return accelerator.state.deepspeed_plugin.deepspeed_config


CASES = (
    *(from_the_json, scheduled_by_a_callable, after_a_failed_window, through_a_method),
    *(with_state_from_before, compiled, batch_norm_in_bf16, beside_a_frozen_model, refusals),
    *(loaded_from_a_file, loaded_from_a_state_dict, with_idle_groups, timed_in_bf16),
    with_a_teacher,
)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    torch.save(support.build().state_dict(), folder / "start.pt")

    def run():
        return {(case.__name__, stage): case(stage, folder) for stage in STAGES for case in CASES}

    return notebook_launcher(run, num_processes=2)


@pytest.fixture(params=STAGES)
def stage(request):
    return request.param


def test_the_jsons_optimizer_scheduler_and_clipping_train_and_resume(results, stage):
    model, optimizer, _ = plain_training()
    weights, rates = results["from_the_json", stage]
    assert_same_weights(weights, model)
    assert rates == pytest.approx([group["lr"] for group in optimizer.param_groups])


@pytest.mark.parametrize(
    "case",
    [
        "scheduled_by_a_callable",
        "after_a_failed_window",
        "through_a_method",
        "with_state_from_before",
        "compiled",
        "loaded_from_a_file",
        "loaded_from_a_state_dict",
        "with_idle_groups",
    ],
)
def test_training_matches_one_process(results, stage, case):
    assert_same_weights(results[case, stage], plain_training()[0])


def test_batch_norm_trains_in_bf16_and_comes_back_in_fp32(results, stage):
    norm = results["batch_norm_in_bf16", stage][1]
    assert norm.running_mean.dtype is norm.weight.dtype is torch.float32
    assert norm.running_mean.any() and (norm.weight != 1).any()


def test_bf16_does_not_round_the_inputs(results, stage):
    support.assert_only_the_layers_rounded(results["timed_in_bf16", stage])


def test_a_model_without_an_optimizer_runs_and_stage_three_shards_it(results, stage):
    predictions, held, returned = results["beside_a_frozen_model", stage]
    expected = support.build(seed=3)
    torch.testing.assert_close(predictions, expected(support.dataset().tensors[0]))
    assert_same_weights(returned.state_dict(), expected, tolerance=0)
    assert (held == 0) == (stage == 3)


def test_a_student_and_its_teacher_each_have_their_own_stage(results, stage):
    alone = loops.Training(cpu=True)
    alone.loss = partial(distilled, alone.model, support.build(seed=3))
    weights, sharded = results["with_a_teacher", stage]
    assert_same_weights(weights, alone.run().accelerator.unwrap_model(alone.model))
    assert sharded == [stage == 3, stage == 1]


@pytest.mark.timeout(1800)
@pytest.mark.skipif(
    not os.path.exists("/usr/include/libaio.h"), reason="needs libaio-dev, and minutes to compile"
)
def test_weights_and_state_in_files_train_save_and_resume(tmp_path):
    where = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    sharding = {
        "offload_optimizer": where,
        "offload_param": {**where, "max_in_cpu": 0, "buffer_size": 4096, "buffer_count": 30},
        "stage": 3,
        "stage3_param_persistence_threshold": 20,
        "sub_group_size": 500,
    }
    plugin = DeepSpeedPlugin({"zero_optimization": sharding, "aio": {"block_size": 512}})
    options = {"cpu": True, "deepspeed_plugin": plugin}

    def run():
        Accelerator(**options)
        for name in ("optimizer_utils", "partitioned_param_swapper"):
            # It would keep in memory whatever is under a megabyte.
            import_module(f"deepspeed.runtime.swap_tensor.{name}").MIN_AIO_BYTES = 0
        found = loops.train_and_save(tmp_path, **options)
        again = loops.Training(support.build(seed=7), **options).run(1)
        frozen = again.accelerator.prepare(support.build(seed=3))
        found["files"] = {path.name.partition("-")[0] for path in tmp_path.rglob("*.swp")}
        found["resumed"] = loops.resume(tmp_path / "halfway", **options)
        for left_out in ("offload_optimizer", "offload_param"):
            only = {key: value for key, value in sharding.items() if key != left_out}
            plugin = DeepSpeedPlugin({"zero_optimization": only, "aio": {"block_size": 512}})
            found[left_out] = loops.resume(tmp_path / "halfway", cpu=True, deepspeed_plugin=plugin)
        stepped = loops.Training(support.build(seed=7), **options).run(1)
        stepped.accelerator.load_state(tmp_path / "halfway")
        found["rewound"] = stepped.run(1).weights()
        found["uneven"], found["bf16"] = loops.uneven_steps(**options), loops.in_bf16(**options)
        found["in memory"] = loops.uneven_steps(**zero(3)), loops.in_bf16(**zero(3))
        return found, frozen, again.run(1).weights()

    found, frozen, beside = notebook_launcher(run, num_processes=2)
    expected, optimizer, norms = plain_training()
    assert "exp_avg" in found["files"] and any("param" in name for name in found["files"])
    assert_same_weights(found["model"].state_dict(), expected)
    for case in ("weights", "resumed", "rewound", "offload_optimizer", "offload_param"):
        assert_same_weights(found[case], expected)
    assert found["norms"] == pytest.approx(list(map(float, norms)), rel=1e-4)
    torch.testing.assert_close(
        found["optimizer"].state_dict()["state"], optimizer.state_dict()["state"], atol=1e-5, rtol=0
    )
    assert_same_weights(frozen.state_dict(), support.build(seed=3), tolerance=0)
    assert_same_weights(beside, plain_training(model=support.build(seed=7))[0])
    uneven, in_bf16 = found["in memory"]
    torch.testing.assert_close(found["uneven"], uneven)
    assert_same_weights(found["bf16"]["model"].state_dict(), in_bf16["model"], 1e-2)
    assert not list((tmp_path / "swap").iterdir())


def test_the_plugin_shows_the_config_in_force(results, stage):
    shown = results["refusals", stage]
    assert (shown["zero_optimization"]["stage"], shown["train_batch_size"]) == (stage, 2)


def test_one_process_needs_no_launcher(new_kernel):
    kernel = new_kernel(PYTHONPATH=str(xla.ROOT), NBACCEL_CPU="1")
    kernel.run(
        """
        import os
        from nbaccel import DeepSpeedPlugin, FullyShardedDataParallelPlugin
        from tests.strategies import loops, support

        for options in (
            {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=0)},
            {"deepspeed_plugin": DeepSpeedPlugin(zero_stage=3)},
            {"fsdp_plugin": FullyShardedDataParallelPlugin(cpu_offload=True)},
        ):
            weights = loops.Training(**options).run().weights()
            support.assert_same_weights(weights, support.plain_training()[0])
        assert "LOCAL_RANK" not in os.environ
        """
    )


@pytest.mark.gpu(2)
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_gpus_match_one_process(stage, precision):
    if find_spec("deepspeed") is None:
        pytest.skip("needs deepspeed")
    options = zero(stage, fp16={"enabled": "auto", "initial_scale_power": 8})
    options.update(cpu=False, mixed_precision=precision)
    weights = notebook_launcher(lambda: loops.Training(**options).run().weights(), (), 2)
    assert_same_weights(weights, plain_training()[0], 1e-4 if precision == "no" else 1e-2)
