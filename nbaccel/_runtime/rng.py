"""Seeds, captures and restores the random generators of Python, NumPy, torch and the device."""

import pickle
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from nbaccel._runtime import topology, torch_compat

HOST = ("python", "numpy", "torch")

State = dict[str, Any]
"""Generators' states by kind, made of JSON's types and tensors."""


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed Python, NumPy and torch, on every device.

    Args:
        seed: The seed.
        device_specific: Add the rank to it, so that ranks draw different dropout masks and noise.
        deterministic: Also make torch use deterministic algorithms.
    """
    if device_specific:
        seed += topology.current().rank
    seed_host(seed)
    torch.manual_seed(seed)
    seed_xla(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


class GlobalStates(NamedTuple):
    """The global generators' states. Quick enough to take at every batch."""

    python: Any
    numpy: Any
    torch: Any
    """An array, which pickles faster than a tensor."""

    @classmethod
    def now(cls) -> "GlobalStates":
        of_torch = torch.get_rng_state().numpy()
        return cls(random.getstate(), np.random.get_state(legacy=False), of_torch)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(torch.from_numpy(self.torch))

    def stored(self) -> State:
        with self.in_force():
            return capture()

    @classmethod
    def from_stored(cls, state: State) -> "GlobalStates":
        with cls.now().in_force():
            restore(state)
            return cls.now()

    def seed(self, *salt: int) -> int:
        """A seed that follows from these states, and takes no draw from them."""
        data = pickle.dumps(salt, 4) + self.torch.tobytes()
        return xxhash.xxh3_64_intdigest(data) >> 1

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Draw from these states inside it, and leave no trace outside."""
        outside = GlobalStates.now()
        self.restore()
        try:
            yield
        finally:
            outside.restore()


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def seed_xla(seed: int) -> None:
    """Seed this replica's TPU generator, which torch knows nothing of, if XLA has started."""
    if torch_compat.xla_has_started():
        _Xla.set_rng_state(torch.tensor(seed % 2**63), None)


class _Xla:
    """torch_xla's generator is one number, for the calling thread's device."""

    @staticmethod
    def get_rng_state(_device: object) -> torch.Tensor:
        seed = sys.modules["torch_xla.core.xla_model"].get_rng_state()
        return torch.tensor(seed - 2**64 * (seed >= 2**63))

    @staticmethod
    def set_rng_state(state: torch.Tensor, _device: object) -> None:
        sys.modules["torch_xla.core.xla_model"].set_rng_state(int(state) % 2**64)


def capture(device: torch.device | None = None, kinds: Iterable[str] = HOST) -> State:
    """The state of the host's global generators, and of `device`'s."""
    state = {kind: state_of(_GLOBAL[kind]) for kind in kinds}
    if device is not None and (module := _device_module(device)):
        state["device"] = {"type": device.type, "state": module.get_rng_state(device)}
    return state


def restore(state: Mapping[str, Any], device: torch.device | None = None) -> None:
    """Undo every draw since `capture`. The state of another type of device is left out."""
    for kind in HOST:
        if kind in state:
            set_state(_GLOBAL[kind], state[kind])
    saved = state.get("device")
    if saved and device and saved["type"] == device.type and (module := _device_module(device)):
        module.set_rng_state(saved["state"], device)


def seed_from(state: State, *salt: int) -> int:
    """A seed that follows from the state of torch's generators, and takes no draw from them."""
    parts = [state["torch"], *([state["device"]["state"]] if "device" in state else [])]
    data = b"".join(part.numpy().tobytes() for part in parts)
    return xxhash.xxh3_64_intdigest(pickle.dumps(salt, 4) + data) >> 2


def _device_module(device: torch.device) -> Any:
    module = _Xla if device.type == "xla" else getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


_GLOBAL: dict[str, Any] = {"python": random, "numpy": np.random, "torch": torch.default_generator}

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def state_of(generator: Any) -> Any:
    """The state of one of `GENERATORS`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return _listed(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, list(words), gauss]
    return _listed(generator.get_state(legacy=False))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        # torch reads the bytes from the start of the storage, whatever the tensor's offset.
        generator.set_state(state.cpu().clone())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, gauss = state
        generator.setstate((version, tuple(words), gauss))
    else:
        generator.set_state(state)


def _listed(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def same(one: Any, other: Any) -> bool:
    """Whether two states of one generator are equal."""
    return torch.equal(one, other) if isinstance(one, torch.Tensor) else bool(one == other)
