"""Runs the suites named on the command line, or all of them, and prints Markdown tables."""

import argparse
import os
import platform
from importlib.metadata import version

import torch

from benchmarks import background, cells, clusters, faults, growth, launching, training

SUITES = {
    "relaunch": launching.relaunch,
    "bert": launching.relaunch_with_transformers,
    "first": launching.first_launch,
    "argument": launching.large_argument,
    "import": launching.importing,
    "cell": cells.empty_cell,
    "background": background.background,
    "ssh": clusters.relaunch,
    "scale": clusters.scale,
    "epoch": training.epoch,
    "transformer": training.transformer,
    "checkpoint": training.checkpoint,
    "short": training.short,
    "faults": faults.latency,
    "growth": growth.growth,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
chosen = parser.parse_args().suites or [name for name in SUITES if name != "short"]
if unknown := set(chosen) - SUITES.keys():
    parser.error(f"there is no suite {min(unknown)!r}")

rivals = ["accelerate"] + ["lightning-fabric"] * (chosen != ["short"])
libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", *rivals))
print(f"{os.cpu_count()} cores ({platform.machine()}), {torch.cuda.device_count()} GPUs, ", end="")
print(f"Python {platform.python_version()}, {libraries}")
for name in chosen:
    SUITES[name]()
