"""What a job asks of the place where its ranks run."""

from collections.abc import Sequence
from typing import Protocol


class Host(Protocol):
    """One machine's ranks, which it has started. It carries messages, and judges none."""

    @property
    def ranks(self) -> Sequence[int]: ...

    def send(self, rank: int, message: object) -> None:
        """It is no error if the rank has gone: `receive` says so."""

    def receive(self, seconds: float) -> list[tuple[int, object]]:
        """What has come from each rank, in order, after waiting up to `seconds` for anything.

        A rank's last message is `Stopped` or `Exited`.
        """

    def request_stack(self, rank: int) -> None:
        """Get a `StackDump`, if there is a way, from a rank that cannot answer."""

    def signal(self, rank: int, number: int, children: bool = False) -> None:
        """Signal the rank's process, and with `children` those that it has started."""

    def close(self) -> None:
        """Kill whatever is left, at once."""


class WorkerHost(Host, Protocol):
    """One whose ranks take tasks."""

    def pid(self, rank: int) -> int: ...

    def activity(self) -> list[int]:
        """Numbers that move while the ranks compute or write, and not while they sleep."""
