"""One script, run with each library."""

import importlib

import pytest
import torch

from tests.engine.support import Net, loader_of, mse, on_ranks, plain_training, sgd, weights


def script(package, split, steps):
    library, utils = map(importlib.import_module, (package, f"{package}.utils"))
    config = utils.DataLoaderConfiguration(split, use_seedable_sampler=True, data_seed=3)
    accelerator = library.Accelerator(
        cpu=True, gradient_accumulation_steps=steps, dataloader_config=config
    )
    model = Net()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    loaders = loader_of(45, 6 if split else 3, shuffle=True), loader_of(11, 6 if split else 3)
    model, optimizer, scheduler, train, check = accelerator.prepare(
        model, optimizer, scheduler, *loaders
    )
    seen = [len(train), train.total_batch_size]
    for _ in range(2):
        for x, y in train:
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(x), y))
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen.append([x, accelerator.sync_gradients, scheduler.get_last_lr()])
    with torch.no_grad():
        seen += [accelerator.gather_for_metrics((model(x), y)) for x, y in check]
    mine = torch.full((1, 1 + accelerator.process_index), 3.0)
    seen.append(accelerator.gather(accelerator.pad_across_processes(mine, 1, -1, True)))
    seen += [accelerator.reduce(mine.sum()), utils.reduce(mine.sum()), utils.gather_object([1, 2])]
    for pad in False, True:
        with accelerator.split_between_processes([1, 2, 3, 4, 5], pad) as part:
            seen.append(part)
    return seen, weights(model)


@pytest.mark.parametrize(("split", "steps"), [(False, 2), (True, 1)])
def test_a_ported_script_sees_the_same_batches_rates_metrics_and_weights(split, steps):
    def both():
        return script("accelerate", split, steps), script("nbaccel", split, steps)

    for theirs, ours in on_ranks(2, both):
        torch.testing.assert_close(ours, theirs)


def test_the_batch_size_shrinks_by_the_same_steps():
    def tried(package):
        sizes = []

        def job(batch_size):
            sizes.append(batch_size)
            if batch_size > 15:
                raise RuntimeError("CUDA out of memory.")

        utils = importlib.import_module(f"{package}.utils")
        utils.find_executable_batch_size(job, starting_batch_size=20)()
        return sizes

    assert tried("nbaccel") == tried("accelerate") == [20, 18, 16, 14]


def differences(package):
    """Each is true where the library gives what one process would."""
    accelerator = importlib.import_module(package).Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )

    def is_exact(count, top=False, clip=None, through=lambda model, x, y: mse(model(x), y)):
        model = Net()
        model, optimizer, loader = accelerator.prepare(model, sgd(model), loader_of(count, 3))
        for x, y in loader:
            with accelerator.accumulate(model):
                if top:
                    optimizer.zero_grad()
                accelerator.backward(through(model, x, y))
                if clip:
                    accelerator.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
                if not top:
                    optimizer.zero_grad()
        before_step = clip and (lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), clip))
        return torch.allclose(weights(model), plain_training(count, 12, 1, before_step), atol=1e-5)

    optimizer = accelerator.prepare(sgd(Net()))
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    optimizer.step()
    scheduler.step()
    assert is_exact(24)
    return {
        "zero_grad at the top": is_exact(24, top=True),
        "short last window": is_exact(18),
        "clipping at every batch": is_exact(24, clip=0.05),
        "custom method": is_exact(24, through=lambda model, x, y: model.module.loss(x, y)),
        "scheduler outside a loop": scheduler.state_dict()["last_epoch"] == 1,
        "keys": "head.bias" in accelerator.prepare(Net()).state_dict(),
    }


def test_the_documented_differences_are_real():
    theirs, ours = on_ranks(2, lambda: (differences("accelerate"), differences("nbaccel")))[0]
    assert [name for name, is_exact in theirs.items() if is_exact] == []
    assert [name for name, is_exact in ours.items() if not is_exact] == []
