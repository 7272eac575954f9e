"""The Unix socket on which an agent listens, in a folder that only its user can enter."""

import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import files
from nbaccel._runs.folder import RunFolder
from nbaccel.errors import RunError


def listen(folder: RunFolder) -> Descriptor:
    with socket.socket(socket.AF_UNIX) as server:
        _at_address(folder, server.bind)
        server.listen(128)
        return Descriptor(server.detach())


def accept(server: Descriptor) -> Channel:
    with socket.socket(fileno=os.dup(server.fileno())) as borrowed:
        return Channel(Descriptor(borrowed.accept()[0].detach()))


def connect(folder: RunFolder) -> Channel:
    """Raises `EOFError` if the agent has ended."""
    with socket.socket(socket.AF_UNIX) as client:
        try:
            _at_address(folder, client.connect)
        except (FileNotFoundError, ConnectionRefusedError):
            if folder.is_over():
                raise EOFError from None
            raise RunError(
                f"The agent of {folder.name!r} cannot be reached at {folder.description.socket}. "
                f"It runs on {folder.description.host}, and this is {socket.gethostname()}. "
                "Its output and its result can be read from anywhere."
            ) from None
        return Channel(Descriptor(client.detach()))


def _at_address(folder: RunFolder, use: Callable[[str], None]) -> None:
    path = Path(folder.description.socket)
    parent = files.open_own(path.parent)
    # An address has room for about a hundred characters.
    use(f"/proc/self/fd/{parent.fileno()}/{path.name}" if sys.platform == "linux" else str(path))
