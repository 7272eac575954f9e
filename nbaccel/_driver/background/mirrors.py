"""Starts the mirror of a run that is on other machines, at its launch or after a break."""

import json
import time
from collections.abc import Mapping
from typing import Any

from nbaccel._driver.background.mirror import Mirror, failures
from nbaccel._driver.background.sagemaker_mirror import SageMakerMirror
from nbaccel._driver.background.ssh_mirror import SSHMirror
from nbaccel._ipc.descriptors import Descriptor
from nbaccel._runs import files
from nbaccel._runs.folder import RunFolder
from nbaccel._targets.sagemaker import TrainingJob
from nbaccel.errors import MachineError

_RETRY_SECONDS = 5.0
_KINDS: dict[str, type[Mirror]] = {"ssh": SSHMirror, "sagemaker": SageMakerMirror}


def start(folder: RunFolder, lock: Descriptor, way: Mapping[str, Any]) -> None:
    """`way` is all that a later kernel needs to find the run. It holds no secret."""
    with files.written_atomically(folder.way) as file:
        file.write(json.dumps(way, indent=1).encode())
    _KINDS[way["kind"]](folder, lock, way)


def reconnect(folder: RunFolder, patiently: bool = False) -> str:
    """Returns why the run is still disconnected, if it is. `patiently` is for those who poll."""
    failed, why = failures.get(folder.description.id, (-_RETRY_SECONDS, ""))
    if folder.state() != "disconnected":
        return ""
    if not (patiently and time.monotonic() - failed < _RETRY_SECONDS):
        # Whoever only looks at the lock holds it for a moment.
        while not (lock := files.lock(folder.path / "agent.lock")):
            if folder.state() != "disconnected":
                return ""
        files.require_own(folder.way)
        way = json.loads(folder.way.read_bytes())
        _KINDS[way["kind"]](folder, lock, way).is_current.wait()
        _, why = failures.get(folder.description.id, (0, ""))
    return why and f"{folder.name!r} cannot be reached now, and may well be going on. {why}"


def require_connected(folder: RunFolder) -> None:
    if trouble := reconnect(folder):
        raise MachineError(trouble)


def training_job(folder: RunFolder) -> TrainingJob:
    return TrainingJob(**json.loads(folder.way.read_bytes())["job"])


def stop_training_job(folder: RunFolder) -> None:
    """At once, and raising if AWS refuses. The mirror then brings what the job leaves."""
    if not folder.is_over():
        training_job(folder).stop()
