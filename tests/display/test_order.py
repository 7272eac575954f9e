"""What is shown does not depend on how the ranks' text and bars overtake each other."""

import itertools

import pytest

from nbaccel._display.reports import Progress
from nbaccel._display.view import View
from nbaccel._runtime.events import Output

LINE, BAR = Output("stdout", "epoch 1\n"), Progress((0, 0), 0, 3, 0.0, leave=False)


@pytest.mark.parametrize("turns", sorted(set(itertools.permutations([0, 0, 1, 1]))), ids=str)
def test_a_line_of_all_ranks_is_shown_once_whichever_side_of_a_bar_it_comes(turns, capsys):
    for orders in itertools.product(itertools.permutations([LINE, BAR]), repeat=2):
        view, events = View([0, 1]), [iter(order) for order in orders]
        for rank in turns:
            view.handle(rank, next(events[rank]))
        view.close()
        shown = capsys.readouterr().out
        assert shown.count("epoch 1") == 1 and "[rank" not in shown, orders
