"""How loaders are prepared, under Accelerate's names."""

from dataclasses import dataclass


@dataclass
class DataLoaderConfiguration:
    """Pass it as `Accelerator(dataloader_config=...)`."""

    split_batches: bool = False
    """A loader's `batch_size` is that of all ranks together, not of each."""
    dispatch_batches: bool | None = None
    """Rank 0 reads the data and sends the others theirs. `None`: for iterable datasets only."""
    even_batches: bool = True
    """Pad the end of an epoch from its start, so that all ranks take equally many steps."""
    use_seedable_sampler: bool = False
    """Make `shuffle=True` depend on nothing but `data_seed` and the epoch."""
    data_seed: int | None = None
    """Defaults to `torch.initial_seed()`."""
    non_blocking: bool = False
    """Do not wait for copies to the device. On CUDA they are never waited for."""
    use_stateful_dataloader: bool = False
    """Prepared loaders always have `state_dict` and `load_state_dict`."""
