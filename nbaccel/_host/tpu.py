"""Lays a launch out on a TPU: a process for each chip, and a rank for each of its cores."""

from dataclasses import dataclass

from nbaccel._config.settings import Settings
from nbaccel._strategies.xla import chips, replicas
from nbaccel._strategies.xla.chips import Chips


@dataclass(frozen=True)
class Chip:
    """The placement of one process."""

    number: int
    among: Chips

    def take(self, serve: replicas.Serve, /) -> None:
        replicas.run(self.number, self.among, serve)


def chips_for(settings: Settings) -> Chips | None:
    """The chips to launch on, or `None` if this launch is not for a TPU."""
    if not chips.are_wanted(settings):
        return None
    used = chips.choose(chips.available(), settings)
    chips.require_free()
    return used
