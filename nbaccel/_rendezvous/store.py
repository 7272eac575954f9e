"""The store at which ranks meet. Their supervisor hosts it, so it outlives any one rank."""

from dataclasses import dataclass, field

import torch.distributed as dist

from nbaccel._rendezvous import network
from nbaccel._rendezvous.node_status import NodeStatus
from nbaccel._runtime.topology import Topology


@dataclass(frozen=True)
class Address:
    """Where ranks find the store."""

    host: str
    port: int
    offline: bool = False
    """Whether no name server answers. Finding that out can take seconds, so it is done once."""

    @property
    def skips_name_server(self) -> bool:
        """Each machine has its own hosts file, which may lack the first one's name."""
        return self.offline and network.needs_no_name_server(self.host)

    def connect(self) -> dist.TCPStore:
        with network.without_name_server(self.skips_name_server):
            return dist.TCPStore(self.host, self.port, wait_for_workers=False)


@dataclass
class Meeting:
    """One group's rendezvous, as this machine sees it."""

    address: Address
    world_size: int
    first_rank: int = 0
    """The global rank of this machine's local rank 0."""
    store: dist.Store | None = field(default=None, repr=False)
    """One that serves this machine's ranks alone."""
    status: NodeStatus | None = None
    """The line to the other machines."""

    @property
    def node_rank(self) -> int:
        return self.status.number if self.status else 0

    @property
    def machines(self) -> int:
        return self.status.machines if self.status else 1

    def topology(self, local_rank: int, local_ranks: int) -> Topology:
        return Topology(self.first_rank + local_rank, self.world_size, local_rank, local_ranks)

    def variables(self, local_rank: int, local_ranks: int, restarts: int) -> dict[str, str]:
        """Those of torchrun's by which a rank finds its place and the others."""
        return {
            **self.topology(local_rank, local_ranks).environment(),
            "GROUP_RANK": str(self.node_rank),
            "MASTER_ADDR": self.address.host,
            "MASTER_PORT": str(self.address.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
        }

    def release(self) -> None:
        """Free any rank that waits at the store. One that carries news between machines stays."""
        self.store = None

    def close(self) -> None:
        self.release()
        if self.status:
            self.status.leave()


def open_meeting(ranks: int, port: int | None = None) -> Meeting:
    """A meeting of `ranks` on this machine, on a free port unless one is named."""
    store = network.serve(network.LOOPBACK, port or 0)
    return Meeting(Address(network.LOOPBACK, store.port, network.is_offline()), ranks, store=store)
