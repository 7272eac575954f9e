"""The queue for a machine's devices. It is only locks on files, and has no process."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import files


@dataclass(frozen=True)
class Demand:
    """Any `count` of `devices`, which are names that all processes of a machine agree on."""

    devices: Sequence[str] = ()
    count: int = 0
    kind: str = "GPUs"


class Claim:
    """A place in the queue, and then the devices, until it is released or its process ends.

    Of those that could use one device, the earlier goes first, so a large run is never starved.
    """

    def __init__(self, demand: Demand, owner: str, folder: Path) -> None:
        self._demand, self._owner, self._folder = demand, owner, folder
        self._ticket = folder / f"{time.monotonic_ns():020}-{os.getpid()}.ticket"
        self._place: Descriptor | None = None
        self._ahead: Path | None = None
        self._held: dict[int, Descriptor] = {}
        if demand.count:
            draft = self._ticket.with_suffix(".draft")
            self._place = files.lock(draft)
            draft.write_text("\n".join(demand.devices))
            draft.rename(self._ticket)

    @property
    def indices(self) -> tuple[int, ...]:
        """Which of the demand's devices it has."""
        return tuple(self._held)

    def is_granted(self) -> bool:
        """Takes the devices if it is this claim's turn and they are free."""
        if self._place is None:
            return True
        if self._is_behind():
            return False
        held: dict[int, Descriptor] = {}
        for index, device in enumerate(self._demand.devices):
            if len(held) < self._demand.count and (lock := files.lock(_path(self._folder, device))):
                held[index] = lock
        if len(held) < self._demand.count:
            return False
        for lock in held.values():
            with suppress(OSError):
                os.ftruncate(lock.fileno(), 0)
                os.pwrite(lock.fileno(), self._owner.encode(errors="replace"), 0)
        self.release()
        self._held = held
        return True

    def release(self) -> None:
        self._ticket.unlink(missing_ok=True)
        self._place, self._held = None, {}

    def _is_behind(self) -> bool:
        if self._ahead and files.is_locked(self._ahead):
            return True
        earlier = (each for each in self._folder.glob("*.ticket") if each < self._ticket)
        for ticket in sorted(earlier, reverse=True):
            with suppress(FileNotFoundError):
                if not files.is_locked(ticket):
                    ticket.unlink()
                elif set(ticket.read_text().split("\n")) & set(self._demand.devices):
                    self._ahead = ticket
                    return True
        return False


def holders(devices: Sequence[str], folder: Path) -> list[str]:
    """The owners of the claims on any of `devices`."""
    paths = filter(files.is_locked, (_path(folder, device) for device in devices))
    return list(dict.fromkeys(path.read_text("utf-8", "replace") for path in paths))


def describe_wait(demand: Demand, folder: Path) -> str:
    owners = ", ".join(map(repr, holders(demand.devices, folder)))
    behind = f"which {owners} now use{'s' * (',' not in owners)}" if owners else "behind other runs"
    return f"Queued for {demand.count} of {len(demand.devices)} {demand.kind}, {behind}."


def _path(folder: Path, device: str) -> Path:
    return folder / f"{device.replace('/', '_')}.claim"
