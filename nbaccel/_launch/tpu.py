"""Lays a launch out on a TPU: a process for each chip, and a rank for each of its cores."""

from dataclasses import dataclass, replace

from nbaccel._config.settings import Settings
from nbaccel._launch.plan import Plan
from nbaccel._launch.protocol import Seating
from nbaccel._launch.rendezvous import Meeting
from nbaccel._runtime.devices import Devices
from nbaccel._strategies.xla import chips, replicas
from nbaccel._strategies.xla.chips import Chips


@dataclass(frozen=True)
class TpuPlan(Plan):
    def seating(self, process: int, meeting: Meeting) -> Seating:
        return _Chip(process, Chips(self.processes, self.ranks_each))


@dataclass(frozen=True)
class _Chip:
    number: int
    among: Chips

    def take(self, serve: replicas.Serve, /) -> None:
        replicas.run(self.number, self.among, serve)


def plan(settings: Settings) -> Plan:
    used = chips.choose(chips.available(), settings)
    chips.require_free()
    return TpuPlan(
        replace(settings, num_processes=used.cores, strategy="xla"),
        Devices("xla"),
        used.cores,
        ranks_each=used.cores_each,
        ranks_are_known=used.cores == 1,
    )
