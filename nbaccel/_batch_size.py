"""Finds a batch size that fits in memory, the same on every rank."""

import functools
import inspect
import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbaccel._engine.memory import release_memory
from nbaccel._runtime import device_queue, groups, optimizer_steps, realign, recovery
from nbaccel._runtime.communicator import Communicator
from nbaccel._runtime.releasing import release, restore_logging
from nbaccel._strategies import registry, replica
from nbaccel.errors import ConfigError

_CALL = "find_executable_batch_size()"
_OOM_TEXTS = (
    "out of memory",
    "can't allocate memory",
    "CUDNN_STATUS_NOT_SUPPORTED",
    "ALLOC_FAILED",
)
_POLL = 0.02
_TOO_LARGE = object()


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[..., int] | None = None,
) -> Any:
    """Decorate `function(batch_size, ...)` so that it is tried again when memory runs out.

    Every rank must call the result. If any rank runs out, all start again with a smaller size.

    Args:
        function: Takes the batch size first. Leave it out to get a decorator.
        starting_batch_size: The size that each call tries first.
        reduce_batch_size_fn: Returns the next size, and may take the one that failed. By default
            the next is nine tenths of it.

    Returns:
        `function` without its first argument. It raises `RuntimeError` if no size fits.

    Example:
        >>> @find_executable_batch_size(starting_batch_size=256)
        ... def train(batch_size):
        ...     ...
        >>> train()
    """
    if function is None:
        return functools.partial(
            find_executable_batch_size,
            starting_batch_size=starting_batch_size,
            reduce_batch_size_fn=reduce_batch_size_fn,
        )

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        _require_room_for_size(function, args, kwargs)
        size = starting_batch_size
        while size > 0:
            result = _attempt(functools.partial(function, size, *args, **kwargs))
            if result is not _TOO_LARGE:
                return result
            recovery.reset_after_failure()
            release_memory()
            size = _smaller(size, reduce_batch_size_fn)
        raise RuntimeError("No executable batch size found: memory ran out even with the smallest.")

    return wrapper


def _require_room_for_size(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(function).bind(0, *args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"{_CALL} passes the batch size as the first argument, so leave it out: {error}."
        ) from None


def _smaller(size: int, reduce: Callable[..., int] | None) -> int:
    if reduce is None:
        return size * 9 // 10
    smaller = reduce(size) if inspect.signature(reduce).parameters else reduce()
    if smaller >= size:
        raise ConfigError(f"reduce_batch_size_fn gave {smaller}, which is no less than {size}.")
    return smaller


def should_reduce_batch_size(exception: Exception) -> bool:
    """Tell whether an error means that memory ran out.

    Args:
        exception: The error.

    Returns:
        Whether `find_executable_batch_size` would try again after it.
    """
    is_oom = isinstance(exception, RuntimeError) and any(t in str(exception) for t in _OOM_TEXTS)
    return is_oom or isinstance(exception, torch.OutOfMemoryError | MemoryError)


def _attempt(call: Callable[[], Any]) -> Any:
    communicator = registry.communicator()
    if communicator.topology.world_size > 1:
        name = communicator.share(_CALL, uuid.uuid4().hex)
        if dist.is_initialized():
            return _DistributedAttempt(communicator, name).attempt(call)
    try:
        return call()
    except Exception as error:
        if not should_reduce_batch_size(error):
            raise
    return _TOO_LARGE


class _DistributedAttempt:
    """One attempt on all ranks, who speak through the store: a collective may be left hanging."""

    def __init__(self, communicator: Communicator, name: str) -> None:
        self._communicator = communicator
        self._store = groups.store(name)
        self._over = threading.Event()

    def attempt(self, call: Callable[[], Any]) -> Any:
        watcher = threading.Thread(target=self._watch, daemon=True)
        watcher.start()
        optimizer_steps.track()
        try:
            result = self._outcome(call)
            self._store.add("ended", 1)
            while self._store.add("ended", 0) < self._communicator.topology.world_size:
                self._over.wait(_POLL)
        finally:
            self._over.set()
            watcher.join()
        if not self._is_lost():
            self._communicator.barrier(_CALL)  # The store may end with the first rank to leave.
            return result
        release(self._communicator.device)
        device_queue.drain(self._communicator.device)
        groups.replace(self._store, self._communicator.device)
        restore_logging()
        self._realign()
        return _TOO_LARGE

    def _realign(self) -> None:
        """A model that outlives the attempt may have run a step ahead on some ranks."""
        release_memory()
        world = groups.world(self._communicator.device)
        models = [(model, world) for model in replica.replicated_models()]
        told = self._communicator.exchange(_CALL, realign.replica_states(models))
        chosen = realign.choose(dict(enumerate(told)))
        if None in chosen.values():
            raise RuntimeError(
                "Memory ran out, and every rank had by then stepped on a collective that had to "
                "be aborted, so no replica is whole. Start again with a smaller batch size."
            )
        realign.copy(models, chosen)
        device_queue.forget_abort()

    def _outcome(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:
            if should_reduce_batch_size(error):
                # The others go on until they need us, so this replica's last step will be whole.
                device_queue.drain(self._communicator.device)
                self._store.add("lost", 1)
            elif not self._is_lost():  # Otherwise it is the echo of another rank's.
                raise
        return _TOO_LARGE

    def _is_lost(self) -> bool:
        return self._store.add("lost", 0) > 0

    def _watch(self) -> None:
        while not self._over.wait(_POLL):
            if self._is_lost():
                # Frees this rank if it waits for the one that ran out.
                release(self._communicator.device)
                return
