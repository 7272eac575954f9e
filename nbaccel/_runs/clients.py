"""An agent's connections. One whose kernel does not read holds nothing up."""

import logging
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from nbaccel._ipc.channel import Channel
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import sockets

_log = logging.getLogger("nbaccel.agent")
_END, _HANG_UP = object(), object()


class Client:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.is_open = channel, True
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.sender = threading.Thread(target=self._send_all, name="nbaccel client", daemon=True)
        self.sender.start()

    @property
    def unsent(self) -> int:
        return self._outbox.qsize()

    def send(self, message: object) -> None:
        if self.is_open:
            self._outbox.put(message)

    def close(self) -> None:
        """Once all has been sent."""
        self.send(_END)
        self.is_open = False

    def hang_up(self) -> None:
        """Have the other end find the connection closed, once all has been sent."""
        self.send(_HANG_UP)

    def _send_all(self) -> None:
        with suppress(OSError):
            while (message := self._outbox.get()) is not _END:
                if message is _HANG_UP:
                    with socket.socket(fileno=os.dup(self.channel.fileno())) as line:
                        line.shutdown(socket.SHUT_RDWR)
                    return
                self.channel.send(message)
                del message  # It may hold a model.


class Listener:
    def __init__(self, server: Descriptor) -> None:
        self._server = server
        self._clients: dict[int, Client] = {}

    @property
    def descriptors(self) -> list[int]:
        return [self._server.fileno(), *self._clients]

    def receive(self, seconds: float = 0) -> Iterator[tuple[Client, object]]:
        """The next message of each client that has one, after waiting up to `seconds` for any."""
        poller = select.poll()
        for number in self.descriptors:
            poller.register(number, select.POLLIN)
        for number, _ in poller.poll(seconds * 1000):
            if number == self._server.fileno():
                with suppress(OSError):
                    client = Client(sockets.accept(self._server))
                    self._clients[client.channel.fileno()] = client
                continue
            try:
                message = self._clients[number].channel.receive()
            except Exception as error:  # It has gone, or is of another version of nbaccel.
                _log.debug("a client has left: %r", error)
                self._clients.pop(number).close()
            else:
                yield self._clients[number], message

    def close(self) -> None:
        """Give the last answers a moment to leave."""
        self._server.close()
        deadline = time.monotonic() + 2
        for client in self._clients.values():
            client.hang_up()
            client.close()
            client.sender.join(max(0, deadline - time.monotonic()))
