"""What a `%%distributed` cell costs on ranks that are running."""

from functools import partial

from benchmarks.measuring import cell_seconds, kernel, report, take_turns

_START = "%load_ext nbaccel\n%nbaccel start -n 2\n"


def empty_cell() -> None:
    with kernel(_START) as small, kernel(_START + "large = torch.ones(1 << 28)") as large:
        rivals = {
            "an ordinary cell": partial(cell_seconds, small, "pass"),
            "`%%distributed`": partial(cell_seconds, small, "%%distributed\npass"),
            "with 1 GiB in the kernel": partial(cell_seconds, large, "%%distributed\npass"),
            "and naming it": partial(cell_seconds, large, "%%distributed\nlarge;"),
        }
        report("An empty cell", take_turns(rivals, 40))
