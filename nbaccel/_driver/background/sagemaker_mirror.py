"""The mirror of a SageMaker job: its log becomes the journal, and S3 has its outcome."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from nbaccel._driver.background.mirror import Mirror
from nbaccel._job.events import Waiting
from nbaccel._runs import files, journal, outcome
from nbaccel._runs.clients import Client
from nbaccel._runs.folder import RunFolder
from nbaccel._runs.outcome import Outcome
from nbaccel._runs.requests import Follow, Halt
from nbaccel._runtime.events import Note, Output
from nbaccel._targets.sagemaker import JobStatus, TrainingJob
from nbaccel.errors import MachineError

_LONGEST_POLL = 5.0
_NO_CONNECTIONS = (
    "pull, call and stacks cannot reach a SageMaker job, which takes no connections. "
    "Return what you need, or save it to S3."
)


class SageMakerMirror(Mirror):
    def _follow(self) -> None:
        self._job, began = TrainingJob(**self._way["job"]), time.monotonic()
        self._journal, self._followers = journal.Writer(self._folder.journal), list[Client]()
        while not (status := self._job.status()).is_over:
            self._read_log()
            self._folder.mark("running" if status.is_training else "queued")
            self.is_current.set()
            due = time.monotonic() + min(0.5 + (time.monotonic() - began) / 20, _LONGEST_POLL)
            while (left := due - time.monotonic()) > 0:
                self._followers = [each for each in self._followers if each.is_open]
                for follower in self._followers:
                    follower.send(Waiting(None if status.is_training else status.text))
                for client, request in self._listener.receive(left):
                    self._take(client, request, status)
        with tempfile.TemporaryDirectory(dir=self._folder.path, prefix=".partial-") as path:
            parts = [
                RunFolder(each, self._folder.description) for each in self._job.download(Path(path))
            ]
            self._read_log()
            for part in filter(lambda each: each.journal.exists(), parts):
                for entry in journal.Reader(part.journal).read():
                    self._journal.add(*entry)
            self._journal.flush(everything=True)
            found = [outcome.load(part) for part in parts if part.outcome.exists()]
            outcome.save(_combine(found, self._way["machines"], status), self._folder)

    def _take(self, client: Client, request: object, status: JobStatus) -> None:
        if isinstance(request, Follow):
            self._followers.append(client)
        elif not isinstance(request, Halt):
            client.send(Outcome.refusal(_NO_CONNECTIONS))
        elif status.state == "InProgress":
            self._job.stop()

    def _read_log(self) -> None:
        path = self._folder.path / "log-cursors.json"
        cursors = json.loads(path.read_bytes()) if path.exists() else {}
        try:
            lines = list(self._job.read_log(cursors))
        except MachineError as error:  # The result can be had without the right to read logs.
            self._journal.add(0, Note(f"The job's log cannot be read. {error}"))
            self._journal.flush(everything=True)
            return
        if lines:
            for line in lines:
                self._journal.add(0, Output("stdout", line.removesuffix("\n") + "\n"))
            self._journal.flush(everything=True)
            with files.written_atomically(path) as file:
                file.write(json.dumps(cursors).encode())


def _combine(found: list[Outcome], machines: int, status: JobStatus) -> Outcome:
    """Of the machines' errors, the one that has the rank's own exception is the best."""
    if failed := [each for each in found if each.error]:
        best = max(failed, key=lambda each: bool(each.error and each.error.raised))
        assert best.error is not None
        if best.status != "stopped":
            return best
        return replace(
            best, error=replace(best.error, message=f"{best.error.message}\n{status.text}")
        )
    if len(found) < machines:
        text = f"The job has left no result. {status.text}"
        return Outcome.refusal(text, "stopped" if status.state == "Stopped" else "failed")
    values = {rank: value for each in found for rank, value in each.values.items()}
    notes = [*found[0].notes, *[status.text] * (found[0].status == "stopped")]
    return Outcome(found[0].status, values, notes=notes)
