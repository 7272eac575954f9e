"""Runs a notebook's cells in a real kernel. As a program, it prints them with their output."""

import sys
import tempfile
import textwrap
from pathlib import Path

import nbformat

from tests.support.kernel import Kernel

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def code_cells(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def run(kernel, name, seconds=900):
    return [kernel.run(source, seconds=seconds) for source in code_cells(NOTEBOOKS / name)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder)
        try:
            for number, source in enumerate(code_cells(sys.argv[1]), 1):
                print(f"\nIn [{number}]:\n{textwrap.indent(source, '    ')}\n", flush=True)
                print(kernel.run(source, seconds=900).text, end="", flush=True)
        finally:
            kernel.close()
