"""Measures what each rank holds under FSDP and DDP, with AdamW in fp32.

Run it on Linux as `python benchmarks/fsdp_memory.py`. It uses the GPUs if there are any. It exits
with 1 if a rank's share under FSDP is not 1/N, or a peak is not below DDP's.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_model
from torch import nn

import nbaccel


def build(layers, width):
    blocks = (nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0) for _ in range(layers))
    return nn.Sequential(*blocks)


def held(tensors):
    """The bytes behind this rank's part of `tensors`, padding and shared buffers included."""
    parts = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
    storages = {part.untyped_storage().data_ptr(): part.untyped_storage() for part in parts}
    return sum(storage.nbytes() for storage in storages.values())


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(sharded, checkpoint, layers, width):
    """Bytes of parameters, gradients and optimizer state, and the peaks of loading and training."""
    plugin = nbaccel.FullyShardedDataParallelPlugin(fsdp_version=2) if sharded else None
    accelerator = nbaccel.Accelerator(fsdp_plugin=plugin)

    def train(model):
        optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
        for _ in range(2):
            optimizer.zero_grad()
            x = torch.randn(8, 1, model[0].linear1.in_features, device=accelerator.device)
            accelerator.backward(model(x).square().mean())
            optimizer.step()
        return optimizer

    def peak():
        on_gpu = accelerator.device.type == "cuda"
        return torch.cuda.max_memory_allocated() if on_gpu else status("VmHWM")

    train(accelerator.prepare(build(2, 8)))  # so that the libraries' own memory is left out
    accelerator.free_memory()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    start = peak()
    with nbaccel.init_empty_weights():
        model = build(layers, width)
    if sharded:
        nbaccel.load_checkpoint_in_model(model := accelerator.prepare(model), checkpoint)
    else:
        nbaccel.load_checkpoint_in_model(model, checkpoint)
        model = accelerator.prepare(model)
    loading = peak() - start
    optimizer = train(model)
    moments = (value for state in optimizer.state.values() for value in state.values())
    sizes = map(held, (model.parameters(), (p.grad for p in model.parameters()), moments))
    return *sizes, loading, peak() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    # Otherwise glibc keeps freed tensors, and the peak would be that of its heap.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    model = build(options.layers, options.width)
    whole, missed = held(model.parameters()), []
    print(f"{whole / 4e6:.0f} million parameters. MB on the rank that has the most:\n")
    print("| strategy | ranks | parameters | gradients | optimizer | peak, loading | peak |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, f"{folder}/model.safetensors")
        for ranks in options.ranks:
            rows = {}
            for name in ("DDP", "FSDP"):
                arguments = name == "FSDP", folder, options.layers, options.width
                each = nbaccel.notebook_launcher(measure, arguments, ranks, results="all")
                rows[name] = [max(column) for column in zip(*each, strict=True)]
                cells = " | ".join(f"{size / 1e6:.0f}" for size in rows[name])
                print(f"| {name} | {ranks} | {cells} |", flush=True)
            shares = (
                size * ranks / whole / n for size, n in zip(rows["FSDP"], (1, 1, 2), strict=False)
            )
            if any(abs(share - 1) > 0.02 for share in shares):
                missed.append(f"With {ranks} ranks, a share is not 1/{ranks}.")
            if ranks > 1 and rows["FSDP"][-2] >= whole:
                missed.append(f"With {ranks} ranks, one held the whole model while loading.")
            if ranks > 1 and rows["FSDP"][-1] >= rows["DDP"][-1]:
                missed.append(f"With {ranks} ranks, FSDP's peak is not below DDP's.")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
