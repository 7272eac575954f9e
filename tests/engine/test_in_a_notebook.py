"""The engine in a real kernel: cells that fail or run again."""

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


LOADERS = """%%distributed
from torch.utils.data import DataLoader, DistributedSampler

accelerator = Accelerator()
sampler = DistributedSampler(range(12), 2, accelerator.process_index)
loaders = accelerator.prepare(
    DataLoader(range(12), 2, sampler=sampler),
    DataLoader(range(12), 2, shuffle=True),
    DataLoader(range(12), 2),
)

def seen(loader):
    return gather_object([index for batch in loader for index in batch.tolist()])

def fail_after_entering(loader, rank):
    global held
    if accelerator.process_index == rank:
        next(held := iter(loader))
    raise ValueError

def each_gives_every_sample_once():
    return all(sorted(seen(loader)) == list(range(12)) for loader in loaders)
"""


def test_loaders_agree_again_after_a_failure_that_only_some_ranks_had_entered_them_for(kernel):
    kernel.run("%load_ext nbaccel")
    kernel.run(SET_UP)
    kernel.run(LOADERS)
    check = "%%distributed\nassert each_gives_every_sample_once()"
    for number, rank in (0, 0), (0, 1), (1, 0):
        kernel.fail(f"%%distributed\nfail_after_entering(loaders[{number}], {rank})")
        kernel.run(check)
    # Nor does a checkpoint keep one rank's place in a pass that the other never began.
    kernel.fail("%%distributed\nfail_after_entering(loaders[2], 1)")
    kernel.run("%%distributed\naccelerator.save_state('apart'); accelerator.load_state('apart')")
    kernel.run(check)


DEFINITIONS = """%%distributed
import weakref

accelerator = Accelerator(gradient_accumulation_steps=2)
data, weights = torch.arange(64.0).reshape(16, 4) / 64, []

class Counter:
    def state_dict(self): return {}
    def load_state_dict(self, state): pass

def built(seed):
    torch.manual_seed(seed)
    weights.append(weakref.ref((model := torch.nn.Linear(4, 1)).weight))
    return model

def train(steps):
    for _, x in zip(range(steps), loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model.weight.tolist(), scheduler.get_last_lr()
"""

BUILD = """%%distributed
model = built(0)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.utils.data.DataLoader(data, 2)
)
scheduler = accelerator.prepare(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
accelerator.register_for_checkpointing(counter := Counter())
"""

REFERENCE = "%%distributed\nreference = accelerator.prepare(built(1))"


def test_a_rerun_cell_replaces_what_it_prepared_in_memory_checkpoints_and_windows(kernel):
    kernel.run("%load_ext nbaccel")
    for cell in SET_UP, DEFINITIONS, BUILD, REFERENCE:
        kernel.run(cell)
    # It stops in the middle of a window.
    kernel.run("%%distributed\nfirst = train(3); accelerator.save_state('first')")
    for cell in REFERENCE, BUILD, BUILD:
        kernel.run(cell)
    kernel.run("%%distributed\nassert train(3) == first")
    kernel.run("""%%distributed
assert [weight() is not None for weight in weights] == [0, 0, 1, 0, 1]
train(4)
accelerator.load_state('first')
assert train(0) == first and torch.equal(reference.weight, built(1).weight)
accelerator.save_state('second')
""")
    kernel.run("%%distributed\naccelerator = Accelerator(gradient_accumulation_steps=2)")
    kernel.run(BUILD)
    kernel.run(REFERENCE)
    kernel.run("%%distributed\naccelerator.load_state('second'); assert train(0) == first")


def test_a_rerun_cell_frees_its_old_model_in_the_kernel_alone(kernel):
    kernel.run("import torch\nfrom nbaccel import Accelerator")
    for cell in DEFINITIONS, BUILD, REFERENCE, BUILD, BUILD:
        kernel.run(cell.removeprefix("%%distributed\n"))
    assert kernel.value("[weight() is not None for weight in weights]") == [0, 1, 0, 1]
