"""Displays, figures and tables from the ranks."""

import base64

import pytest


@pytest.fixture(autouse=True)
def imports(kernel):
    kernel.run("from IPython.display import HTML, clear_output, display, update_display")


def test_displays_keep_their_place_among_prints_and_are_shown_once(kernel, on_ranks):
    cell = kernel.run(on_ranks("print('before')\ndisplay(HTML('<b>rich</b>'))\nprint('after')"))
    shown = [o.get("text") or o["data"]["text/html"] for o in cell.outputs]
    assert shown == ["before\n", "<b>rich</b>", "after\n"]


def test_update_display_changes_the_output_in_place(kernel, on_ranks):
    body = """
        handle = display("first", display_id=True)
        display(1, display_id="named")
        handle.update("second")
        update_display(2, display_id="named")
    """
    assert kernel.run(on_ranks(body)).text == "'second'\n2\n"


def test_clear_output_leaves_the_last_frame(kernel, on_ranks):
    body = """
        for frame in range(30):
            clear_output(wait=True)
            print("frame", frame)
            accelerator.wait_for_everyone()
    """
    assert kernel.run(on_ranks(body)).text == "frame 29\n"


@pytest.mark.parametrize("ending", ["plt.show()", "pass"])
def test_a_figure_appears(kernel, on_ranks, ending):
    kernel.run("import matplotlib.pyplot as plt")
    cell = kernel.run(on_ranks(f"if rank() == 0:\n    plt.plot([1, 2])\n    {ending}"))
    [picture] = [data["image/png"] for data in cell.displays]
    assert base64.b64decode(picture).startswith(b"\x89PNG")


def test_data_frames_are_tables_and_different_ones_are_labelled(kernel, on_ranks):
    kernel.run("import pandas")
    cell = kernel.run(on_ranks("display(pandas.DataFrame({'loss': [70 + rank()]}))"))
    tables = sorted(data["text/html"] for data in cell.displays)
    assert ["<td>70</td>" in tables[0], "<td>71</td>" in tables[1]] == [True, True]
    assert "[rank 1]" in cell.stream()
