"""The messages between a supervisor and the agent of a machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbaccel._config.settings import Settings
from nbaccel._host.plan import Origin
from nbaccel._rendezvous.store import Address

# To the agent. It gives an `Answer` to each of these.


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Survey:
    """Answered by an `Offer`."""

    settings: Settings


@dataclass(frozen=True)
class Offer:
    ranks: int
    device_type: str
    devices: int
    address: str
    """At which it was reached."""


@dataclass(frozen=True)
class OpenStore:
    """In place of the last one. Answered by its `Address`."""

    host: str
    port: int


@dataclass(frozen=True, repr=False)
class Start:
    """Answered by the ranks' process ids."""

    settings: Settings
    """With this machine's place in the job."""
    origin: Origin
    address: Address
    restarts: int
    survives_sigterm: bool
    """Whether SIGTERM is only a scheduler's warning."""
    environment: Mapping[str, str]
    """More variables for the ranks."""


@dataclass(frozen=True)
class Activity:
    """Answered by the host's `activity`."""


# These have no answer.


@dataclass(frozen=True, repr=False)
class Update:
    code: Mapping[str, bytes | None]
    """The changes to the user's files."""
    modules: Sequence[str] = ()
    """Installed ones that the kernel has imported, and that are worth importing ahead."""


@dataclass(frozen=True)
class Calls:
    """Methods of its `LocalHost`, with their arguments."""

    calls: Sequence[tuple[str, tuple[object, ...]]]


@dataclass(frozen=True)
class Patience:
    """It ends with its ranks after this much silence, from now on."""

    seconds: float


@dataclass(frozen=True)
class CloseStore:
    pass


@dataclass(frozen=True)
class Finish:
    """Kill what is left of the ranks, and wait for the next launch."""


# From the agent.


@dataclass(frozen=True)
class Answer:
    value: object = None
    refusal: str = ""
    is_config_error: bool = False


@dataclass(frozen=True)
class News:
    time: float
    """When it was sent, by the clock of the ranks' own messages."""
    messages: Sequence[tuple[int, object]]


@dataclass(frozen=True)
class Terminated:
    """The agent has had the SIGTERM that is only a warning."""
