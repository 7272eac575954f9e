"""Sets tables and lists as plain text."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], right_from: int | None = None) -> list[str]:
    """A line for each row. Columns are flush left, and flush right from number `right_from` on."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    left = len(widths[:right_from])
    return [
        "  ".join(
            [*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]
        ).rstrip()
        for row in rows
    ]


def listed(names: Sequence[str], separator: str = ", ", most: int = 5) -> str:
    """The first few `names`, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more
