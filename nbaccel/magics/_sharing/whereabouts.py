"""Says where a name lives, and which command reaches it, when it was looked for elsewhere."""

import re
from collections.abc import Collection, Mapping

from nbaccel._config import values
from nbaccel._runtime.topology import name_ranks
from nbaccel.errors import RankError

Names = Mapping[int, Collection[str]]
"""The variables of each rank that could answer."""

_UNDEFINED = re.compile(r"name '(\w+)' is not defined")


def undefined_name(error: BaseException | None) -> str | None:
    """The name that a `NameError`, here or in a rank, is about."""
    error = error.original if isinstance(error, RankError) else error
    found = _UNDEFINED.match(str(error)) if isinstance(error, NameError) else None
    return found[1] if found else None


def _holders(name: str, ranks: Names) -> tuple[list[int], str]:
    holders = sorted(rank for rank, names in ranks.items() if name in names)
    return holders, "the ranks" if len(holders) == len(ranks) else f"{name_ranks(holders)} only"


def pull_command(name: str, ranks: Names) -> str:
    first = _holders(name, ranks)[0][0]
    return f"`%nbaccel pull {name}{f' --rank {first}' * (first != min(ranks))}`"


def for_kernel(name: str, ranks: Names) -> str:
    """For a name that the kernel lacks; empty if the ranks do too."""
    holders, where = _holders(name, ranks)
    if not holders:
        return ""
    return (
        f"`{name}` lives in {where}, where a %%distributed cell can use it. "
        f"{pull_command(name, ranks)} copies it to the kernel."
    )


def for_rank(name: str, rank: int, ranks: Names, kernel: Collection[str], pulling: bool) -> str:
    """For a name that `rank` lacks; empty if there is none like it anywhere."""
    holders, where = _holders(name, ranks)
    if holders and rank not in holders:
        if pulling:
            return f"It lives in {where}: use `%nbaccel pull {name} --rank {holders[0]}`."
        return (
            f"`{name}` lives in {where}. To give it to every rank, run "
            f"{pull_command(name, ranks)} and then `%nbaccel push {name}`."
        )
    if name in kernel:
        already = ", so there is nothing to pull" * pulling
        return (
            f"`{name}` lives in the kernel{already}. `%nbaccel push {name}` sends it to the ranks."
        )
    return suggestion(name, [*ranks.get(rank, ()), *(() if pulling else kernel)])


def suggestion(name: str, known: Collection[str]) -> str:
    match = values.nearest(name, (each for each in known if not each.startswith("_")), 0.7)
    return f"Did you mean {match!r}?" if match and match != name else ""
