"""Joins the kernels of several machines into one meeting, and passes failures between them."""

import time

from nbaccel._config.settings import Settings
from nbaccel._rendezvous import network
from nbaccel._rendezvous.node_status import NodeStatus, StoreLocation, locate_store
from nbaccel._rendezvous.roll_call import RollCall
from nbaccel._rendezvous.store import Address, Meeting, open_meeting

_ROUNDS_REMEMBERED = 10
_LONGEST_REPORT = 4_000


def meet(settings: Settings, ranks: int, run_id: str = "", elect: bool = False) -> Meeting:
    """The meeting of this machine's `ranks` with the rest of the job.

    With `elect`, the machine that owns the main address leads, and the others are numbered as
    they arrive.
    """
    if settings.num_machines == 1:
        return open_meeting(ranks, settings.main_process_port)
    status = NodeStatus(_through_lobby(settings, run_id, elect), ended=0, troubles={})
    try:
        # Machine 0 comes here only after it has closed the lobby, so the next launch of a quick
        # machine never finds this one's.
        _wait(RollCall(status, settings))
    except BaseException:
        status.leave()
        raise
    return _Job(status, ranks, patience=max(5, settings.rdzv_timeout))


def _through_lobby(settings: Settings, run_id: str, elect: bool) -> StoreLocation:
    """Move to a store of this meeting's own, so that the named port is free for the next launch."""
    lobby = NodeStatus(locate_store(settings, elect))
    try:
        server = network.serve(lobby.main, 0) if lobby.number == 0 else None
        lobby.post(port=server and server.port)
        _wait(RollCall(lobby, settings, rdzv_id=run_id))
        return StoreLocation(
            lobby.main, lobby.records[0]["port"], lobby.machines, lobby.number, server
        )
    finally:
        lobby.leave()


def _wait(roll_call: RollCall) -> None:
    while not roll_call.is_complete():
        time.sleep(0.01)


class _Job(Meeting):
    """Each launch or cell is a round, which the machines count alike."""

    def __init__(self, status: NodeStatus, ranks: int, patience: float) -> None:
        super().__init__(
            Address(status.main_address, status.port),
            world_size=ranks * status.machines,
            first_rank=ranks * status.number,
            node_rank=status.number,
            machines=status.machines,
        )
        self._status, self._round = status, 0
        # Long, since a kernel is also silent while a cell of its own holds the GIL.
        self._patience = patience
        self._troubles: dict[str, str] = {}

    def begin(self) -> None:
        self._round += 1

    def trouble_elsewhere(self) -> str | None:
        status, key = self._status, str(self._round)
        silent = status.silent(self._patience)
        others = {n: record for n, record in status.records.items() if n != status.number}
        for number, record in others.items():
            if key in record["troubles"]:
                return f"on {status.name(number)}, {record['troubles'][key]}"
        for number, record in others.items():
            if record["ended"] < self._round and (record["left"] or number in silent):
                how = "has stopped its ranks" if record["left"] else "stopped answering"
                return f"{status.name(number)} {how}."
        return None

    def finish(self, trouble: str | None) -> None:
        # What only follows from another machine's trouble is not told again.
        if trouble is not None and (self.trouble_elsewhere() or "\0") not in trouble:
            earlier = list(self._troubles.items())[-_ROUNDS_REMEMBERED:]
            self._troubles = dict([*earlier, (str(self._round), trouble[:_LONGEST_REPORT])])
        self._status.post(ended=self._round, troubles=self._troubles)

    def unfinished(self) -> list[int]:
        records = self._status.records
        if self.trouble_elsewhere() or self._status.error or records[0]["left"]:
            return []
        return [number for number, record in records.items() if record["ended"] < self._round]

    def release(self) -> None:
        """The store stays, since it carries the news of the failure."""

    def close(self) -> None:
        self._status.leave()
