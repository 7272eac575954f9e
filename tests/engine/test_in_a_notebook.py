"""The engine in a real kernel: after a failed `%%distributed` cell, and in its example notebook."""

import pytest

from tests.support import notebooks

SET_UP = """%%distributed -n 2
import torch
from nbaccel import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs
from nbaccel import GradScalerKwargs
from nbaccel.utils import gather_object

power = {"start_powerSGD_iter": 2, "min_compression_rate": 0.1}
hook = DistributedDataParallelKwargs(
    comm_hook=DDPCommunicationHookType.POWER_SGD, comm_state_option=power
)
accelerator = Accelerator(
    mixed_precision="fp16",
    gradient_accumulation_steps=2,
    kwargs_handlers=[hook, GradScalerKwargs(init_scale=4.0, growth_interval=3)],
)
model = torch.nn.Linear(4, 4)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    torch.utils.data.DataLoader(torch.randn(64, 4), 4, shuffle=True),
)

def epoch(fault=None):
    def reach(place):
        if fault == (step, place) and accelerator.is_last_process:
            raise ValueError(place)

    updates = []
    for step, x in enumerate(loader):
        with accelerator.accumulate(model):
            reach("forward")
            accelerator.backward(model(x).square().mean())
            accelerator.clip_grad_norm_(model.parameters(), 10.0)
            reach("step")
            optimizer.step()
            optimizer.zero_grad()
            updates.append(accelerator.sync_gradients)
    return updates
"""

GO_ON = """%%distributed
before = model.weight.detach().clone()
assert epoch() == [False, True] * 4
assert not torch.equal(before, model.weight)
first, second = gather_object([(model.weight.tolist(), accelerator.scaler.state_dict())])
assert first == second, (first, second)
"""


def test_training_goes_on_alike_on_all_ranks_after_a_fault_in_mid_step(kernel):
    kernel.run("%load_ext nbaccel")
    kernel.run(SET_UP)
    for fault in (4, "forward"), (5, "forward"), (4, "step"), (5, "step"):
        assert "rank 1" in kernel.fail(f"%%distributed\nepoch({fault})").error["evalue"]
        kernel.run(GO_ON)


@pytest.mark.integration
def test_the_policy_over_split_candidates_has_exact_gradients_and_learns(new_kernel):
    notebooks.run(kernel := new_kernel(), "candidates_across_devices.ipynb")
    assert kernel.value("difference") < 1e-5
    assert kernel.value("after > before + 0.5")
