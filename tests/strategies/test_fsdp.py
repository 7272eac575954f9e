"""What only FSDP does, on real ranks."""

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy

from nbaccel import (
    Accelerator,
    ConfigError,
    GradScalerKwargs,
    init_empty_weights,
    load_checkpoint_in_model,
    notebook_launcher,
)
from nbaccel import FullyShardedDataParallelPlugin as Plugin
from tests.strategies import loops, support
from tests.strategies.support import Net, assert_ordinary, assert_same_weights, plain_training


@pytest.fixture(autouse=True)
def sharded_on_the_cpu(monkeypatch):
    monkeypatch.setenv("NBACCEL_STRATEGY", "fsdp")
    monkeypatch.setenv("NBACCEL_CPU", "1")


def launch(function, ranks=2):
    return notebook_launcher(function, num_processes=ranks)


def test_each_rank_holds_its_share_of_weights_gradients_and_state():
    def held():
        training = loops.Training().run(1)
        training.batch(*next(iter(training.loader)))  # half a window
        weight = training.model.blocks[0].up.weight
        tensors = weight, weight.grad, training.optimizer.state[weight]["exp_avg"]
        assert all(isinstance(block, FSDPModule) for block in training.model.blocks)
        return [tuple(tensor.to_local().shape) for tensor in tensors]

    assert launch(held) == [(16, 16)] * 3


def test_a_checkpoint_opens_at_another_number_of_ranks(tmp_path):
    launch(lambda: loops.Training().run(1).accelerator.save_state(tmp_path), ranks=3)
    assert_same_weights(launch(lambda: loops.resume(tmp_path)), plain_training()[0])


def test_a_checkpoint_in_the_middle_of_a_window_keeps_its_gradients(tmp_path):
    def resumed():
        first = loops.Training()
        first.batch(*next(batches := iter(first.loader)))
        first.accelerator.save_state(tmp_path)
        batches.close()
        second = loops.Training(support.build(seed=7))
        second.accelerator.load_state(tmp_path)
        return second.run().weights()

    assert_same_weights(launch(resumed), plain_training()[0])


def test_an_empty_model_is_loaded_shard_by_shard(tmp_path):
    save_model(support.build(), tmp_path / "model.safetensors")

    def train():
        with init_empty_weights():
            model = Net()
        training = loops.Training(model)
        with pytest.raises(ConfigError, match=r"temperature was empty .* still has no values"):
            training.model(support.dataset().tensors[0])
        load_checkpoint_in_model(training.model, tmp_path)
        return training.run().model

    model, expected = launch(train, ranks=3), plain_training()[0]
    assert_same_weights(model.state_dict(), expected)
    assert_ordinary(model, expected)


def test_only_rank_zero_needs_real_weights():
    def train():
        with init_empty_weights():
            empty = Net()
        is_first = Accelerator().is_main_process
        return loops.Training(support.build() if is_first else empty).run().weights()

    assert_same_weights(launch(train), plain_training()[0])


def test_param_init_fn_fills_an_empty_model_as_one_process_would():
    def build():
        return nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 2))

    def predict(shard_size, seed):
        with init_empty_weights():
            model = build()
        plugin = Plugin(param_init_fn=nn.Linear.reset_parameters, shard_size=shard_size)
        accelerator = Accelerator(fsdp_plugin=plugin)
        torch.manual_seed(seed)
        return accelerator.prepare(model)(torch.ones(3)).detach()

    def both():  # shards with one seed, and replicas with a seed each
        return predict(2, 0), predict(1, Accelerator().process_index)

    torch.manual_seed(0)
    expected = build()(torch.ones(3))
    for predictions in notebook_launcher(both, num_processes=2, results="all"):
        torch.testing.assert_close(predictions, (expected, expected))


@pytest.mark.parametrize(
    "make",
    [
        # It makes its state when it is built, for the whole weights.
        lambda model: torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1),
        # As on a GPU, one operation takes the sharded weights and the whole scalar.
        lambda model: torch.optim.AdamW(model.parameters(), 0.02, eps=1e-2, foreach=True),
    ],
    ids=["adagrad", "foreach"],
)
def test_an_optimizer_built_before_prepare_trains_the_shards(make):
    weights = launch(lambda: loops.Training(make=make).run().weights())
    assert_same_weights(weights, plain_training(make=make)[0])


def test_an_overflow_in_one_shard_skips_the_update_on_every_rank():
    def train():
        accelerator = Accelerator(
            mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=8.0)]
        )
        model = support.build()
        model, optimizer = accelerator.prepare(model, support.adam(model))
        words, labels = support.dataset().tensors
        seen = []
        for overflows in (True, False):
            accelerator.backward(cross_entropy(model(words), labels))
            if overflows and accelerator.process_index == 1:
                model.head.bias.grad.to_local().fill_(torch.inf)
            norm = accelerator.clip_grad_norm_(model.parameters(), 10.0)
            optimizer.step()
            optimizer.zero_grad()
            seen.append((optimizer.step_was_skipped, accelerator.scaler.get_scale()))
        return seen, float(norm)

    model = support.build()
    cross_entropy(model(support.dataset().tensors[0]), support.dataset().tensors[1]).backward()
    expected = float(nn.utils.clip_grad_norm_(model.parameters(), 10.0))
    for seen, norm in notebook_launcher(train, num_processes=2, results="all"):
        assert seen == [(True, 4.0), (False, 4.0)]
        assert norm == pytest.approx(expected, rel=1e-2)


def test_activation_checkpointing_runs_each_block_twice():
    def calls(recompute):
        seen = []
        model = support.build()
        model.blocks[0].up.register_forward_pre_hook(lambda *_: seen.append(None))
        training = loops.Training(model, fsdp_plugin=Plugin(activation_checkpointing=recompute))
        training.batch(*next(iter(training.loader)))
        return len(seen)

    assert launch(lambda: (calls(False), calls(True))) == (1, 2)


def test_norms_operations_in_place_and_exact_inputs_work():
    def build():
        torch.manual_seed(0)
        layers = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Linear(4, 2)
        return nn.Sequential(*layers)

    x = torch.randn(8, 3, 4, generator=torch.Generator().manual_seed(0))

    def gradient(precision):
        accelerator = Accelerator(mixed_precision=precision)
        model = accelerator.prepare(build())
        accelerator.backward(model(x).square().mean())
        return model[0].weight.grad.full_tensor()

    (model := build())(x).square().mean().backward()
    exact, rounded, timed = launch(
        lambda: (gradient("no"), gradient("bf16"), loops.timed_in_bf16())
    )
    support.assert_only_the_layers_rounded(timed)
    torch.testing.assert_close(exact, model[0].weight.grad)
    torch.testing.assert_close(rounded, model[0].weight.grad, atol=0.01, rtol=0)


def test_a_model_returned_by_the_main_process_alone_is_whole():
    def train():
        training = loops.Training().run()
        training.accelerator.end_training()
        return training.model if training.accelerator.is_main_process else None

    assert_same_weights(launch(train).state_dict(), plain_training()[0])


def test_the_plugin_can_be_edited_until_prepare():
    def units():
        accelerator = Accelerator()
        accelerator.state.fsdp_plugin.auto_wrap_policy = "no_wrap"
        return sum(isinstance(m, FSDPModule) for m in accelerator.prepare(Net()).modules())

    assert launch(units) == 1


def test_models_that_cannot_be_sharded_are_refused():
    def prepare():
        accelerator = Accelerator()
        with pytest.raises(ConfigError, match="built different models: they disagree about bias"):
            accelerator.prepare(nn.Linear(2, 2 + accelerator.process_index))
        inner = accelerator.prepare(nn.Linear(2, 2))
        with pytest.raises(ConfigError, match="sharded already"):
            accelerator.prepare(nn.Sequential(inner))

    launch(prepare)


@pytest.mark.gpu(2)
@pytest.mark.parametrize("offload", [False, True])
def test_gpus_match_one_process(monkeypatch, offload):
    monkeypatch.delenv("NBACCEL_CPU")
    assert launch(lambda: loops.Training().accelerator.device.type) == "cuda"
    weights = launch(
        lambda: loops.Training(fsdp_plugin=Plugin(cpu_offload=offload)).run().weights()
    )
    assert_same_weights(weights, plain_training()[0], tolerance=1e-4)
