"""`%nbaccel status`: each rank's device, memory and state."""

import os
from contextlib import suppress
from dataclasses import dataclass
from html import escape

import psutil
import torch

from nbaccel._display.columns import aligned
from nbaccel._worker.rank import Rank
from nbaccel.magics._session import Session

_COLUMNS = ("rank", "machine", "pid", "device", "memory", "device memory", "state")


@dataclass(frozen=True)
class _Inspect:
    def run(self, rank: Rank, /) -> tuple[str, int | None, int | None]:
        """Its device, the bytes of its tensors there, and its own memory."""
        module = getattr(torch, rank.device.type, None)
        allocated = getattr(module, "memory_allocated", None)
        return (
            str(rank.device),
            allocated(rank.device) if allocated else None,
            _resident(os.getpid()),
        )


@dataclass(frozen=True)
class Status:
    heading: str
    rows: tuple[tuple[str, ...], ...] = ()

    def __repr__(self) -> str:
        return "\n".join([self.heading, *aligned(self.rows)])

    def _repr_html_(self) -> str:
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in row) + "</tr>"
            for index, row in enumerate(self.rows)
            for tag in ["td" if index else "th"]
        )
        return f'<div>{escape(self.heading)}</div><table style="margin-left:0">{rows}</table>'


def heading(session: Session) -> str:
    plan = session.plan
    count = f"{plan.ranks} rank{'s' * (plan.ranks > 1)}"
    kept = "" if session.name is None else f", kept as {session.name!r}"
    return f"{count} on {plan.where}, {plan.settings.mixed_precision} mixed precision{kept}."


def of(session: Session | None) -> Status:
    if session is None:
        return Status("No ranks are running.")
    seen = session.group.ask_quietly(_Inspect(), 1.0)
    rows = [_COLUMNS]
    for state in session.group.states:
        device, allocated, resident = seen.get(state.rank, (session.plan.devices.type, None, None))
        doing = "dead" if not state.alive else "busy" if state.busy else "idle"
        pid = session.group.host.pid(state.rank)
        if not (machine := session.group.machines.get(state.rank, "")):
            resident = _resident(pid) if state.alive else None
        memory = (_size(resident), _size(allocated))
        rows.append((f"rank {state.rank}", machine, str(pid), device, *memory, doing))
    shown = [i for i in range(len(_COLUMNS)) if any(row[i] for row in rows[1:])]
    text = " ".join(filter(None, [heading(session), session.health.beyond_repair]))
    return Status(text, tuple(tuple(row[i] for i in shown) for row in rows))


def _resident(pid: int) -> int | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return None


def _size(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
