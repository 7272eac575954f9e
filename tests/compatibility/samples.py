"""What a user might have saved, built with public names only, so that any release can run it."""

import operator
import threading
import warnings
from datetime import timedelta

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbaccel
from nbaccel import utils
from nbaccel.tracking import JSONLinesTracker


def options():
    return [
        utils.AORecipeKwargs(emulate=True),
        utils.AutocastKwargs(enabled=False),
        utils.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=3),
        utils.DeepSpeedPlugin({"zero_optimization": {"stage": 1}}, gradient_clipping=0.5),
        utils.DistributedDataParallelKwargs(comm_hook=utils.DDPCommunicationHookType.BF16),
        utils.DistributedType.MULTI_GPU,
        utils.DummyOptim([], lr=0.5),
        utils.DummyScheduler(None, total_num_steps=9),
        utils.DynamoBackend.EAGER,
        utils.FullyShardedDataParallelPlugin(fsdp_version=2, min_num_params=10),
        utils.GradientAccumulationPlugin(num_steps=4),
        utils.GradScalerKwargs(init_scale=8.0),
        utils.InitProcessGroupKwargs(timeout=timedelta(seconds=5)),
        utils.KwargsHandler(),
        utils.ProfileKwargs(activities=["cpu"]),
        utils.ProjectConfiguration("runs", total_limit=2),
        utils.RNGType.NUMPY,
        utils.TorchDynamoPlugin(backend="eager"),
    ]


def _training(accelerator):
    utils.set_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = TensorDataset(torch.rand(24, 4), torch.rand(24, 1))
    return accelerator.prepare(model, optimizer, scheduler, DataLoader(data, 2, shuffle=True))


def train(folder, resume):
    """The losses that follow a save in the middle of an epoch and of an update."""
    accelerator = nbaccel.Accelerator(gradient_accumulation_steps=2, cpu=True)
    model, optimizer, scheduler, loader = _training(accelerator)
    utils.set_seed(7 if resume else 1, device_specific=True)
    if resume:
        accelerator.load_state(folder)
    losses, is_saved = [], resume
    for _epoch in range(2):
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(x + torch.rand(4)), y)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(accelerator.gather(loss).tolist())
            if not is_saved and len(losses) == 3:
                accelerator.save_state(folder)
                losses, is_saved = [], True
    return losses


def others(scratch):
    """Whatever else nbaccel hands to a user, who may have put it in a `torch.save` file."""
    accelerator = nbaccel.Accelerator(mixed_precision="bf16", cpu=True)
    accelerator.log({"loss": 0.5}, step=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = nbaccel.debug_launcher(_result_with_a_lock)
    try:
        nbaccel.debug_launcher(operator.getitem, ({}, "label"))
    except nbaccel.RankError as caught:
        error = caught
    return {
        "accelerator": accelerator,
        "state": accelerator.state,
        "prepared": _training(accelerator),
        "rest of a loader": nbaccel.skip_first_batches(DataLoader(range(4)), 1),
        "result": result,
        "error": error,
        "history": nbaccel.history(),
        "estimate": nbaccel.estimate_memory(nn.Linear(8, 8), device_memory="1GiB"),
        "offloaded": nbaccel.disk_offload(nn.Linear(2, 2), scratch),
        "dispatched": nbaccel.dispatch_model(nn.Linear(2, 2), {"": "cpu"}, force_hooks=True),
        "tracker": JSONLinesTracker("run", "logs"),
        "tracker's name": utils.LoggerType.JSONL,
    }


def _result_with_a_lock():
    return {"lock": threading.Lock(), "prepared": _training(nbaccel.Accelerator())}
