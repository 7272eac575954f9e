"""An agent from its start to its end."""

import faulthandler
import os
import signal
import traceback
from contextlib import suppress
from typing import NoReturn

from nbaccel._agent.relay import Relay
from nbaccel._agent.supervision import Supervisor
from nbaccel._forkserver.server import ForkServer
from nbaccel._host import forks
from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import files, sockets
from nbaccel._runs.claims import Claim, holders
from nbaccel._runs.clients import Listener
from nbaccel._runs.requests import Assignment
from nbaccel._runtime import logs
from nbaccel._serialization import process_state


def main(channel: int, fork_server: ForkServer | None, with_shell: bool = False) -> NoReturn:
    """`fork_server` is given if this is a fork of a fork server. Then that has made the shell."""
    try:
        if with_shell:  # By this it knows that the ranks are to have one.
            from nbaccel._worker import main as worker

            worker.prepare(with_shell)
        _work(Channel(Descriptor(channel)), fork_server)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _work(kernel: Channel, fork_server: ForkServer | None) -> None:
    assignment: Assignment = kernel.receive()
    folder, origin = assignment.folder, assignment.plan.origin
    assert origin is not None
    process_state.become_environment(
        assignment.environment or origin.state.environment, dict(os.environ)
    )
    try:
        os.pwrite(assignment.lock.fileno(), b"%d\n" % os.getpid(), 0)
        os.dup2((log := files.create(folder.path / "agent.log")).fileno(), 2)
        log.close()
        server = sockets.listen(folder)
        claim = Claim(assignment.demand, folder.name, files.machine_folder())
        if claim.is_granted():
            folder.mark("queued" if assignment.plan.is_scheduled else "running")
        elif assignment.call is None:
            owners = holders(assignment.demand.devices, files.machine_folder())
            raise OSError(
                f"too few {assignment.demand.kind} are free, since runs use them: {owners}"
            )
    except OSError as error:
        kernel.send(str(error))
        raise
    faulthandler.enable(2)
    logs.configure()
    with suppress(OSError):  # The kernel has ended, which is no reason not to go on.
        kernel.send(None)
    kernel.close()
    if fork_server is not None:
        forks.inherit(fork_server)
    listener = Listener(server)
    agent = (Supervisor if assignment.call else Relay)(assignment, listener, claim)
    signal.signal(signal.SIGTERM, lambda *_: agent.halt())
    try:
        agent.run()
    finally:
        claim.release()
        with suppress(OSError):
            os.unlink(folder.description.socket)
        listener.close()
