"""What `Accelerator` and `PartialState` share: who this rank is, and code for only some ranks."""

import builtins
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from nbaccel._absent import Explained
from nbaccel._data import splitting
from nbaccel._engine.options import DistributedType
from nbaccel._runtime.communicator import Communicator
from nbaccel.errors import ConfigError

Function = Callable[..., Any]


class Process(Explained):
    def __init__(self, communicator: Communicator, distributed_type: DistributedType) -> None:
        self._communicator = self._data = communicator
        self._distributed_type = distributed_type

    @property
    def device(self) -> torch.device:
        """The device that this rank trains on."""
        return self._communicator.device

    @property
    def distributed_type(self) -> DistributedType:
        """How the job is spread over devices, such as `DistributedType.MULTI_GPU`."""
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
        """Whether there is more than one rank."""
        return self.num_processes > 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0."""
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this is the first rank of its machine."""
        return self.local_process_index == 0

    @property
    def is_last_process(self) -> bool:
        """Whether this is the rank with the highest number."""
        return self.process_index == self.num_processes - 1

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on the first rank of each machine only. Any rank may call it alone.

        Args:
            *args: The values to print.
            **kwargs: Passed to `print`.
        """
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        """Wait until all ranks have come this far. Every rank must call it.

        Example:
            >>> accelerator.save(results, "results.pt")
            >>> accelerator.wait_for_everyone()  # Now any rank can read the file.
        """
        self._communicator.barrier()

    def main_process_first(self) -> AbstractContextManager[None]:
        """Let rank 0 finish the block before the others start it. Every rank must enter it.

        The block must make no collective call, since the ranks are not in it at the same time.

        Returns:
            A context manager.

        Example:
            >>> with accelerator.main_process_first():
            ...     dataset = download_or_read_cache()
        """
        return self._first(self.is_main_process, "main_process_first()")

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """Let each machine's first rank finish the block before the others start it.

        Every rank must enter it. Use it in place of `main_process_first` where machines share no
        disk.

        Returns:
            A context manager.
        """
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
        """Give this rank its consecutive part of some inputs.

        Every rank must pass the same inputs, since the ranks do not communicate. On an
        `Accelerator`'s mesh, the ranks of one model copy get the same part.

        Args:
            inputs: A list, tuple, tensor, array or map-style dataset, or a dict of them with one
                length. If they do not divide evenly, the first ranks get one item more. The part of
                a torch `Dataset` is a `Subset`.
            apply_padding: Make all parts equally long, by repeating the last item.

        Returns:
            A context manager that gives this rank's part.

        Example:
            >>> with accelerator.split_between_processes(prompts) as mine:
            ...     answers = gather_object([answer(prompt) for prompt in mine])
        """
        me = self._data.topology
        yield splitting.part_for(inputs, me.rank, me.world_size, apply_padding)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs only on rank 0. Any rank may call it alone.

        Args:
            function: It must make no collective call.

        Returns:
            A function that does nothing, and returns `None`, on the other ranks.

        Example:
            >>> @accelerator.on_main_process
            ... def report(accuracy):
            ...     print(f"{accuracy:.1%}")
        """
        return _only(function, self, "is_main_process", True)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs only on the first rank of each machine.

        Any rank may call it alone.

        Args:
            function: It must make no collective call.

        Returns:
            A function that does nothing, and returns `None`, on the other ranks.
        """
        return _only(function, self, "is_local_main_process", True)

    def on_last_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs only on the last rank. Any rank may call it alone.

        Args:
            function: It must make no collective call.

        Returns:
            A function that does nothing, and returns `None`, on the other ranks.
        """
        return _only(function, self, "is_last_process", True)

    def on_process(
        self, function: Function | None = None, process_index: int | None = None
    ) -> Function:
        """Decorate a function so that it runs only on one rank. Any rank may call it alone.

        Args:
            function: It must make no collective call. Leave it out to get a decorator.
            process_index: The rank, which must be given. A lone process runs it whatever this is.

        Returns:
            A function that does nothing, and returns `None`, on the other ranks.

        Example:
            >>> @accelerator.on_process(process_index=1)
            ... def show(batch):
            ...     print(batch.shape)
        """
        return _only(function, self, "process_index", process_index)

    def on_local_process(
        self, function: Function | None = None, local_process_index: int | None = None
    ) -> Function:
        """Decorate a function so that it runs only on one rank of each machine.

        Any rank may call it alone.

        Args:
            function: It must make no collective call. Leave it out to get a decorator.
            local_process_index: That rank's number on its machine, which must be given. A lone
                process runs it whatever this is.

        Returns:
            A function that does nothing, and returns `None`, on the other ranks.
        """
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
