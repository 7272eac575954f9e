"""The mirror of a run whose agent is reached over SSH, by way of a gateway beside that."""

import itertools
import select

from nbaccel._driver.background.mirror import Mirror
from nbaccel._job.events import FromRank
from nbaccel._remote import links
from nbaccel._remote.links import TICK, Route, Startup
from nbaccel._remote.machines import Bars, Clock
from nbaccel._remote.stream import Stream
from nbaccel._remote.versions import Remedy
from nbaccel._runs import outcome
from nbaccel._runs.clients import Client
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.requests import Attached, Returned
from nbaccel._runs.tunnel import Appended, Closed, Marked, Passed, Stored
from nbaccel._targets import ssh
from nbaccel.errors import MachineError

_MOST_UNSENT = 200


class SSHMirror(Mirror):
    def _follow(self) -> None:
        way, position = self._way, self._folder.journal.stat().st_size
        remedy = Remedy(way["python"], way["ssh"])
        route = Route(way["name"], way["command"], remedy, None, ssh.without_prompts())
        arguments = (way["folder"], position, way["link_timeout"])
        startup = Startup(way["environment"], "nbaccel._agent.gateway", arguments)
        [link] = links.connect([route], startup, links.Callbacks())
        self._clients: dict[int, Client] = {}
        self._clock = Clock()
        try:
            self._store(self._relay(link.stream, Bars([link])))
            link.stream.send(Stored())
            link.stream.flush(1)
            self._listener.close()
            link.stream.ready(5)  # It ends once it has removed its folder.
        except EOFError:
            reason = link.why_closed()
            raise MachineError(reason[0].upper() + reason[1:]) from None
        finally:
            link.close()

    def _relay(self, stream: Stream, bars: Bars) -> Outcome:
        numbers, counter = dict[Client, int](), itertools.count()
        while True:
            # A kernel reads nothing from kept ranks between cells, and then they must wait.
            is_clogged = any(client.unsent > _MOST_UNSENT for client in numbers)
            poller = select.poll()
            for each in self._listener.descriptors + [stream.fileno()] * (not is_clogged):
                poller.register(each, select.POLLIN)
            poller.poll(TICK * 1000)
            for client, message in self._listener.receive():
                if client not in numbers:
                    numbers[client] = next(counter)
                    self._clients[numbers[client]] = client
                stream.send(Passed(numbers[client], message))
            for client in [each for each in numbers if not each.is_open]:
                del self._clients[number := numbers.pop(client)]
                stream.send(Closed(number))
            for report, client in itertools.product(bars.reports(), numbers):
                client.send([(0, report)] if self._folder.description.kept else FromRank(0, report))
            if not is_clogged and stream.ready():
                if isinstance(message := stream.receive(), Outcome):
                    return message
                self._take(message, stream)

    def _take(self, news: object, stream: Stream) -> None:
        match news:
            case Appended(data):
                with open(self._folder.journal, "ab") as journal:
                    journal.write(data)
            case Marked(state):
                self._folder.mark(state)
                stream.patience = self._way["link_timeout"]
                self.is_current.set()
            case Passed(number, message, sent) if number in self._clients:
                if sent:
                    self._clock.observe(sent, stream.arrived)
                self._clients[number].send(self._by_our_clock(message))
            case Closed(number) if number in self._clients:
                self._clients[number].hang_up()

    def _by_our_clock(self, message: object) -> object:
        translate = self._clock.translate
        if isinstance(message, list):
            return [(rank, translate(each)) for rank, each in message]
        if isinstance(message, Returned) and isinstance(message.value, Attached):
            for state in message.value.states:
                state.snapshots.clear()
                state.outcome = translate(state.outcome)
                state.finished_at += self._clock.offset
                state.died_at += self._clock.offset
        return message

    def _store(self, ending: Outcome) -> None:
        if self._folder.description.kept:
            self._folder.remove()
        else:
            outcome.save(ending, self._folder)
