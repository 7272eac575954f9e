"""Measures each mesh's memory, and its step beside the same mesh written by hand in torch.

Run it on Linux as `python -m benchmarks.mesh`. It uses the GPUs if there are any. It exits with 1
if a rank's memory does not fall, or a step takes over 3% longer than the one by hand.
"""

import argparse
import ctypes
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import nbaccel
from benchmarks.fsdp_memory import held, status

LAYERS, WIDTH, HEAD, ROWS, TOKENS, MICROBATCHES = 4, 384, 48, 8, 128, 4
PLAN = {"*.qkv": "colwise", "*.out": "rowwise", "*.up": "colwise", "*.down": "rowwise"}
MESHES = [
    {"tp_size": 2},
    {"pp_size": 2},
    {"cp_size": 2},
    {"dp_shard_size": 2, "tp_size": 2},
    {"dp_shard_size": 2, "pp_size": 2},
]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.group = None  # For context parallelism by hand.

    def trade(self, x, cut, join):
        if self.group is None:
            return x
        mine = torch.stack(x.chunk(self.group.size(), cut))
        return torch.cat(all_to_all_single_autograd(mine, None, None, self.group).unbind(), join)

    def forward(self, x):
        heads = self.qkv(self.first(x)).unflatten(-1, (-1, 3 * HEAD)).transpose(1, 2)
        q, k, v = (self.trade(each, 1, 2) for each in heads.chunk(3, -1))
        mixed = self.trade(functional.scaled_dot_product_attention(q, k, v, is_causal=True), 2, 1)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second(x))))


def build(width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(LAYERS)))


def batch(accelerator, width=WIDTH):
    rows = ROWS // accelerator.parallelism_config.data_parallel_size
    generator = torch.Generator().manual_seed(accelerator.data_parallel_shard_rank)
    return [
        torch.randn(rows, TOKENS, width, generator=generator).to(accelerator.device) for _ in "xy"
    ]


def with_nbaccel(sizes, width=WIDTH):
    config = nbaccel.ParallelismConfig(tp_plan=PLAN, num_microbatches=MICROBATCHES, **sizes)
    accelerator, model = nbaccel.Accelerator(parallelism_config=config), build(width)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    x, y = batch(accelerator, width)

    def step():
        optimizer.zero_grad()
        with accelerator.maybe_context_parallel([x, y], [1, 1]):
            accelerator.forward_backward(model, x, y, functional.mse_loss)
        optimizer.step()

    return accelerator, model, optimizer, step


def by_hand(accelerator):
    mesh, model = accelerator.torch_device_mesh, build().to(accelerator.device)
    stages, stage, parts = mesh["pp"].size(), mesh.get_local_rank("pp"), mesh["cp"].size()
    model = model[stage * LAYERS // stages : (stage + 1) * LAYERS // stages]
    if mesh["tp"].size() > 1:
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        parallelize_module(model, mesh["tp"], {name: styles[s]() for name, s in PLAN.items()})
    for block in model if parts > 1 else ():
        block.group = mesh.get_group("cp")
    if (shards := mesh["cp" if parts > 1 else "dp_shard"]).size() > 1:
        for module in (*model, model):
            fully_shard(module, mesh=shards, reshard_after_forward=stages == 1)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    x, y = (each.chunk(parts, 1)[mesh.get_local_rank("cp")] for each in batch(accelerator))
    if stages > 1:
        own = PipelineStage(model, stage, stages, accelerator.device, group=mesh.get_group("pp"))
        schedule = Schedule1F1B(own, MICROBATCHES, functional.mse_loss)

    def step():
        optimizer.zero_grad()
        if stages == 1:
            functional.mse_loss(model(x), y).backward()
        else:
            schedule.step(*[x][: stage == 0], target=y if stage == stages - 1 else None)
        optimizer.step()

    return model, step


def speed(sizes, rounds):
    """The two take turns in the same ranks, so that the machine's load hits both."""
    accelerator, model, _, ours = with_nbaccel(sizes)
    other, theirs = by_hand(accelerator)
    times = {ours: [], theirs: []}
    for number in range(-2, rounds):
        for step in (ours, theirs) if number % 2 else (theirs, ours):
            dist.barrier()
            start, used = time.perf_counter(), time.process_time()
            step()
            if accelerator.device.type == "cuda":
                torch.cuda.synchronize()
            dist.barrier()
            taken = time.perf_counter() - start, time.process_time() - used
            times[step] += [taken] * (number >= 0)
        if number == -2 and accelerator.pipeline_parallel_rank == 0:  # They do the same work.
            found = (each[0].up.weight.grad for each in (model, other))
            torch.testing.assert_close(
                *(g.to_local() if hasattr(g, "to_local") else g for g in found)
            )
    # By rival and round: the time that passed, and the processor time of the ranks, on average.
    return accelerator.reduce(torch.tensor([times[ours], times[theirs]]), "mean").cpu()


def memory(sizes):
    """The bytes of weights, gradients and optimizer state, and the peak of training."""
    # M_MMAP_THRESHOLD. Otherwise glibc keeps freed tensors, and the peak would be its heap's.
    ctypes.CDLL(None).mallopt(-3, 65536)
    with_nbaccel(sizes, 2 * HEAD)[-1]()  # so that the libraries' own memory is left out
    on_gpu, start = torch.cuda.is_initialized(), status("VmRSS")
    _, model, optimizer, step = with_nbaccel(sizes)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    step(), step()
    mine = [p for p in model.parameters() if p.grad is not None]
    moments = [value for state in optimizer.state.values() for value in state.values()]
    peak = torch.cuda.max_memory_allocated() if on_gpu else status("VmHWM") - start
    return held([*mine, *(p.grad for p in mine), *moments]), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--meshes", type=int, nargs="+", default=range(len(MESHES)), help="by number"
    )
    options, missed = parser.parse_args(), []
    meshes = [MESHES[number] for number in options.meshes]

    def launch(function, sizes, *args, **options):
        ranks = nbaccel.ParallelismConfig(**sizes).total_size
        return nbaccel.notebook_launcher(function, (sizes, *args), ranks, **options)

    times = [launch(speed, sizes, options.rounds) for sizes in meshes]
    alone = launch(memory, {})
    print("| mesh | state, MB | peak, MB | step | by hand | ratio | of processor time |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    print(f"| one process | {alone[0] / 1e6:.0f} | {alone[1] / 1e6:.0f} | | | | |")
    for sizes, (ours, theirs) in zip(meshes, times, strict=True):
        name = ", ".join(f"{key}={size}" for key, size in sizes.items())
        state, peak = map(max, zip(*launch(memory, sizes, results="all"), strict=True))
        passed, used = (statistics.quantiles(each) for each in (ours / theirs).T.tolist())
        cells = [f"{state / 1e6:.0f}", f"{peak / 1e6:.0f}"]
        cells += [f"{each[:, 0].median() * 1000:.0f} ms" for each in (ours, theirs)]
        cells += [f"{ratio:.2f} ({low:.2f}-{high:.2f})" for low, ratio, high in (passed, used)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        missed += [f"With {name}, memory does not fall."] * (state >= alone[0] or peak >= alone[1])
        missed += [f"With {name}, a step is over 3% slower than by hand."] * (passed[1] > 1.03)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
