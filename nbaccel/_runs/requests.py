"""The messages between a kernel and an agent. A connection carries one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbaccel._host.plan import Plan
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._job.rank_state import RankState
from nbaccel._rendezvous.store import Address
from nbaccel._runs.claims import Demand
from nbaccel._runs.folder import RunFolder
from nbaccel._runs.journal import Entry
from nbaccel._serialization.payload import Payload
from nbaccel._worker.call import Call


@dataclass(frozen=True, repr=False)
class Assignment:
    """An agent's first message. It answers `None` once the kernel may end, or else with why not."""

    folder: RunFolder
    lock: Descriptor
    plan: Plan
    demand: Demand
    call: Call | None = None
    """Without one, it keeps ranks for the magic."""
    timeout: float | None = None
    sources: Mapping[str, int] | None = None
    """When each of the user's modules was last edited."""
    environment: Mapping[str, str] | None = None
    """The agent's own, if it is not that of the ranks."""


# To the agent of a function. It answers with a `Waiting`, `Question` or `FromRank` whenever there
# is one for this request, and last with an `Outcome`.


@dataclass(frozen=True)
class Follow:
    """Be told who waits for whom, and be asked the ranks' questions."""


@dataclass(frozen=True)
class Answer:
    """A follower's reply to a `Question`, with `None` if nobody can type there."""

    text: str | None


@dataclass(frozen=True)
class Visit:
    """At the next update, take a variable, or call a function with some."""

    names: tuple[str, ...]
    function: Payload | None
    known: frozenset[int]
    all_results: bool = False


@dataclass(frozen=True)
class Stacks:
    """The outcome has them as its note."""


@dataclass(frozen=True)
class Halt:
    """Interrupt the ranks, and kill them after `seconds`. The agent of kept ranks takes it too."""

    seconds: float


@dataclass(frozen=True)
class Collect:
    """Give the outcome that a full disk has not taken."""


# To the agent of kept ranks. It sends lists of what they have said, between its answers.


@dataclass(frozen=True)
class Attach:
    """Answered by `Attached`, or by the process id of the kernel that drives the ranks."""

    pid: int


@dataclass(frozen=True, repr=False)
class Attached:
    plan: Plan
    address: Address
    pids: Mapping[int, int]
    states: Sequence[RankState]
    jobs: int
    """How many cells the ranks have begun."""
    in_cell: Sequence[int]
    """The ranks of the last cell, if they have been given nothing since."""
    events: Sequence[Entry]
    """Of the last cell."""
    has_failed: bool
    machines: Mapping[int, str]


@dataclass(frozen=True)
class OnHost:
    """Call this method of the agent's `LocalHost`. Only `activity` is answered."""

    method: str
    arguments: tuple[object, ...] = ()


@dataclass(frozen=True)
class ReleaseStore:
    """Close the store at which the ranks meet."""


@dataclass(frozen=True)
class RenewStore:
    """Answered by the `Address` of a new one."""


@dataclass(frozen=True)
class WhyEnded:
    """Answered by the ranks' `Eviction`, or by `None`."""


@dataclass(frozen=True)
class Returned:
    """An answer, as against the ranks' messages."""

    value: object
