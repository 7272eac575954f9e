"""Watches a script that has imported torch: answers probes, and ends its groups in order."""

import _thread
import logging
import os
import signal
import threading
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from nbaccel._ipc.channel import Channel
from nbaccel._protocol.messages import Drained, Ready, Snapshot
from nbaccel._runtime import device_queue, devices, logs, torch_compat
from nbaccel._runtime.flight_recorder import Calls
from nbaccel._worker import failures, probing
from nbaccel._worker.patches import call_tracking

_log = logging.getLogger("nbaccel.worker")

_TIMED = ("init_process_group", torch_compat.GROUP_MAKER, "monitored_barrier")
"""Calls that may be slow, leave no record, and have a timeout of their own."""


class Monitor:
    def __init__(self, channel: Channel, world_size: int) -> None:
        logs.configure()
        _log.debug("torch is imported")
        call_tracking.install()
        self._channel, self._world_size = channel, world_size
        self._prober = probing.Prober(threading.main_thread(), os.getpid(), trusts_daemons=True)
        self._looking = threading.Lock()
        self._draining = self._has_ended = False
        # The thread inherits the mask, and so leaves every signal to the script.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(self._serve, ())  # unlisted, since scripts join all their threads
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _serve(self) -> None:
        with suppress(EOFError, OSError):
            self._channel.send(Ready())
            while True:
                thorough = self._channel.receive().thorough
                with self._looking:
                    if self._has_ended:
                        return
                    self._channel.send(self._snapshot(thorough))

    def _snapshot(self, thorough: bool) -> Snapshot:
        try:
            used = _devices_in_use()
            seen = self._prober.snapshot(used[0], False, self._draining, thorough)
            has_strangers = dist.is_initialized() and dist.get_world_size() != self._world_size
        except (KeyError, ValueError, RuntimeError):  # the script is making or ending a group
            return Snapshot(())
        # A script's groups are torch's own, so any call on a device may start a communicator.
        is_starting = any(frame.function in _TIMED for frame in seen.stack) or bool(
            seen.calls and seen.stack and call_tracking.is_launch(seen.stack[-1].function)
        )
        return replace(
            seen,
            calls=_all_calls(seen.calls),
            unsure=seen.unsure or is_starting or has_strangers or len(used) > 1,
            backend_error=None,  # under torchrun's variables, torch's watchdog deals with it
            handling=failures.in_flight(threading.main_thread()) if thorough else None,
        )

    def finish(self, has_failed: bool) -> None:
        """End the groups, and this thread's work, before Python shuts down under them."""
        with suppress(OSError, RuntimeError):
            if not has_failed:  # or its peers may never come
                self._draining = True
                device_queue.drain(_devices_in_use()[0])
                if calls := _all_calls(device_queue.calls()):
                    self._channel.send(Drained(calls))
                _log.debug("ending the process groups")
                if dist.is_initialized():
                    dist.destroy_process_group()
        with self._looking:
            self._has_ended = True


def _all_calls(live: Calls) -> Calls:
    """Other ranks' devices may still be in calls of a group that this rank has destroyed."""
    return {**call_tracking.calls_of_ended_groups, **live}


def _devices_in_use() -> list[torch.device]:
    """Only the script's own thread knows which device is current."""
    kind = torch.accelerator.current_accelerator() if devices.is_initialized() else None
    module = torch.get_device_module(kind) if kind else None
    if kind is None or module is None or not hasattr(module, "memory_reserved"):
        return [torch.device("cpu")]
    used = [index for index in range(module.device_count()) if module.memory_reserved(index)]
    return [torch.device(kind.type, index) for index in used] or [torch.device("cpu")]
