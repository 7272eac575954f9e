"""One script, run with each library."""

import importlib
from functools import partial

import pytest
import torch

from tests.engine.support import Net, loader_of, mse, on_ranks, sgd, weights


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
        partial(utils.find_executable_batch_size, starting_batch_size=20)(job)()
        return sizes

    assert tried("nbaccel") == tried("accelerate") == [20, 18, 16, 14]
