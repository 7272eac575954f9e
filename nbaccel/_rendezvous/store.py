"""The store at which ranks meet. The kernel hosts it, so it outlives any one rank."""

from dataclasses import dataclass, field

import torch.distributed as dist

from nbaccel._rendezvous import network


@dataclass(frozen=True)
class Address:
    """Where ranks find the store."""

    host: str
    port: int


@dataclass
class Meeting:
    """One group's rendezvous, as this machine sees it."""

    address: Address
    world_size: int
    first_rank: int = 0
    """The global rank of this machine's local rank 0."""
    node_rank: int = 0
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
    store = network.serve(network.LOOPBACK, port or 0)
    return Meeting(Address(network.LOOPBACK, store.port), ranks, store=store)
