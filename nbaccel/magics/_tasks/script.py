"""A rank's part of `%nbaccel run`: it becomes what `python train.py` would be."""

import builtins
import os
import random
import runpy
import sys
from importlib.machinery import PathFinder

import numpy as np
import torch

from nbaccel._protocol.script import Command
from nbaccel._worker import script
from nbaccel._worker.patches import hosting
from nbaccel._worker.rank import of_this_thread


def run(command: Command) -> None:
    is_module = command.kind == "module"
    sys.argv = [command.target, *command.arguments]
    _search_first(os.getcwd() if is_module else os.path.dirname(os.path.realpath(command.target)))
    # With the kernel's random state, an unseeded script would draw alike on every rank and run.
    random.seed()
    np.random.seed()
    torch.seed()
    if is_module:
        runpy.run_module(command.target, run_name="__main__", alter_sys=True)
        return
    # The rank's own `__main__` is emptied when the process ends, which closes the script's files.
    rank = of_this_thread()
    assert rank is not None
    rank.namespace.clear()  # of IPython's names: its `exit` takes no status
    rank.namespace.update(
        __name__="__main__", __doc__=None, __package__=None, __spec__=None, __builtins__=builtins
    )
    script.run_file(command.target, rank.module)


def _search_first(folder: str) -> None:
    """A module in `folder` also wins over one of its name that was imported ahead for the ranks."""
    sys.path.insert(0, folder)
    loaded = {name for name in sys.modules if "." not in name} - {"nbaccel"}
    found = (PathFinder.find_spec(name, [folder]) for name in loaded)
    hosting.prefer_own_modules({spec.name: spec.origin for spec in found if spec and spec.origin})
