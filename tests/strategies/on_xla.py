"""What test_xla.py has the replicas run."""

import os
import threading

import torch
from torch.utils.data import DataLoader

from nbaccel import Accelerator, set_seed
from nbaccel._runtime import rng
from tests.strategies import loops


def _compilations():
    from torch_xla.debug import metrics

    training, counts = loops.Training(), []
    accelerator = training.accelerator
    for _ in range(3):
        for batch in training.loader:
            loss = training.batch(*batch)
            accelerator.gather_for_metrics(batch[1])
            accelerator.reduce(loss)
        accelerator.wait_for_everyone()
        fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
        counts.append(metrics.metric_data("CompileTime")[0])
        accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        float(training.norms[-1])  # It depends on a collective, and must not start one alone.
    return counts, fallbacks


def _collectives(accelerator):
    mine = torch.tensor([2**40 + accelerator.process_index]).to(accelerator.device)
    gathered = accelerator.gather(mine)
    shuffled = accelerator.prepare(DataLoader(range(9), 2, shuffle=True))
    return {
        "gathered": (gathered.device.type, gathered.tolist()),
        "summed": accelerator.reduce(mine, "sum").tolist(),
        "epoch": [n for batch in shuffled for n in accelerator.gather_for_metrics(batch).tolist()],
    }


def _draws(accelerator):
    def draw():
        return torch.rand(3, device=accelerator.device).tolist()

    set_seed(5, device_specific=True)
    first, state = draw(), rng.capture(accelerator.device)
    second = draw()
    rng.restore(state, accelerator.device)
    again = draw()
    set_seed(5, device_specific=True)
    return first, second, again, draw()


def survey():
    accelerator = Accelerator()
    return {
        "who": (accelerator.process_index, accelerator.num_processes, str(accelerator.device)),
        "where": (os.getpid(), threading.get_ident()),
        "compilations": _compilations(),
        "draws": _draws(accelerator),
        **_collectives(accelerator),
    }


def addressing():
    """What torch_xla would tell each chip of a v5e-8, under the variables of a notebook's image."""
    from unittest import mock

    from torch_xla._internal import tpu

    from nbaccel._strategies.xla import chips, replicas

    image = {
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,4,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": "local",
        "CLOUD_TPU_TASK_ID": "0",
    }
    told = []
    for chip in range(8):
        with mock.patch.dict(os.environ, image):
            replicas.forget_addressing(os.environ, chips.Chips(8))
            tpu.configure_topology(chip, 8)  # It only sets variables.
            told.append({name: os.environ[name] for name in (*image, "TPU_VISIBLE_CHIPS")})
    return told
