"""Turns on torch's own check that the ranks' raw collective calls agree."""

import os

import torch.distributed as dist


def enable() -> None:
    """Make groups created from now on compare each call's name, shapes and dtypes first."""
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    dist.set_debug_level_from_env()
