"""Joins the kernels of several machines into one meeting."""

import time

from nbaccel._config.settings import Settings
from nbaccel._rendezvous import network
from nbaccel._rendezvous.node_status import NodeStatus, StoreLocation, locate_store
from nbaccel._rendezvous.roll_call import RollCall
from nbaccel._rendezvous.store import Address, Meeting, open_meeting


def meet(settings: Settings, ranks: int, run_id: str = "", elect: bool = False) -> Meeting:
    """The meeting of this machine's `ranks` with the rest of the job.

    With `elect`, the machine that owns the main address leads, and the others are numbered as
    they arrive.
    """
    if settings.num_machines == 1:
        return open_meeting(ranks, settings.main_process_port)
    status = NodeStatus(_through_lobby(settings, run_id, elect))
    try:
        # Machine 0 comes here only after it has closed the lobby, so the next launch of a quick
        # machine never finds this one's.
        _wait(RollCall(status, settings))
    except BaseException:
        status.leave()
        raise
    address = Address(status.main_address, status.port)
    return Meeting(address, ranks * status.machines, ranks * status.number, status=status)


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
