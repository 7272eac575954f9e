"""Several runs at once: `runs` and `compare`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nbaccel._display import chart_markup
from nbaccel._display.chart import MOST_CHARTS, Curve
from nbaccel._display.chart_markup import Summary
from nbaccel._display.history import Series
from nbaccel._display.surface import Rendering
from nbaccel._driver.background import tables
from nbaccel._driver.background.run import Run, attach
from nbaccel._runs import folder
from nbaccel.errors import ConfigError


class Runs(list[Run]):
    """A list that shows as a table."""

    def __repr__(self) -> str:
        return tables.listing([run._folder for run in self]).text

    def _repr_html_(self) -> str:
        return tables.listing([run._folder for run in self]).html


def runs() -> Runs:
    """This user's background runs, and kept ranks.

    Returns:
        A list of them, oldest first, which a notebook shows as a table.
    """
    return Runs(map(Run, folder.listed()))


@dataclass(frozen=True, repr=False)
class Comparison:
    _rendering: Rendering

    def __repr__(self) -> str:
        return self._rendering.text

    def _repr_html_(self) -> str:
        return self._rendering.html


def compare(*runs: Run | str | Iterable[Run | str]) -> Comparison:
    """Overlay the runs' charts, and tabulate the arguments that differ and the last values.

    Example:
        >>> nbaccel.compare("lr3e-4", "lr1e-3")

    Args:
        *runs: Runs, their names, or lists of either.

    Returns:
        What a notebook shows as a cell's value, and `print` as a table.
    """
    groups = (
        each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
        for each in runs
    )
    chosen = [each if isinstance(each, Run) else attach(each) for group in groups for each in group]
    if not chosen:
        raise ConfigError("compare needs at least one run. `nbaccel.runs()` lists them.")
    logged = [{n: _summary(n, series) for n, series in run.history().items()} for run in chosen]
    names = list(dict.fromkeys(name for each in logged for name in each))
    shown, colours = names[:MOST_CHARTS], chart_markup.colours(len(chosen))
    given = [run._folder.description.arguments for run in chosen]
    differing = differences(given)
    last = [chart_markup.last_values([each.get(name) for each in logged]) for name in shown]
    rows = [
        [run.name, tables.status_of(run._folder)]
        + [given[index].get(name, "") for name in differing]
        + [column[index] for column in last]
        for index, run in enumerate(chosen)
    ]
    header = ["name", "status", *differing, *(f"last {name}" for name in shown)]
    table = tables.table(header, rows, colours)
    charts = [
        chart_markup.overlay(
            name,
            [
                (c, each[name].columns)
                for c, each in zip(colours, logged, strict=True)
                if name in each
            ],
        )
        for name in shown
    ]
    gallery = chart_markup.gallery(charts, len(names) - len(shown))
    return Comparison(Rendering(table.html + gallery.html, table.text))


def differences(arguments: Sequence[Mapping[str, str]]) -> list[str]:
    names = dict.fromkeys(name for each in arguments for name in each)
    return [name for name in names if len({each.get(name) for each in arguments}) > 1]


def _summary(name: str, series: Series) -> Summary:
    curve = Curve()
    curve.add(0, series.steps.tolist(), series.values.tolist())
    return curve.summary(name, is_final=True)
