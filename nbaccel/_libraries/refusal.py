"""Refuses what was set up for the kernel's single process, and cannot be set up again."""

from typing import Any

from nbaccel.errors import TransferError


def refuse_for_several(value: Any, ranks: int | None, remedy: str) -> None:
    """`remedy` finishes the sentence "In the code that the ranks run, ..."."""
    if ranks is not None and ranks > 1:
        kind = type(value)
        raise TransferError(
            f"({kind.__module__}.{kind.__name__}) was set up for a single process, so each of the "
            f"{ranks} ranks would work alone on all of the data.\n"
            f"In the code that the ranks run, {remedy}."
        )
