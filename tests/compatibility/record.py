"""Records what a release offers and writes, in a new folder under `releases`.

Run it as a script, with that release first on the path:
`PYTHONPATH=EXPORT_OF_THE_RELEASE python tests/compatibility/record.py NAME`
"""

import json
import os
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


class Tuned(torch.nn.Linear):
    """Run as a script, this is a notebook's class."""


def in_background(fails):
    accelerator = nbaccel.Accelerator()
    for step in nbaccel.tqdm(range(2), desc="steps"):
        accelerator.log({"loss": step + accelerator.process_index})
    print("trained")
    model = Tuned(2, 1)
    torch.nn.init.ones_(model.weight)
    return {}["typo"] if fails else (model, torch.arange(3).numpy())


def record_runs(folder):
    os.environ["NBACCEL_RUNS_DIR"] = str(folder)
    # Or the stored traceback would say where the checkout was.
    in_background.__code__ = in_background.__code__.replace(co_filename="record.py")
    for name, fails in (("finished", False), ("Failed!", True)):
        run = nbaccel.notebook_launcher(in_background, (fails,), 2, background=True, name=name)
        run.show()
    for path in folder.glob("*/run.json"):
        stored = json.loads(path.read_text()) | {"host": "another", "socket": "/gone"}
        path.write_text(json.dumps(stored, indent=1))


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
    record_runs(folder / "runs")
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
