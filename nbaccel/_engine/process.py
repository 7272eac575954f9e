"""What `Accelerator` and `PartialState` share: who this rank is, and code for only some ranks."""

import builtins
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from nbaccel._data import splitting
from nbaccel._engine.options import DistributedType
from nbaccel._runtime.communicator import Communicator
from nbaccel.errors import ConfigError

Function = Callable[..., Any]


class Process:
    def __init__(self, communicator: Communicator, distributed_type: DistributedType) -> None:
        self._communicator = communicator
        self._distributed_type = distributed_type

    @property
    def device(self) -> torch.device:
        """The device that this rank trains on."""
        return self._communicator.device

    @property
    def distributed_type(self) -> DistributedType:
        return self._distributed_type

    @property
    def num_processes(self) -> int:
        """The number of ranks, over all machines."""
        return self._communicator.topology.world_size

    @property
    def process_index(self) -> int:
        """This rank's number."""
        return self._communicator.topology.rank

    @property
    def local_process_index(self) -> int:
        """This rank's number on its machine."""
        return self._communicator.topology.local_rank

    @property
    def use_distributed(self) -> bool:
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        return self.process_index == self.num_processes - 1

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, once on each machine."""
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        """Return once every rank has called this."""
        self._communicator.barrier()

    def main_process_first(self) -> AbstractContextManager[None]:
        """Let rank 0 finish the block before the others start it, as when it fills a cache."""
        return self._first(self.is_main_process, "main_process_first()")

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """`main_process_first`, for the first rank of each machine."""
        return self._first(self.is_local_main_process, "local_main_process_first()")

    @contextmanager
    def _first(self, leads: bool, call: str) -> Iterator[None]:
        if not leads:
            self._communicator.barrier(call)
        yield
        if leads:
            self._communicator.barrier(call)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """Give this rank its consecutive part of a list, tensor, dataset or dict of them.

        With `apply_padding`, short parts repeat the last item, so that all are equally long.

        ```python
        with accelerator.split_between_processes(prompts) as mine:
            answers = gather_object([answer(prompt) for prompt in mine])
        ```
        """
        yield splitting.part_for(inputs, self.process_index, self.num_processes, apply_padding)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it does nothing, and returns `None`, except on rank 0."""
        return _only(function, self, "is_main_process", True)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs only on the first rank of each machine."""
        return _only(function, self, "is_local_main_process", True)

    def on_last_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs only on the last rank."""
        return _only(function, self, "is_last_process", True)

    def on_process(
        self, function: Function | None = None, process_index: int | None = None
    ) -> Function:
        """Decorate a function so that it runs only on rank `process_index`."""
        return _only(function, self, "process_index", process_index)

    def on_local_process(
        self, function: Function | None = None, local_process_index: int | None = None
    ) -> Function:
        """Decorate a function so that it runs only on that rank of each machine."""
        return _only(function, self, "local_process_index", local_process_index)


def _only(function: Function | None, process: Process, name: str, value: int | None) -> Function:
    if value is None:
        raise ConfigError(f"Say which rank is to run the function, as in `{name}=0`.")
    if function is None:
        return functools.partial(_only, process=process, name=name, value=value)

    # Decided at each call, since a function decorated in the kernel may be sent to the ranks.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Alone, a script does the work of every rank.
        runs = not process.use_distributed or getattr(process, name) == value
        return function(*args, **kwargs) if runs else None

    return wrapper
