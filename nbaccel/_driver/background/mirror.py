"""Makes a run on other machines look like one on this: a thread plays the part of its agent.

It holds the lock of a folder here, keeps that folder's journal and state current, and answers on
its socket. At the end it stores the outcome, and the run is then wholly here. Without such a thread
in any kernel, the run is "disconnected", and whoever needs it next starts another.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import files, sockets
from nbaccel._runs.clients import Listener
from nbaccel._runs.folder import RunFolder
from nbaccel.errors import NbaccelError

failures: dict[str, tuple[float, str]] = {}
"""By a run's id, when its last mirror failed, and why."""


class Mirror(ABC):
    def __init__(self, folder: RunFolder, lock: Descriptor, way: Mapping[str, Any]) -> None:
        self._folder, self._lock, self._way = folder, lock, way
        self.is_current = threading.Event()
        """Also set when it has ended."""
        os.pwrite(lock.fileno(), b"%-10d\n" % os.getpid(), 0)
        files.machine_folder()
        Path(folder.description.socket).unlink(missing_ok=True)
        self._listener = Listener(sockets.listen(folder))
        failures.pop(folder.description.id, None)
        threading.Thread(target=self._run, name="nbaccel mirror", daemon=True).start()

    def _run(self) -> None:
        try:
            self._follow()
        except Exception as error:
            text = str(error) if isinstance(error, NbaccelError) else repr(error)
            failures[self._folder.description.id] = time.monotonic(), text
        finally:
            with suppress(OSError):
                os.unlink(self._folder.description.socket)
            self._lock.close()  # First, so that a client who is cut off can tell why.
            self.is_current.set()
            self._listener.close()

    @abstractmethod
    def _follow(self) -> None:
        """Until the outcome is stored."""
