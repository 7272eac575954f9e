"""What is different for a rank whose kernel is on another machine."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder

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
        sys.path.insert(next(installed, 0), os.getcwd())
        sys.path.insert(0, self.code)  # This machine's PYTHONPATH may have an old checkout.
        sys.meta_path.append(_CompiledParts(self.code))
        if self.survives_sigterm:
            signal.signal(signal.SIGTERM, lambda *_: None)
            os.register_at_fork(
                before=_block, after_in_parent=_restore, after_in_child=_hear_only_the_rank
            )
        self.placement.take(serve)


@dataclass(frozen=True)
class _CompiledParts:
    """Finds the extension modules of a copied package, which do not travel, on this machine."""

    code: str

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if not any(each.startswith(self.code) for each in path or ()):
            return None
        folders = [os.path.join(root, *name.split(".")[:-1]) for root in sys.path]
        found = PathFinder.find_spec(name, folders)
        return found if found and isinstance(found.loader, ExtensionFileLoader) else None


_forking = threading.local()


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _restore() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _hear_only_the_rank() -> None:
    """In a DataLoader's worker, whose death would keep the ranks from the step at which they save.

    torch has its own handler there, so the signal stays blocked, and a thread sees its sender.
    """
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def listen() -> None:
        while True:
            sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
            with suppress(OSError):
                if sender and os.getsid(sender) == os.getsid(0):
                    break
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=listen, name="nbaccel SIGTERM", daemon=True).start()
