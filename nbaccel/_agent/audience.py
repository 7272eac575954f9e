"""Takes the place of a cell's output: writes the journal, and talks to whoever follows the run."""

from nbaccel._display.reports import BarKey, Metrics, Progress
from nbaccel._job.events import FromRank, Question, Waiting
from nbaccel._runs import journal
from nbaccel._runs.clients import Client
from nbaccel._runs.folder import RunFolder
from nbaccel._runtime.events import Event, Note
from nbaccel._runtime.topology import on_machine


class Audience:
    """A `Viewer`."""

    def __init__(self, folder: RunFolder) -> None:
        self.journal, self._folder = journal.Writer(folder.journal), folder
        self.caller: Client | None = None
        """Also gets the output, while its function runs."""
        self.question: Question | None = None
        self._bars: set[tuple[int, BarKey]] = set()
        """The training's open ones, which are no part of a caller's output."""
        self._followers: list[Client] = []
        self._asked: Client | None = None
        self._cannot_type: list[Client] = []
        self._status: str | None = None
        self._has_mentioned = False

    def handle(self, rank: int, event: Event) -> None:
        self.journal.add(rank, event)
        is_the_runs = isinstance(event, Metrics)  # A chart of these alone would miscount its steps.
        if isinstance(event, Progress):
            if self.caller is None:
                self._bars.add((rank, event.key))
            is_the_runs = (rank, event.key) in self._bars
            if event.closed:
                self._bars.discard((rank, event.key))
        if self.caller is not None and not is_the_runs:
            self.caller.send(FromRank(rank, event))

    def note(self, text: str) -> None:
        self.journal.add(0, Note(text))

    def status(self, text: str | None) -> None:
        if text != self._status:
            self._status = text
            for follower in self._followers:
                follower.send(Waiting(text))

    @property
    def has_followers(self) -> bool:
        return bool(self._followers)

    def add_follower(self, client: Client) -> None:
        self._followers.append(client)
        client.send(Waiting(self._status))

    def ask(self, question: Question) -> None:
        self.question, self._asked, self._has_mentioned = question, None, False
        self._folder.mark("asking")

    def answered(self, client: Client, text: str | None) -> Question | None:
        """The question that `text` answers, unless it is no longer open."""
        if client is not self._asked:
            return None
        if text is None:
            self._cannot_type.append(client)
            self._asked = None
            return None
        question = self.question
        self.withdraw_question()
        return question

    def withdraw_question(self) -> None:
        if self.question is not None:
            self.question = self._asked = None
            self._folder.mark("running")

    def tick(self) -> None:
        self._followers = [each for each in self._followers if each.is_open]
        if self.question and not (self._asked and self._asked.is_open):
            self._pass_on(self.question)
        self.journal.flush()

    def _pass_on(self, question: Question) -> None:
        present = filter(None, [self.caller, *reversed(self._followers)])
        able = (each for each in present if each.is_open and each not in self._cannot_type)
        if (asked := next(able, None)) is not None:
            self.journal.flush(everything=True)
            asked.send(question)
        elif not self._has_mentioned:
            self._has_mentioned = True
            self.note(
                f"rank {question.rank}{on_machine(question.rank)} has stopped at a breakpoint() or "
                f"input(), with the prompt {question.ask.prompt!r}, and waits for an answer. "
                f"`nbaccel.attach({self._folder.name!r}).show()` lets you type one."
            )
        self._asked = asked
