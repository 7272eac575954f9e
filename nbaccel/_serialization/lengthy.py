"""Finds the values of a call whose pickles are long, such as a list of a million strings.

A pickle's bytes depend on all that was pickled before. Packed first, these values keep theirs when
the function changes, and another machine need not be sent them again.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle

from nbaccel._serialization.packing import LARGE, ToRanks
from nbaccel._serialization.shared_objects import SharedObjects, is_definition

_LONG = 1 << 20


class _Counter:
    size = 0

    def write(self, data: Any) -> None:
        if (size := memoryview(data).nbytes) < LARGE:  # A larger one is cut out wherever it lies.
            self.size += size
        if self.size > _LONG:
            raise OverflowError


class _Gauge(ToRanks):
    """Pickles into nothing, and gives up once that is long."""

    def __init__(self, like: ToRanks) -> None:
        super().__init__(like.namespace, SharedObjects(False), like.ranks or 1)
        self.written = _Counter()
        cloudpickle.Pickler.__init__(self, self.written, protocol=5)


def among(function: object, arguments: Mapping[str, Any], packer: ToRanks) -> dict[str, Any]:
    """Of the arguments and the notebook's variables that are used, in the order of their names."""
    waiting, seen, found = [("", function), *arguments.items()], set[int](), {}
    while waiting:
        name, value = waiting.pop()
        if id(value) not in seen:
            seen.add(id(value))
            gauge = _Gauge(packer)
            with suppress(Exception):  # What cannot be pickled is named when it is packed.
                gauge.dump(value)
            if gauge.written.size > _LONG:
                waiting += gauge.used.items()
                if value is not function and not is_definition(value):
                    found[name] = value
    return dict(sorted(found.items()))
