"""Changes environment variables for a block, and writes a first config file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from nbaccel._config import files, schema
from nbaccel._config.settings import Settings


@contextmanager
def patch_environment(**kwargs: object) -> Iterator[None]:
    """Set environment variables for the block, and then put them back as they were.

    Args:
        **kwargs: The values, by names that are put in capitals.

    Returns:
        A context manager.

    Example:
        >>> with patch_environment(nccl_p2p_disable=1):
        ...     notebook_launcher(train)
    """
    wanted = {name.upper(): str(value) for name, value in kwargs.items()}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    try:
        os.environ.update(wanted)
        yield
    finally:
        for name in wanted.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def clear_environment() -> Iterator[None]:
    """Run the block with no environment variables, and then put back those that there were.

    Returns:
        A context manager.
    """
    before = dict(os.environ)
    try:
        os.environ.clear()
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def write_basic_config(
    mixed_precision: str = "no", save_location: files.PathLike | None = None
) -> Path | Literal[False]:
    """Write a config file, unless there is one. Devices are left to be detected at each launch.

    Args:
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        save_location: By default the file that nbaccel reads.

    Returns:
        The file's path, or `False` if it was there already.
    """
    settings = Settings(**schema.clean({"mixed_precision": str(mixed_precision).lower()}))
    if (file := files.location(save_location)).exists():
        print(f"{file} is there already, and stays as it is. `nbaccel config` changes it.")
        return False
    return files.save(settings, file)
