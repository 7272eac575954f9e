"""The shape of the package: no file imports itself by way of others, and no folder is crowded."""

import graphlib
from collections import Counter

import grimp
import pytest


@pytest.fixture(scope="module")
def imports():
    """Those inside functions and under `TYPE_CHECKING` count."""
    graph = grimp.build_graph("nbaccel", cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_no_files_import_each_other_in_a_cycle(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_folder_has_more_than_25_modules(imports):
    packages = {module.rpartition(".")[0] for module in imports}
    sizes = Counter(name if name in packages else name.rpartition(".")[0] for name in imports)
    assert {folder: size for folder, size in sizes.items() if size > 25} == {}
