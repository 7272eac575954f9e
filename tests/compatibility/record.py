"""Records what a release offers and writes, in a new folder under `releases`.

Run it as a script, with that release first on the path:
`PYTHONPATH=EXPORT_OF_THE_RELEASE python tests/compatibility/record.py NAME`
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import interface
import samples
import torch

import nbaccel

# Machines, number, address, port, processes, precision, accumulation, strategy and ZeRO stage.
ANSWERS = "2\n1\nnode-0\n29501\n4\nbf16\n3\ndeepspeed\n3\n"


def record(folder):
    folder.mkdir(parents=True)
    lines = (
        f"{json.dumps(key)}: {json.dumps(facts)}" for key, facts in interface.describe().items()
    )
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    losses = {
        "alone": samples.train(folder / "alone", False),
        "two-ranks": nbaccel.debug_launcher(samples.train, (folder / "two-ranks", False)),
    }
    (folder / "losses.json").write_text(json.dumps(losses) + "\n")
    torch.save(samples.options(), folder / "options.pt")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(samples.others(scratch), folder / "others.pt")
        command = [
            sys.executable,
            "-m",
            "nbaccel",
            "config",
            "--config-file",
            folder / "config.yaml",
        ]
        subprocess.run(command, input=ANSWERS, text=True, cwd=scratch, check=True)


if __name__ == "__main__":
    record(Path(__file__).absolute().parent / "releases" / sys.argv[1])
