"""Compares versions of installed packages."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from nbaccel.errors import ConfigError

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": lambda have, other: not have == other,  # noqa: SIM201  (its `!=` compares text)
    ">=": operator.ge,
    ">": operator.gt,
}


def compare_versions(library_or_version: object, operation: str, requirement_version: str) -> bool:
    """Compare a version with another.

    Args:
        library_or_version: The name of an installed package, or a `packaging` `Version`.
        operation: One of `<`, `<=`, `==`, `!=`, `>=` and `>`.
        requirement_version: Such as `"2.8"`.

    Returns:
        Whether the comparison holds.
    """
    from importlib import metadata

    if operation not in _OPERATIONS:
        raise ConfigError(f"operation={operation!r} is not one of {', '.join(_OPERATIONS)}.")
    given = library_or_version
    version = metadata.version(given) if type(given) is str else str(given)
    return bool(_OPERATIONS[operation](TorchVersion(version), requirement_version))


def is_torch_version(operation: str, version: str) -> bool:
    """Compare torch's version with another.

    Args:
        operation: One of `<`, `<=`, `==`, `!=`, `>=` and `>`.
        version: Such as `"2.8"`.

    Returns:
        Whether the comparison holds.
    """
    return compare_versions(torch.__version__, operation, version)
