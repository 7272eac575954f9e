"""The control flow of each mesh on NCCL. `tests/mesh` has the numbers."""

import pytest

from tests.faults.conftest import as_cell
from tests.gpu.conftest import assert_quiet

SET_UP = """
from nbaccel import ParallelismConfig

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        if getattr(self, "is_broken", False):
            raise ValueError("a fault in one stage")
        heads = self.up(x).unflatten(-1, (-1, 4)).transpose(1, 2)
        heads = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return self.down(heads.transpose(1, 2).flatten(2))

def on_mesh(broken=None, **sizes):
    from nbaccel._strategies.mesh import validation
    if "GPU_SIM_DEVICES" in os.environ:  # Its kernels compute nothing that could be compared.
        validation._any_differs = validation.require_same_inputs = lambda *_: False
        torch.backends.cuda.enable_mem_efficient_sdp(False)
    plan = {"*.up": "colwise", "*.down": "rowwise"}
    accelerator = Accelerator(parallelism_config=ParallelismConfig(tp_plan=plan, **sizes))
    model = nn.Sequential(*(Block() for _ in range(4)))
    model[3].up.weight = model[0].up.weight
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for step, rows in enumerate((9, 2, 5)):
        if broken is not None:
            model[broken].is_broken = step == 1
        x = torch.ones(rows, 4 + 2 * step, 8, device=accelerator.device)
        with accelerator.maybe_context_parallel([x], [1]):
            loss = accelerator.forward_backward(model, x, None, lambda y, _: y.mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    with torch.no_grad():
        return tuple(model(x).shape), len(accelerator.get_state_dict(model))
"""


@pytest.mark.gpu(4)
def test_each_pair_of_dimensions_trains_and_evaluates(kernel):
    kernel.run(SET_UP)
    cell = kernel.run("""
        import itertools
        names = "dp_replicate_size", "dp_shard_size", "pp_size", "cp_size", "tp_size"
        meshes = [{"pp_size": 4}, *({a: 2, b: 2} for a, b in itertools.combinations(names, 2))]
        found = notebook_launcher(lambda: [on_mesh(**sizes) for sizes in meshes], (), 4)
    """)
    assert kernel.value("found") == [((5, 8, 8), 16)] * 11
    assert cell.text == ""


@pytest.mark.gpu(4)
@pytest.mark.parametrize("stage", [0, 2])
def test_a_fault_in_one_stage_is_that_ranks(kernel, stage):
    kernel.run(SET_UP)
    failed = kernel.fail(f"notebook_launcher(lambda: on_mesh({stage}, pp_size=4), (), 4)")
    assert failed.error["evalue"].startswith(f"rank {stage} raised ValueError: a fault in one")
    assert_quiet(failed)


@pytest.mark.gpu(2)
def test_after_a_fault_in_a_cell_a_restart_is_asked_for_and_works(kernel):
    kernel.run(SET_UP)
    failed = kernel.fail(as_cell("on_mesh(3, pp_size=2)"))
    assert failed.error["evalue"].startswith("rank 1 raised ValueError")
    assert "%nbaccel restart" in failed.error["evalue"]
    kernel.run("%nbaccel restart")
    assert kernel.on_ranks("on_mesh(pp_size=2)") == [((5, 8, 8), 16)] * 2
