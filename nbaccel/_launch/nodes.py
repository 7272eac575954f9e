"""Joins the kernels of several machines into one meeting, and passes failures between them."""

import time

from nbaccel._config.settings import Settings
from nbaccel._launch import network
from nbaccel._launch.board import Board, Seat, take_seat
from nbaccel._launch.rendezvous import Address, Meeting, open_meeting
from nbaccel._launch.rollcall import RollCall

_ROUNDS_REMEMBERED = 10
_LONGEST_REPORT = 4_000


def meet(settings: Settings, ranks: int, run_id: str = "", elect: bool = False) -> Meeting:
    """The meeting of this machine's `ranks` with the rest of the job.

    With `elect`, the machine that owns the main address leads, and the others are numbered as
    they arrive.
    """
    if settings.num_machines == 1:
        return open_meeting(ranks, settings.main_process_port)
    board = Board(_through_lobby(settings, run_id, elect), ended=0, troubles={})
    try:
        # Machine 0 comes here only after it has closed the lobby, so the next launch of a quick
        # machine never finds this one's.
        _wait(RollCall(board, settings))
    except BaseException:
        board.leave()
        raise
    return _Job(board, ranks, patience=max(5, settings.rdzv_timeout))


def _through_lobby(settings: Settings, run_id: str, elect: bool) -> Seat:
    """A seat at a store of this meeting's own. The named port is then free for the next launch."""
    lobby = Board(take_seat(settings, elect))
    try:
        server = network.serve(lobby.main, 0) if lobby.number == 0 else None
        lobby.post(port=server and server.port)
        _wait(RollCall(lobby, settings, rdzv_id=run_id))
        return Seat(lobby.main, lobby.records[0]["port"], lobby.machines, lobby.number, server)
    finally:
        lobby.leave()


def _wait(roll_call: RollCall) -> None:
    while not roll_call.is_complete():
        time.sleep(0.01)


class _Job(Meeting):
    """Each launch or cell is a round, which the machines count alike."""

    def __init__(self, board: Board, ranks: int, patience: float) -> None:
        super().__init__(
            Address(board.main_address, board.port),
            world_size=ranks * board.machines,
            first_rank=ranks * board.number,
            node_rank=board.number,
            machines=board.machines,
        )
        self._board, self._round = board, 0
        # Long, since a kernel is also silent while a cell of its own holds the GIL.
        self._patience = patience
        self._troubles: dict[str, str] = {}

    def begin(self) -> None:
        self._round += 1

    def trouble_elsewhere(self) -> str | None:
        board, key = self._board, str(self._round)
        silent = board.silent(self._patience)
        others = {n: record for n, record in board.records.items() if n != board.number}
        for number, record in others.items():
            if key in record["troubles"]:
                return f"on {board.name(number)}, {record['troubles'][key]}"
        for number, record in others.items():
            if record["ended"] < self._round and (record["left"] or number in silent):
                how = "has stopped its ranks" if record["left"] else "stopped answering"
                return f"{board.name(number)} {how}."
        return None

    def finish(self, trouble: str | None) -> None:
        # What only follows from another machine's trouble is not told again.
        if trouble is not None and (self.trouble_elsewhere() or "\0") not in trouble:
            earlier = list(self._troubles.items())[-_ROUNDS_REMEMBERED:]
            self._troubles = dict([*earlier, (str(self._round), trouble[:_LONGEST_REPORT])])
        self._board.post(ended=self._round, troubles=self._troubles)

    def unfinished(self) -> list[int]:
        records = self._board.records
        if self.trouble_elsewhere() or self._board.error or records[0]["left"]:
            return []
        return [number for number, record in records.items() if record["ended"] < self._round]

    def release(self) -> None:
        """The store stays, since it carries the news of the failure."""

    def close(self) -> None:
        self._board.leave()
