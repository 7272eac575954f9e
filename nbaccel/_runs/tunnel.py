"""The messages about a run whose agent is on another machine than its kernel."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbaccel._host.plan import Plan
from nbaccel._runs.folder import Description, State
from nbaccel._worker.call import Call

# To the agent of a machine, which gives an `Answer` to each.


@dataclass(frozen=True)
class Gather:
    """Listen for the other machines. Answered by the port."""

    host: str
    port: int
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Join:
    """Connect to the first machine, and leave that line to an agent that outlives this one."""

    host: str
    port: int
    secret: bytes = field(repr=False)
    number: int


@dataclass(frozen=True, repr=False)
class Submit:
    """Start a run's agent here. Answered by the path of its folder."""

    description: Description
    plan: Plan
    call: Call | None
    timeout: float | None
    gathered: Sequence[str]
    """The names of this machine and of those that have joined it, if they have had to."""


# Between a mirror and its gateway. The gateway's last message is the run's `Outcome`.


@dataclass(frozen=True)
class Appended:
    """To the journal."""

    data: bytes


@dataclass(frozen=True)
class Marked:
    """The first one follows all that the journal has so far."""

    state: State


@dataclass(frozen=True)
class Passed:
    """A message on one of the connections to the run's agent."""

    connection: int
    message: object
    time: float = 0.0


@dataclass(frozen=True)
class Closed:
    connection: int


@dataclass(frozen=True)
class Stored:
    """The mirror has the outcome, so the folder there can go."""
