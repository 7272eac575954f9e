"""What is different for a rank whose kernel is on another machine."""

import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

from nbaccel._protocol.setup import Placement
from nbaccel._runtime.topology import Topology


@dataclass(frozen=True)
class Abroad:
    """A `Placement` around another."""

    placement: Placement
    code: str
    """The folder with the copies of the user's modules."""
    survives_sigterm: bool
    """A scheduler sends it to every process as a warning, which the supervisor acts on."""

    def take(self, serve: Callable[[int, Topology, torch.device], None], /) -> None:
        # Where IPython has the notebook's folder: after Python's own modules, before the installed.
        installed = (n for n, each in enumerate(sys.path) if each.endswith("-packages"))
        place = next(installed, 0)
        sys.path[place:place] = [self.code, os.getcwd()]
        if self.survives_sigterm:
            signal.signal(signal.SIGTERM, lambda *_: None)
            os.register_at_fork(
                after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL)
            )
        self.placement.take(serve)
