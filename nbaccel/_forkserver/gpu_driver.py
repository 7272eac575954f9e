"""Keeps the fork server's imports from starting the GPU driver, which no fork could then use."""

import functools
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbaccel._runtime import torch_compat

_IDENTITY = ("uuid", "pci_bus_id", "pci_device_id", "pci_domain_id")


def works_after_fork() -> bool:
    """Whether a child of this process can start the driver. torch's own flags do not tell, since
    any library may have called the driver directly.
    """
    built_for = torch.accelerator.current_accelerator()
    if built_for is None or (built_for.type == "cuda" and not torch.cuda.device_count()):
        return True
    return bool(_in_child(lambda: torch.get_device_module(built_for).init() or True))


def _in_child(question: Callable[[], Any]) -> Any:
    """The answer of a process that then ends, or `None` if it fails."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a library's native threads
        pid = os.fork()
        if pid == 0:
            try:
                with open(writing, "wb") as pipe:
                    pickle.dump(question(), pipe)
            finally:
                os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return pickle.loads(answer) if answer else None


@functools.cache
def _common_properties(properties_of: Callable[[int], Any], _mask: str | None) -> dict[str, Any]:
    """Empty unless all GPUs are alike: we cannot know which one a rank will have."""

    def ask() -> list[dict[str, Any]]:
        vars(torch.cuda)["get_device_properties"] = properties_of  # CUDA's start-up calls it
        return [
            {
                name: value
                for name in dir(gpu)
                if isinstance(value := getattr(gpu, name), int | str)
                and not name.startswith(("_", *_IDENTITY))
            }
            for gpu in map(properties_of, range(torch.cuda.device_count()))
        ]

    gpus = _in_child(ask) or [{}]
    return gpus[0] if all(gpu == gpus[0] for gpu in gpus) else {}


class _Properties:
    """A GPU's properties, for which the driver is started only if they are not known."""

    def __init__(self, known: dict[str, Any], ask: Callable[[], Any]) -> None:
        vars(self).update(known)
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._ask(), name)


@contextmanager
def cached_gpu_properties() -> Iterator[None]:
    """In this block, a library that asks what kind of GPU there is starts no driver.

    torchao asks as it is imported, and transformers imports torchao.
    """
    current = torch_compat.assumed_devices()
    real, is_open = torch.cuda.get_device_properties, True

    @functools.wraps(real)
    def get_device_properties(device: Any = None) -> Any:
        known = is_open and _common_properties(real, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return _Properties(known, functools.partial(real, device)) if known else real(device)

    torch.cuda.get_device_properties = get_device_properties
    current["cuda"] = 0  # as torch's own compile workers, which may not use CUDA either
    try:
        yield
    finally:
        is_open, torch.cuda.get_device_properties = False, real
        current.pop("cuda", None)
