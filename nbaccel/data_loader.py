"""Loaders' helpers, at Accelerate's import path."""

from collections.abc import Iterable, Iterator, Sized
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from nbaccel import _absent
from nbaccel._data import feeding
from nbaccel._data.loader import PreparedLoader, without_first
from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine import arguments, seeding
from nbaccel._runtime.communicator import LocalCommunicator
from nbaccel._runtime.topology import Topology
from nbaccel._runtime.wrappers import PreparedKind, unprepared
from nbaccel._strategies import registry
from nbaccel.errors import ConfigError

__all__ = ["DataLoaderShard", "SeedableRandomSampler", "prepare_data_loader", "skip_first_batches"]
_absent.explain(globals())


class DataLoaderShard(PreparedKind):
    """For `isinstance`: every loader that `prepare` returns is one."""


DataLoaderShard.register(PreparedLoader)


class SeedableRandomSampler(RandomSampler):
    """A `RandomSampler` whose order depends on nothing but a seed and the epoch.

    Args:
        data_source: The dataset.
        *args: As for `RandomSampler`.
        data_seed: By default `torch.initial_seed()`.
        **kwargs: As for `RandomSampler`.
    """

    def __init__(
        self, data_source: Sized, *args: Any, data_seed: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(data_source, *args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Number the next pass. Without this, each whole pass adds one."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator = self.generator or torch.Generator()
        self.generator.manual_seed(self.initial_seed + self.epoch)
        yield from super().__iter__()
        self.epoch += 1


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: torch.device | str | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Iterable[str] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    slice_fn_for_dispatch: None = None,
    use_seedable_sampler: bool = False,
    data_seed: int | None = None,
    non_blocking: bool = False,
    use_stateful_dataloader: bool = False,
    torch_device_mesh: None = None,
) -> Any:
    """Divide a loader among the ranks without an `Accelerator`. No checkpoint holds its position.

    Args:
        dataloader: A loader over the whole dataset.
        device: Where `put_on_device` moves batches. By default this rank's device.
        num_processes: The number of ranks, which is the default, or 1 to give each every batch.
        process_index: This rank's number, if it is given.
        split_batches: As in `DataLoaderConfiguration`.
        put_on_device: Move batches to `device`.
        rng_types: Generators, such as `"torch"`, that take rank 0's state before each epoch.
        dispatch_batches: As in `DataLoaderConfiguration`.
        even_batches: Likewise.
        slice_fn_for_dispatch: Not supported, and must be `None`.
        use_seedable_sampler: As in `DataLoaderConfiguration`.
        data_seed: Likewise.
        non_blocking: Likewise.
        use_stateful_dataloader: Likewise.
        torch_device_mesh: Not supported, and must be `None`.

    Returns:
        A loader that yields this rank's share of the batches. Every rank must go through it.
    """
    if not isinstance(dataloader, DataLoader):
        kind = type(dataloader).__name__
        raise TypeError(f"prepare_data_loader() takes a DataLoader, not {kind}.")
    if slice_fn_for_dispatch is not None or torch_device_mesh is not None:
        raise ConfigError("slice_fn_for_dispatch and torch_device_mesh are not supported.")
    communicator = registry.communicator()
    if num_processes == 1 and not process_index:
        communicator = LocalCommunicator(Topology(), communicator.device)
    me = communicator.topology
    if num_processes not in (None, me.world_size) or process_index not in (None, me.rank):
        raise ConfigError(
            f"This is rank {me.rank} of {me.world_size}, so it cannot take the share of "
            f"process_index={process_index} among num_processes={num_processes}. To divide data "
            "in another way, give the loader a DistributedSampler(num_replicas=..., rank=...)."
        )
    options = DataLoaderConfiguration(
        dispatch_batches=dispatch_batches,
        even_batches=even_batches,
        use_seedable_sampler=use_seedable_sampler,
        data_seed=data_seed,
        non_blocking=non_blocking,
        use_stateful_dataloader=use_stateful_dataloader,
    )
    target = communicator.device if device is None else torch.device(device)
    feed = partial(feeding.to_device, device=target, non_blocking=non_blocking)
    return PreparedLoader(
        unprepared(dataloader),
        communicator,
        arguments.loading(options, split_batches),
        feed if put_on_device else iter,
        partial(seeding.synchronize, communicator, seeding.checked(rng_types or ())),
    )


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> Any:
    """A loader without its first batches. Every rank must skip equally many.

    Args:
        dataloader: A `DataLoader`, prepared or not.
        num_batches: How many to leave out of each pass. They count from the start of the epoch, so
            after `load_state` nothing is skipped twice.

    Returns:
        A new loader. Go back to `dataloader` for the next whole epoch.
    """
    if not isinstance(dataloader, DataLoader):
        raise TypeError(
            f"skip_first_batches() takes a DataLoader, not {type(dataloader).__name__}."
        )
    if not isinstance(dataloader, PreparedLoader):
        alone = LocalCommunicator(Topology(), torch.device("cpu"))
        dataloader = PreparedLoader(dataloader, alone, DataLoaderConfiguration())
    return without_first(dataloader, num_batches)
