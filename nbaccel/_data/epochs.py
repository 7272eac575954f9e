"""Numbers a loader's passes, and tells the samplers and datasets that want to know."""

import functools
import inspect
import itertools
from contextvars import ContextVar
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from nbaccel._data import randomness

_clock = itertools.count(1)
_is_ours = ContextVar("is_ours", default=False)
_users_calls = WeakIdKeyDictionary()
"""When the user last called each watched object's `set_epoch`, and with what."""


def _note(part: Any, epoch: Any = None, *_: Any) -> None:
    if not _is_ours.get() and part in _users_calls:
        _users_calls[part] = next(_clock), epoch


def _watch(part: Any) -> None:
    """Note calls of `part.set_epoch`: one that repeats a number leaves no other trace.

    The class is wrapped, since an attribute of `part` would get into its copies and its state.
    """
    _users_calls.setdefault(part, (0, None))
    original = inspect.getattr_static(type(part), "set_epoch")
    if not inspect.isfunction(original) or hasattr(original, "_nbaccel_noted"):
        return

    @functools.wraps(original)
    def set_epoch(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        _note(self, *args, *kwargs.values())
        return result

    vars(set_epoch)["_nbaccel_noted"] = True
    type(part).set_epoch = set_epoch


class Epochs:
    """The user may also call a sampler's or a dataset's own `set_epoch`, which then counts."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._number = 0
        self._told = 0
        self._is_named = False
        """Whether the loader's own `set_epoch` has numbered the next pass."""
        self._since = next(_clock)
        """The user's calls after this time are meant for the next pass."""
        self._before_pass = self._since, self._is_named
        self.find_followers()

    def find_followers(self) -> None:
        """A dataset's parts may have been replaced since last time."""
        found = randomness.parts(self._loader)
        self._followers = [p for p in found if callable(getattr(type(p), "set_epoch", None))]
        for part in self._followers:
            _watch(part)

    @property
    def are_followed(self) -> bool:
        return bool(self._followers)

    def _has_been_told(self, part: Any) -> bool:
        return bool(_users_calls[part][0] > self._since)

    @property
    def asked(self) -> int | None:
        """The number that the user has given a sampler or a dataset for the next pass."""
        calls = [_users_calls[part] for part in self._followers if self._has_been_told(part)]
        return next((int(n) for _, n in sorted(calls)[::-1] if isinstance(n, Integral)), None)

    @property
    def number(self) -> int:
        """That of the running pass, or else of the next."""
        if (asked := self.asked) is not None:
            return asked
        for part in self._followers:  # It may have been assigned, or set before `prepare`.
            own: Any = getattr(part, "epoch", vars(part).get("_epoch"))
            is_new = isinstance(own, int) and own >= 0 and own != self._told
            if is_new or isinstance(part, DistributedSampler):
                return int(own)
        return self._number

    def name(self, number: int) -> None:
        """Number the next pass, as the user asks."""
        self.find_followers()
        self.forget_calls()
        self._tell(number)
        self._is_named = True

    def forget_calls(self) -> None:
        self._since, self._is_named = next(_clock), False

    def begin(self, number: int) -> None:
        if number != self.number:  # A resumed pass has to be the one that was saved.
            self.forget_calls()
        self._tell(number)
        self._before_pass = self._since, self._is_named
        self.forget_calls()

    def end(self, was_peek: bool) -> None:
        """A peek does not use up a number that the user gave."""
        if was_peek and not self._is_named:
            self._since, self._is_named = self._before_pass
        if not self._is_named:
            self.expect(self._told + 1)

    def _tell(self, number: int) -> None:
        self._number = self._told = number
        token = _is_ours.set(True)
        try:
            for part in self._followers:
                if not self._has_been_told(part):
                    part.set_epoch(number)
        finally:
            _is_ours.reset(token)

    def expect(self, number: int) -> None:
        """Number the next pass. Others are told when it starts: there may be no such epoch."""
        self._number = number
        for part in self._followers:
            if isinstance(part, DistributedSampler) and not self._has_been_told(part):
                part.epoch = number
