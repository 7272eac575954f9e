"""Runs as rows of text, for a notebook and for a terminal."""

import time
from collections.abc import Sequence

from nbaccel._display import markup
from nbaccel._display.columns import aligned
from nbaccel._display.surface import Rendering, encodable
from nbaccel._runs.folder import RunFolder
from nbaccel.errors import RunError

ASKING = "waits at a breakpoint() or input(). Its show() lets you answer."
_COLOURS = {
    "running": markup.BLUE,
    "finished": markup.GREEN,
    "failed": markup.RED,
    "lost": markup.RED,
    "stopped": markup.AMBER,
}


def status_of(folder: RunFolder) -> str:
    try:
        state = folder.state()
    except RunError:
        return "deleted"
    return "running, at a prompt" if state == "asking" else state


def _coloured(status: str) -> str:
    return (
        f'<span style="color:{_COLOURS.get(status.partition(",")[0], "inherit")}">{status}</span>'
    )


def _what(folder: RunFolder) -> str:
    described = folder.description
    return "kept ranks" if described.kept else described.function


def _launched(folder: RunFolder) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.description.created))


def _ranks(folder: RunFolder) -> str:
    described = folder.description
    if not described.ranks:  # one for each GPU of machines that nobody has seen
        return f"on {described.device}"
    return f"{described.ranks} rank{'s' * (described.ranks > 1)} on {described.device}"


def summary(folder: RunFolder) -> Rendering:
    status = status_of(folder)
    facts = f"{_what(folder)}, {_ranks(folder)}, launched {_launched(folder)}"
    hints = {
        "queued": "show() follows it, and stop() takes it off the queue.",
        "running": "show() follows it, pull() and call() reach it, and result() waits for it.",
        "running, at a prompt": f"It {ASKING}",
        "disconnected": "It is on other machines. Any of its methods connects to it again.",
        "finished": "result() gives what it returned.",
        "failed": "result() raises its error, and show() has it below the output.",
    }
    hint = "" if folder.description.kept else hints.get(status, "")
    html = (
        f"<b>{markup.escape(folder.name)}</b> &nbsp;{_coloured(status)}&nbsp; "
        f'<span style="opacity:0.75">{markup.escape(facts)}</span>'
        f'<div style="opacity:0.6;font-size:12px">{hint}</div>'
    )
    return Rendering(markup.frame(encodable(html)), f"<Run {folder.name!r}: {status}; {facts}>")


def listing(folders: Sequence[RunFolder]) -> Rendering:
    if not folders:
        return Rendering(markup.quiet("There are no runs."), "There are no runs.")
    rows = [(f.name, status_of(f), _what(f), _ranks(f), _launched(f)) for f in folders]
    return table(("name", "status", "function", "ranks", "launched"), rows)


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], colours: Sequence[str] = ()
) -> Rendering:
    """Each row begins with a run's name and its status. `colours` are those of the runs' lines."""
    # A name may hold a line break or a terminal's control codes.
    lines = [[t if t.isprintable() else ascii(t) for t in row] for row in (header, *rows)]
    text = "\n".join(aligned(lines))
    cells = [list(map(markup.escape, line)) for line in lines]
    for index, row in enumerate(cells[1:]):
        row[1] = _coloured(row[1])
        if colours:
            row[0] = f'<b style="color:{colours[index]}">━━</b> {row[0]}'
    html = "".join(
        "<tr>" + "".join(f'<{tag} style="text-align:left">{c}</{tag}>' for c in row) + "</tr>"
        for index, row in enumerate(cells)
        for tag in ["td" if index else "th"]
    )
    return Rendering(markup.frame(f'<table style="margin-left:0">{html}</table>'), text)
