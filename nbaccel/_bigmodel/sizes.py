"""Reads and writes amounts of memory."""

import re

from nbaccel.errors import ConfigError

_PREFIXES = "KMGT"


def parse_size(size: int | float | str, what: str) -> int:
    """The bytes in `size`: a number, or text such as `"10GiB"` or `"500 MB"`."""
    match = re.fullmatch(
        r"(\d+\.?\d*(?:E\+?\d+)?) *(?:([KMGT])(I?)B|B)?", str(size).strip().upper()
    )
    if not match:
        raise ConfigError(
            f"{what} is {size!r}, which is not a size. Give bytes, or text such as "
            "'10GiB' or '500 MB'."
        )
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{size} B"
