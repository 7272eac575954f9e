"""Writes notebooks for the launcher to run, and reads what it saved."""

import textwrap

import nbformat


def write_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(textwrap.dedent(source).strip()) for source in sources]
    path.parent.mkdir(exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def printed(path):
    """For each cell of a valid notebook, its text and the name of its error."""
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    return [
        "".join(output.get("text") or output.get("ename", "") for output in cell.get("outputs", []))
        for cell in notebook.cells
    ]
