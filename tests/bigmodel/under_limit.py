"""Runs a model under a memory limit that the system enforces, with the default budget."""

import argparse
import gc
import json
import resource
import threading
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torch import nn

from nbaccel import init_empty_weights, load_checkpoint_and_dispatch

MIB = 2**20


def write(folder, layers, width, x):
    """Writes one layer at a time, and returns their output for `x`."""
    files = {f"{n}.weight": f"{n}.safetensors" for n in range(layers)}
    for name, file in files.items():
        weight = torch.randn(width, width).div_(width**0.5)
        save_file({name: weight}, folder / file)
        x = nn.functional.linear(x, weight)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return x


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for name in ("--layers", "--width", "--above-imports", "--total"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()

    def load(device_map):
        with init_empty_weights():
            layers = (nn.Linear(args.width, args.width, bias=False) for _ in range(args.layers))
            model = nn.Sequential(*layers)
        return load_checkpoint_and_dispatch(model, args.folder, device_map)

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    x = torch.randn(4, args.width)
    expected = write(args.folder, args.layers, args.width, x)
    load("disk")(x)  # Whatever is imported or started on first use is not the model's.
    # Garbage that is freed later would add to the room, as would a model whose fetch is under way.
    while gc.collect() or any("nbaccel-fetch" in each.name for each in threading.enumerate()):
        time.sleep(0.01)
    taken = psutil.Process().memory_info().data
    limit = args.total * MIB if args.total else taken + args.above_imports * MIB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    if torch.equal(load("auto")(x), expected):
        print("offloaded: same output")
    try:
        load("cpu")
    except (OSError, RuntimeError) as error:
        print("resident: no memory" if "allocate memory" in str(error) else error)


if __name__ == "__main__":
    main()
