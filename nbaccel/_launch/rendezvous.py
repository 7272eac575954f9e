"""The store at which ranks meet. The kernel hosts it, so it outlives any one rank."""

import errno
import socket
from dataclasses import dataclass, field

import torch.distributed as dist

from nbaccel.errors import ConfigError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Address:
    """Where ranks find the store, and the prefix that keeps their keys from earlier ranks'."""

    host: str
    port: int
    prefix: str = ""


@dataclass
class Meeting:
    """One group's rendezvous, as this machine sees it."""

    address: Address
    world_size: int
    first_rank: int = 0
    """The global rank of this machine's local rank 0."""
    node_rank: int = 0
    loopback: bool = True
    """Whether every rank is on this host, so that nothing need listen on the network."""
    store: dist.Store | None = field(default=None, repr=False)
    machines: int = 1

    def begin(self) -> None:
        """A launch or cell that all machines run starts here."""

    def trouble_elsewhere(self) -> str | None:
        """What went wrong in it on another machine, if anything. Polled while ranks run."""
        return None

    def finish(self, trouble: str | None) -> None:
        """Say how it ended on this machine: with `trouble`, or well."""

    def unfinished(self) -> list[int]:
        """The other machines on which it still runs."""
        return []

    def release(self) -> None:
        """Free any rank that waits at the store for the others."""
        self.close()

    def close(self) -> None:
        self.store = None


def open_meeting(ranks: int, port: int | None = None) -> Meeting:
    """A meeting of `ranks` on this machine, on a free port unless one is named."""
    store = host_store(LOOPBACK, port or 0)
    return Meeting(Address(LOOPBACK, store.port), ranks, store=store)


def host_store(host: str, port: int) -> dist.TCPStore:
    """A store that listens on `host` alone. Left to itself, torch listens on every interface."""
    try:
        listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error})"
        raise ConfigError(
            f"Port {port} {reason}. Name another, or leave `use_port` out to get a free one."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
