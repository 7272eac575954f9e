"""Remembers which objects both the kernel and a rank have, so that they are sent by reference."""

import itertools
import os
import weakref
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

_new_tokens = itertools.count(int.from_bytes(os.urandom(6), "big") << 32)
"""Ranks may outlive a kernel and meet another, whose tokens must be different ones."""


def is_definition(value: object) -> bool:
    return issubclass(type(value), type | FunctionType)


class SharedObjects:
    """One side's objects, by tokens that both sides know.

    It keeps classes and functions alive, since their instances may be sent back at any time.
    It never keeps a tensor or a model alive.
    """

    def __init__(self, shares_files: bool = True) -> None:
        self.shares_files = shares_files
        """Whether a path means the same file on both sides."""
        self._values: dict[int, tuple[int, Callable[[], Any]]] = {}
        self._tokens: dict[int, int] = {}
        self._pinned: set[int] = set()
        self.forgotten = 0
        """Grows whenever a token may have been dropped."""

    def enter(self, value: Any) -> int:
        """The token of `value`, which is made if it has none. Only the kernel makes tokens."""
        if (token := self.token(value)) is None:
            self.add(token := next(_new_tokens), value)
        return token

    def add(self, token: int, value: Any) -> None:
        self.forget(token)
        reference: Callable[[], Any] = lambda: value  # noqa: E731
        if not is_definition(value):
            try:
                reference = weakref.ref(value, lambda _: self.forget(token))
            except TypeError:
                self._pinned.add(token)
        self._values[token] = (id(value), reference)
        self._tokens[id(value)] = token

    def token(self, value: object) -> int | None:
        return self._tokens.get(id(value))

    def definitions(self) -> frozenset[int]:
        """The tokens of the classes and functions."""
        return frozenset(token for token in list(self._values) if is_definition(self[token]))

    def __contains__(self, token: int) -> bool:
        return token in self._values

    def __getitem__(self, token: int) -> Any:
        return self._values[token][1]()

    def forget(self, token: int) -> None:
        address, _ = self._values.pop(token, (0, None))
        self._pinned.discard(token)
        self.forgotten += 1
        if self._tokens.get(address) == token:
            del self._tokens[address]

    def release_all_but(self, addresses: Collection[int]) -> None:
        """Let go of lists and dicts, which cannot be held weakly, once no variable names them."""
        for token in [token for token in self._pinned if self._values[token][0] not in addresses]:
            self.forget(token)
