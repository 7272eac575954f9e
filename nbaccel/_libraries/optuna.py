"""An Optuna trial that is sent to the ranks is still the study's own: they call the kernel's."""

import copyreg
import functools
from collections import Counter
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any
from weakref import WeakSet

import optuna

from nbaccel._libraries import remote
from nbaccel._runtime import events, store_barrier, topology
from nbaccel.errors import TransferError

_times_asked: Counter[int] = Counter()
_copied_studies: WeakSet[Any] = WeakSet()


def reduce(value: Any, kinds: set[str], ranks: int | None) -> Any:
    if isinstance(value, KernelTrial):
        return (remote.served, (value._number,)) if ranks is None else None
    if "Trial" in kinds and ranks is not None:
        return KernelTrial, (remote.serve(value),)
    is_study = "Study" in kinds and ranks is not None
    if is_study and isinstance(value._storage, optuna.storages.InMemoryStorage):
        state = value.__getstate__()
        return vars(copyreg)["__newobj__"], (type(value),), state, None, None, _set_up_copy
    return None


def _set_up_copy(study: Any, state: dict[str, Any]) -> None:
    study.__setstate__(state)
    _copied_studies.add(study)


def patch(module: ModuleType) -> None:
    """A copy of a study is good to read, as for its `best_params`. Its new trials are lost."""
    plain = module.Study.ask

    @functools.wraps(plain)
    def ask(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in _copied_studies:
            note = (
                "Each rank has its own copy of this Optuna study, so it draws its own values, and "
                "the kernel's study records none of them. Call `optimize` or `ask` in the kernel, "
                "and send the trial to the ranks."
            )
            events.emit(events.Note(note))
        return plain(self, *args, **kwargs)

    module.Study.ask = ask


class KernelTrial(optuna.Trial):  # type: ignore[misc]
    """Stands in a rank for a trial in the kernel. A name gives every rank the same suggestion."""

    def __init__(self, number: int) -> None:
        me = topology.current()
        if me.world_size != me.local_world_size:
            raise TransferError(
                "An Optuna trial cannot be sent to ranks on several machines, since each kernel "
                "has its own. Make its suggestions in the kernel, and send the values."
            )
        self._number = number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_number":
            raise AttributeError(name)
        return remote.call(self._number, attrgetter(name))

    @property
    def study(self) -> "_KernelStudy":
        return _KernelStudy(self._number)

    def report(self, value: float, step: int) -> None:
        """Only rank 0's value is recorded."""
        if topology.current().rank == 0:
            # As a number, since the kernel must not be handed a tensor on a device.
            number = value.item() if hasattr(value, "item") else value
            remote.call(self._number, methodcaller("report", number, step))

    def should_prune(self) -> bool:
        """Rank 0's answer. Another rank could ask before rank 0 has reported, so it waits."""
        me = topology.current()
        _times_asked[self._number] += 1
        key = f"nbaccel/trial {self._number}/should_prune {_times_asked[self._number]}"
        if me.rank == 0:
            answer = bool(remote.call(self._number, methodcaller("should_prune")))
            remote.kernel().store().set(key, "yes" if answer else "no")
            return answer
        store_barrier.wait_for_keys(store := remote.kernel().store(), [key])
        return store.get(key) == b"yes"


class _KernelStudy:
    """`trial.study` in a rank, through which `stop()` and `set_user_attr` reach the real one."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_number":
            raise AttributeError(name)
        number = self._number
        if not callable(getattr(optuna.Study, name, None)):
            return remote.call(number, attrgetter(f"study.{name}"))
        return lambda *args, **kwargs: remote.call(
            number, lambda trial: getattr(trial.study, name)(*args, **kwargs)
        )


def _forwarded(name: str, member: Any) -> Any:
    if isinstance(member, property):
        return property(lambda self: remote.call(self._number, attrgetter(name)))

    def method(self: KernelTrial, /, *args: Any, **kwargs: Any) -> Any:
        return remote.call(self._number, methodcaller(name, *args, **kwargs))

    method.__name__, method.__doc__ = name, member.__doc__
    return method


for _name, _member in vars(optuna.Trial).items():
    if not _name.startswith("_") and _name not in vars(KernelTrial):
        setattr(KernelTrial, _name, _forwarded(_name, _member))
