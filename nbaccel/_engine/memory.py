"""Hands memory that is no longer used back to the device."""

import gc
from typing import Any

import torch


def release_memory(*objects: Any) -> list[None]:
    """Free what nothing refers to any more. A rank may call it alone.

    Args:
        objects: The values of variables to clear.

    Returns:
        A `None` to assign to each: `model, optimizer = release_memory(model, optimizer)`.
    """
    count = len(objects)
    del objects
    clear_device_cache(garbage_collection=True)
    return [None] * count


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Give the device back the memory that torch keeps for reuse. A rank may call it alone.

    Args:
        garbage_collection: Run Python's collector first.
    """
    if garbage_collection:
        gc.collect()
    if (device := torch.accelerator.current_accelerator()) is not None:
        module = torch.get_device_module(device)
        if getattr(module, "is_initialized", module.is_available)():
            module.empty_cache()
