"""A `RankError` is caught by what would catch the rank's exception in one process."""

import copy
import dataclasses
import json
import pickle
import subprocess
import sys

import pytest
import torch

from nbaccel import Accelerator, ConfigError, RankDiedError, RankError, notebook_launcher
from nbaccel._job import reports
from nbaccel.errors import _like_original


class Picky(LookupError):
    __slots__ = ("row",)

    def __new__(cls, *, row, column):
        return super().__new__(cls)

    def __init__(self, *, row, column):
        super().__init__(f"bad cell {row}")
        self.row, self.column, self.rank = row, column, "the user's"

    errors = property(lambda self: "the user's")
    place = property(lambda self: (self.row, self.column))

    def __len__(self):
        return 0


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    step: int


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("final")


def caught(action):
    try:
        action()
    except Exception as error:
        return error


COMBINED = [
    (KeyError("lr"), []),
    (RuntimeError("plain"), []),
    (Exception("base"), []),
    (MemoryError(), []),
    (torch.OutOfMemoryError("CUDA out of memory."), []),
    (ConfigError("ours"), []),
    (caught(lambda: open("/no/such/file")), ["errno", "strerror", "filename"]),  # noqa: SIM115
    (caught(lambda: b"\xff".decode()), ["encoding", "object", "start", "reason"]),
    (caught(lambda: __import__("no_such_module")), ["name", "msg"]),
    (caught(lambda: json.loads("{")), ["pos", "lineno", "msg"]),
    (TimeoutError("slow"), ["errno", "filename"]),
    (subprocess.CalledProcessError(3, "make", b"out"), ["returncode", "cmd", "stdout"]),
    (Picky(row=1, column=2), ["row", "column", "place"]),
    (Frozen(5), ["step"]),
]
PLAIN = [StopIteration(1), IndentationError("here"), SystemExit(2), GeneratorExit(), Final("x")]
if sys.version_info >= (3, 11):
    PLAIN.append(ExceptionGroup("both", [KeyError(), OSError()]))  # noqa: F821


def forms(original):
    error = reports.extend(_like_original("ours", 1, {1: original, 2: OSError()}), "and more")
    error.added = 7
    for each in error, pickle.loads(pickle.dumps(error)), copy.copy(error), copy.deepcopy(error):
        assert isinstance(each, RankError) and each
        assert (type(each).__name__, str(each)) == ("RankError", "ours\nand more")
        assert repr(each) == "RankError('ours\\nand more')"
        assert (each.rank, list(each.errors), each.added) == (1, [1, 2], 7)
        assert (type(each.original), str(each.original)) == (type(original), str(original))
        yield each


@pytest.mark.parametrize(("original", "names"), COMBINED, ids=lambda each: type(each).__name__)
def test_it_has_the_originals_class_and_attributes(original, names):
    for error in forms(original):
        with pytest.raises(type(original)):
            raise error
        assert error.args == (original.args or ("ours\nand more",))
        for name in names:
            assert getattr(error, name) == getattr(original, name)


@pytest.mark.parametrize("original", PLAIN, ids=lambda each: type(each).__name__)
def test_it_stays_plain_where_the_class_would_do_harm(original):
    assert {type(error) for error in forms(original)} == {RankError}


def test_a_death_pickles_as_itself():
    error = pickle.loads(pickle.dumps(reports.extend(RankDiedError("died", 3), "more")))
    assert (type(error), error.rank, error.args) == (RankDiedError, 3, ("died\nmore",))


def test_a_launch_is_caught_as_one_process_is():
    class Pruned(Exception):
        pass

    def job(error):
        if not torch.distributed.get_rank():
            return torch.distributed.barrier()
        raise error

    def launch(error):
        notebook_launcher(lambda: (Accelerator(), job(error)), num_processes=2)

    with pytest.raises(Pruned, match="rank 1 raised Pruned: at 3"):
        launch(Pruned("at 3"))
    with pytest.raises(FileNotFoundError, match="rank 1 raised") as info:
        launch(FileNotFoundError(2, "No such file", "data.csv"))
    assert (info.value.rank, info.value.filename) == (1, "data.csv")
