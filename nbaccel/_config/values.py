"""Reads single values as people type them, and says what is wrong with those it cannot read."""

import difflib
import enum
import math
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Reader = Callable[[Any], Any]

_TRUTH = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)
# What a wrong code page or a wrong escape leaves. U+DC80 to U+DCFF stand for a file name's bytes.
_UNDECODED = re.compile(r"[\x80-\x9f\ufffd\ud800-\udc7f\udd00-\udfff]")


class Invalid(Exception):
    """What is wrong with a value. The caller adds where the value came from."""


def shown(value: Any) -> str:
    """`value` on one short line."""
    short = reprlib.Repr()
    short.maxstring = 70
    return short.repr(value)


def word(value: Any) -> str:
    """`value` as a name, in which letter case, hyphens and spaces do not matter."""
    value = value.value if isinstance(value, enum.Enum) else value
    return re.sub(r"[\s-]+", "_", str(value).strip().lower())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and word(value) in ("", "~", "null", "none"))


def nearest(typed: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_word = {word(name): name for name in valid}
    matches = difflib.get_close_matches(word(typed)[:100], by_word, n=1, cutoff=cutoff)
    return by_word[matches[0]] if matches else None


def suggestion(typed: str, valid: Iterable[str]) -> str:
    match = nearest(typed, valid)
    return f" Did you mean {match!r}?" if match else ""


def choice(*names: str, aliases: Mapping[str, Any] | None = None) -> Reader:
    """A reader for one of `names`, or for another spelling that `aliases` translates."""
    meanings = {word(name): name for name in names} | dict(aliases or {})

    def read(value: Any) -> Any:
        if word(value) in meanings:
            return meanings[word(value)]
        hint = suggestion(word(value), names)
        raise Invalid(f"{shown(value)} is not one of {', '.join(names)}.{hint}")

    return read


def flag(value: Any) -> bool:
    if word(value) in _TRUTH:
        return _TRUTH[word(value)]
    hint = suggestion(word(value), ("true", "false"))
    raise Invalid(f"{shown(value)} is neither true nor false.{hint}")


def number(value: Any) -> float:
    """A finite number that is not negative."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not 0 <= result < math.inf:
        raise Invalid(f"{shown(value)} is not a number of 0 or more.")
    return result


def integer(least: int, most: int | None = None) -> Reader:
    def read(value: Any) -> int:
        try:
            exact = float(value) if isinstance(value, str | float) else operator.index(value)
            whole = int(exact)
        except (TypeError, ValueError, OverflowError):
            exact, whole = math.nan, least
        if isinstance(value, bool) or whole != exact or not least <= whole <= (most or whole):
            allowed = f"from {least} to {most}" if most else f"of {least} or more"
            raise Invalid(f"{shown(value)} is not a whole number {allowed}.")
        return whole

    return read


def text(value: Any) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or "\0" in value:
        raise Invalid(f"{shown(value)} is not text.")
    if _UNDECODED.search(value):
        raise Invalid(f"{shown(value)} has a character that could not be decoded. Use UTF-8.")
    return value.strip()


def host(value: Any) -> str:
    name = text(value).removeprefix("[").removesuffix("]")
    # One colon is a port; an IPv6 address has at least two.
    if not re.fullmatch(r"[\w.:%-]+", name, re.ASCII) or name.count(":") == 1 or name.isdigit():
        raise Invalid(f"{shown(value)} is not a host name or an IP address (without a port).")
    return name


def _items(value: Any) -> list[Any]:
    """The entries of a list, or of text such as `0,1` and `[0, 1]`."""
    if isinstance(value, str):
        return [item.strip("'\"") for item in re.findall(r"[^\s,\[\]]+", value)]
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping)
    return list(value) if is_list else [value]


def names(value: Any) -> list[str]:
    return [name for item in _items(value) for name in _items(text(item))]


def gpu_ids(value: Any) -> tuple[int, ...] | None:
    """Indices, or `None` for all."""
    items = _items(value)
    if [word(item) for item in items] in ([], ["all"]):
        return None
    # `0.1` and `01` are `0,1` mistyped, and must not pass for one GPU.
    if not all(re.fullmatch(r"0|[1-9][0-9]{0,3}", str(item)) for item in items):
        raise Invalid(f"{shown(value)} is neither 'all' nor a list of GPU numbers such as 0,1.")
    indices = tuple(int(item) for item in items)
    if len(set(indices)) < len(indices):
        raise Invalid(f"{shown(value)} names a GPU twice.")
    return indices


def or_auto(reader: Reader, meaning: Any = None) -> Reader:
    """`reader`, except that `auto` gives `meaning`."""
    return lambda value: meaning if word(value) == "auto" else reader(value)


def anything(value: Any) -> Any:
    return value
