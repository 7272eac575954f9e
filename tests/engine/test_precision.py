import pytest
import torch
from torch import nn

from nbaccel import Accelerator
from nbaccel.utils import AutocastKwargs, GradScalerKwargs
from tests.engine.support import (
    Net,
    assert_all_close,
    loader_of,
    mse,
    on_ranks,
    plain_training,
    samples,
    sgd,
    weights,
)

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def train(precision, ranks):
    accelerator, model = Accelerator(mixed_precision=precision), Net()
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader_of(96, 12 // ranks))
    skips = []
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(10 * mse(model(x), y))
        accelerator.unscale_gradients()
        accelerator.clip_grad_norm_(model.parameters(), 2.0)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        skips.append(accelerator.optimizer_step_was_skipped)
    return weights(model), skips, accelerator.scaler and accelerator.scaler.get_scale()


@pytest.mark.parametrize("precision", DTYPES)
def test_mixed_precision_is_torchs_own_recipe(precision):
    model, scaler = Net(), torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    optimizer, skips = sgd(model), []
    for x, y in loader_of(96, 12):
        optimizer.zero_grad()
        with torch.autocast("cpu", DTYPES[precision]):
            prediction = model(x)
        scaler.scale(10 * mse(prediction.float(), y)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skips.append(scaler.get_scale() < before)
    ours, our_skips, scale = train(precision, 1)
    assert torch.equal(ours, weights(model))
    assert our_skips == skips
    assert (any(skips), scale) == ((True, scaler.get_scale()) if scale else (False, None))
    assert not all(skips)


@pytest.mark.parametrize("fused", [False, True])
def test_overflow_on_one_rank_skips_the_update_and_the_scheduler_on_all(fused):
    def run():
        handlers = [GradScalerKwargs(init_scale=8.0)]
        accelerator, model = Accelerator(mixed_precision="fp16", kwargs_handlers=handlers), Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, scheduler, loader_of(36, 6)
        )
        skips = []
        for step, (x, y) in enumerate(loader):
            overflows = step == 2 and accelerator.is_last_process
            accelerator.backward(mse(model(x), y) * (1e30 if overflows else 1))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            skips.append(optimizer.step_was_skipped)
        assert (skips, scheduler.last_epoch) == ([False, False, True], 4)
        assert accelerator.scaler.get_scale() == 4
        return weights(model)

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in list(loader_of(36, 12))[:2]:
        optimizer.zero_grad()
        model.loss(x, y).backward()
        optimizer.step()
    assert_all_close(on_ranks(2, run), weights(model), 2e-3)


@pytest.mark.parametrize("clip", [False, True])
def test_two_optimizers_stay_right_while_the_scale_changes(clip):
    handlers = [GradScalerKwargs(init_scale=2.0, growth_interval=1)]
    accelerator, model = Accelerator(mixed_precision="fp16", kwargs_handlers=handlers), Net()
    model, *optimizers = accelerator.prepare(model, sgd(model.body), sgd(model.head))
    for x, y in loader_of(36, 12):
        accelerator.backward(mse(model(x), y))
        if clip:
            accelerator.clip_grad_norm_(model.parameters(), 1e9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert accelerator.scaler.get_scale() > 2
    torch.testing.assert_close(weights(model), plain_training(36, 12, 1), atol=2e-3, rtol=0)


@pytest.mark.parametrize("growth_interval", [1, 100])
def test_gradients_that_were_clipped_can_wait_through_another_backward_pass(growth_interval):
    def run(prepare, backward, clip):
        first, second = Net(1), Net(2)
        *models, one, other = prepare(first, second, sgd(first), sgd(second))
        for x, y in loader_of(24, 12):
            for model in *models, models[0]:
                backward(model.loss(x, y))
                clip(model.parameters(), 0.5)
            for optimizer in one, other:
                optimizer.step()
                optimizer.zero_grad()
        return weights(first), weights(second)

    handlers = [GradScalerKwargs(init_scale=16.0, growth_interval=growth_interval)]
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=handlers)
    ours = run(accelerator.prepare, accelerator.backward, accelerator.clip_grad_norm_)
    plain = run(lambda *parts: parts, torch.Tensor.backward, nn.utils.clip_grad_norm_)
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=0)


def test_a_method_that_trains_computes_with_the_weights_of_each_step():
    class Learner(Net):
        def fit(self, optimizer):
            for x, y in loader_of(48, 12):
                optimizer.zero_grad()
                self.loss(x, y).backward()
                optimizer.step()

    model = Learner()
    model, optimizer = Accelerator(mixed_precision="bf16", cpu=True).prepare(model, sgd(model))
    model.fit(optimizer)
    torch.testing.assert_close(weights(model), plain_training(48, 12, 1), atol=5e-3, rtol=0)


def test_a_step_given_up_after_unscaling_does_not_spoil_the_next():
    handlers = [GradScalerKwargs(init_scale=64.0)]
    accelerator, model = Accelerator(mixed_precision="fp16", kwargs_handlers=handlers), Net()
    model, optimizer = accelerator.prepare(model, sgd(model))
    optimizer.step()
    for _ in range(2):
        optimizer.zero_grad()
        accelerator.backward(model.loss(*samples(8)))
        accelerator.clip_grad_norm_(model.parameters(), 1e9)
    optimizer.step()
    torch.testing.assert_close(weights(model), plain_training(8, 8, 1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_forward_and_methods_compute_in_half_and_answer_in_fp32(ranks):
    def run():
        accelerator, plain, seen = Accelerator(mixed_precision="bf16"), Net(), []
        plain.head.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
        model = accelerator.prepare(plain)
        x, y = samples(4)
        outputs = model(x), model.forward(x), model.loss(x, y)
        assert seen == [torch.bfloat16] * 3
        assert {output.dtype for output in outputs} == {torch.float32}
        plain(x)
        with accelerator.autocast():
            plain(x)
        with accelerator.autocast(AutocastKwargs(enabled=False)):
            plain(x)
        assert seen[3:] == [torch.float32, torch.bfloat16, torch.float32]

    on_ranks(ranks, run)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_step_on_cuda_never_waits_for_the_device(precision):
    accelerator, model = (
        Accelerator(mixed_precision=precision, gradient_accumulation_steps=2),
        Net(),
    )
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader_of(48, 6))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(x), y), weight=len(x))
                accelerator.clip_grad_norm_(model.parameters(), 1e9)
                optimizer.step()
                optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(weights(model).cpu(), plain_training(48, 12, 1), atol=2e-2, rtol=0)


@pytest.mark.gpu(2)
def test_two_gpus_agree_with_one_in_fp16():
    model, scaler, skips = Net().cuda(), torch.amp.GradScaler("cuda"), []
    optimizer = sgd(model)
    for x, y in loader_of(96, 12):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            prediction = model(x.cuda())
        scaler.scale(10 * mse(prediction.float(), y.cuda())).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        before = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skips.append(scaler.get_scale() < before)
    assert not all(skips)
    results = on_ranks(2, train, "fp16", 2)
    assert_all_close([found for found, _, _ in results], weights(model).cpu(), 5e-3)
    assert [each[1:] for each in results] == [(skips, scaler.get_scale())] * 2


@pytest.mark.parametrize("passes", [1, 2])
def test_clipping_by_value_does_not_hide_an_overflow(passes):
    handlers = [GradScalerKwargs(init_scale=8.0)]
    accelerator, model = Accelerator(mixed_precision="fp16", kwargs_handlers=handlers), Net()
    model, optimizer = accelerator.prepare(model, sgd(model))
    for factor in [float("inf"), 1.0][:passes]:
        accelerator.backward(factor * model.head.bias.sum())
        accelerator.clip_grad_value_(model.parameters(), 0.5)
    optimizer.step()
    assert optimizer.step_was_skipped
    assert torch.equal(weights(model).cpu(), weights(Net()))
