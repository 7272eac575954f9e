"""Sets a table as plain text."""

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
