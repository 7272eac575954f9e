"""The memory estimate of a mesh, beside a real run."""

import pytest
import torch

from nbaccel import ParallelismConfig, estimate_memory, notebook_launcher
from tests.bigmodel.measuring import LiveTensors
from tests.bigmodel.support import empty, llama
from tests.mesh import support

BATCH = dict.fromkeys(("input_ids", "labels"), torch.zeros(8, 64, dtype=torch.long))


def build():
    return llama(hidden_size=256, intermediate_size=768, num_hidden_layers=4).train()


def peak_on(sizes):
    accelerator = support.on(sizes)
    with LiveTensors() as live:
        model = build()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for _ in range(2):
            with accelerator.maybe_context_parallel([tokens := BATCH["labels"].clone()], [1]):
                inputs = dict.fromkeys(BATCH, tokens)
                accelerator.forward_backward(model, inputs, None, lambda output, _: output.loss)
            optimizer.step()
            optimizer.zero_grad()
    return live.peak


@pytest.mark.integration
@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the CPU's tensors")
@pytest.mark.parametrize(("name", "most"), [("pp_size", 1.1), ("cp_size", 1.1), ("tp_size", 1.5)])
def test_the_estimate_is_close_to_the_fullest_ranks_peak_or_above_it(name, most):
    config = ParallelismConfig(**{name: 2})
    estimate = estimate_memory(empty(build), BATCH, num_devices=2, parallelism_config=config)
    measured = max(notebook_launcher(peak_on, ({name: 2},), 2, results="all"))
    assert 0.9 < estimate.mesh("full", "fp32").peak / measured < most
