"""The parts of a launch on other machines that need no other machine."""

import ctypes
import errno
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import ModuleType, SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import nbaccel
from nbaccel._cli.main import main
from nbaccel._config.settings import Settings
from nbaccel._driver import calls
from nbaccel._driver.far_group import FarGroup
from nbaccel._ipc import descriptors
from nbaccel._protocol.messages import Failed, Snapshot
from nbaccel._remote import chunks, code, reducers, versions
from nbaccel._remote.links import Link
from nbaccel._remote.machines import Bars, Clock, Machines
from nbaccel._remote.stream import Stream
from nbaccel._runtime.flight_recorder import Channel
from nbaccel._runtime.topology import name_ranks, naming
from nbaccel._serialization import unpacking
from nbaccel._serialization.packing import ToKernel
from nbaccel._serialization.shared_objects import SharedObjects
from nbaccel._targets import joined, slurm
from nbaccel._worker import failures
from nbaccel.errors import ConfigError

MEGABYTE = 1 << 20


def connect(cache=None):
    """Passes a value over a stream that keeps 10 MiB. Gives the new megabytes that it took."""
    one, other = descriptors.socket_pair()
    near, far = Stream(one, one, 60, room=10 * MEGABYTE), Stream(other, other, 60)
    far.cache = cache

    def send(*values):
        packer = ToKernel(SharedObjects())
        packer.add("value", values)
        payload = packer.finish()
        near.send([payload, payload])
        first, second = far.receive()
        assert first.file is second.file
        arrived, _ = unpacking.in_kernel(first, SharedObjects(), "value")
        for ours, theirs in zip(values, arrived, strict=True):
            assert torch.equal(ours, theirs) if torch.is_tensor(ours) else ours == theirs
        return round(near.transfers.pop().total / MEGABYTE) if near.transfers else 0

    send.close = near.close
    return send


@pytest.fixture
def send():
    yield (send := connect())
    send.close()


@pytest.fixture
def new_agent(tmp_path, monkeypatch):
    """Each call sends to another, on a machine whose disk keeps 10 MiB in `tmp_path`."""

    def send(*values):
        with closing(connect(chunks.disk_cache())) as send:
            return send(*values)

    monkeypatch.setenv("NBACCEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NBACCEL_CACHE_GB", str(10.1 * MEGABYTE / 1e9))
    return send


def megabytes(count):
    return torch.randint(256, (count * MEGABYTE,), dtype=torch.uint8)


def test_a_value_is_not_sent_again_wherever_it_lies_in_a_payload(send):
    tensor, blob = megabytes(3), os.urandom(2 * MEGABYTE)
    assert send(tensor, blob) == 5
    assert send("a longer start", blob, torch.ones(7), tensor) == 0
    assert send("something small") == 0
    assert send(tensor, megabytes(2)) == 2


def test_the_other_end_keeps_only_what_it_has_room_for(send):
    first, second, third, huge = map(megabytes, (4, 4, 4, 11))
    assert [send(each) for each in (first, second, first, third)] == [4, 4, 0, 4]
    assert [send(each) for each in (huge, huge, first, second)] == [11, 11, 0, 4]


@pytest.mark.parametrize(
    "call",
    [
        "lambda: len(texts) + {edit}, ()",
        "lambda rows: {edit}, (Rows(texts),)",
        "functools.partial(lambda rows: {edit}, {{'train': texts}}), ()",
    ],
)
def test_a_long_list_keeps_its_chunks_when_the_function_changes(call, monkeypatch):
    def pack(edit):
        function, args = eval(call.format(edit=edit), vars(notebook))
        payload = calls.pack(function, args, {}, SharedObjects(False), 2).payload
        return {part.digest: part.size for part in chunks.split(payload.file, payload.cuts)}

    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    exec("import functools\nclass Rows(list): pass", vars(notebook))
    notebook.texts = [{"text": f"{n:0100}"} for n in range(20_000)]
    before, after = pack("1"), pack("len('an edit')")
    assert sum(after.values()) > 2 * MEGABYTE
    assert sum(after[digest] for digest in after.keys() - before.keys()) < 10_000


def test_a_later_agent_is_sent_only_what_has_changed_or_is_damaged(new_agent, tmp_path):
    tensor = megabytes(8)
    assert [new_agent(tensor), new_agent("a longer start", tensor)] == [8, 0]
    tensor[0] += 1
    assert new_agent(tensor) == 4
    files = list((tmp_path / "values").iterdir())
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    files[0].write_bytes(bytes(4 * MEGABYTE))
    assert [new_agent(tensor), new_agent(tensor)] == [4, 0]


def test_the_disk_keeps_what_fits_and_was_used_last_for_a_week(new_agent, tmp_path):
    def age(days):
        for path in (tmp_path / "values").iterdir():
            os.utime(path, (0, path.stat().st_mtime - days * 86_400))

    def send(value):
        sent = new_agent(value)
        age(0.01)
        assert sum(path.stat().st_size for path in tmp_path.glob("values/*")) <= 10 * MEGABYTE
        return sent

    first, second, third, huge = map(megabytes, (4, 4, 4, 16))
    assert list(map(send, (first, second, first, third, first, second))) == [4, 4, 0, 4, 0, 4]
    (notes := tmp_path / "values/notes").touch()
    age(7)
    assert list(map(send, (first, second, huge, huge))) == [0, 4, 16, 8] and notes.exists()


def test_a_full_disk_gets_its_room_back_and_the_value_arrives(new_agent, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    new_agent(megabytes(2))
    monkeypatch.setattr(chunks.os, "replace", full)
    assert new_agent(megabytes(5)) == 5 and not list(tmp_path.glob("values/*"))


def test_a_cache_that_others_can_write_to_is_not_used(new_agent, tmp_path, monkeypatch):
    monkeypatch.setenv("NBACCEL_CACHE_DIR", str(tmp_path / "nbaccel"))
    new_agent(value := megabytes(2))
    (tmp_path / "nbaccel/values").chmod(0o777)
    with pytest.raises(ConfigError, match="cannot be used: other users can write"):
        new_agent(value)
    monkeypatch.delenv("NBACCEL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert new_agent(value) == 2
    (tmp_path / "nbaccel/values").chmod(0o700)
    assert new_agent(value) == 0


def test_the_cache_can_be_turned_off_and_a_bad_size_is_refused(new_agent, tmp_path, monkeypatch):
    monkeypatch.setenv("NBACCEL_CACHE_GB", "0")
    assert new_agent(megabytes(2)) == 2 and not list(tmp_path.iterdir())
    for size in ("5G", "-1", "nan"):
        monkeypatch.setenv("NBACCEL_CACHE_GB", size)
        with pytest.raises(ConfigError, match="a number of gigabytes"):
            chunks.disk_cache()


def test_a_cell_ends_only_once_the_agents_have_been_told_to_be_patient():
    """The next cell may hold the GIL, and a message that had not left would stay here."""
    one, other = descriptors.socket_pair()
    near = Stream(one, one, 60)
    group = FarGroup.__new__(FarGroup)
    group.host, group.clock = Machines([Link("gpu1", near)], [[0]]), time.monotonic
    group.plan, group._patience = SimpleNamespace(target=nbaccel.SSH("gpu1")), 900
    with group.in_foreground():
        near.send(bytes(MEGABYTE))  # It fills the socket until the other end reads.
        (reader := threading.Timer(0.2, Stream, (other, other, 60))).start()
    assert near.unsent == 0
    reader.join()
    near.close()


def test_one_bar_names_the_machines_as_the_user_did_though_the_last_is_done_first():
    packer = ToKernel(SharedObjects())
    packer.add("value", torch.rand(2**21))
    payload, pairs = packer.finish(), {name: descriptors.socket_pair() for name in "ba"}
    links = [Link(name, Stream(near, near, 60)) for name, (near, _) in pairs.items()]
    bars, shown = Bars(links), []
    for link in links:
        link.stream.send(bytes(4 * MEGABYTE))  # It fills the socket until the other end reads.
        link.stream.send(payload)
    for _, far in reversed(pairs.values()):
        with closing(Stream(far, far, 60)) as stream:
            stream.receive()
            stream.receive()
            shown += bars.reports()
    assert [(each.description, each.closed) for each in shown] == [
        ("Sending to a", False),
        ("Sending to b and a", True),
    ]
    assert shown[0].key == shown[1].key


def test_a_stream_is_kept_open_by_heartbeats_and_ends_without_them():
    (one, other), (lonely, _mute) = descriptors.socket_pair(), descriptors.socket_pair()
    near, far, unheard = Stream(one, one, 3), Stream(other, other, 3), Stream(lonely, lonely, 4)
    with pytest.raises(EOFError):
        unheard.receive()
    near.send("still here")
    assert (far.receive(), unheard.went_silent) == ("still here", True)
    near.close()
    with pytest.raises(EOFError):
        far.receive()
    assert not far.went_silent


def test_only_a_machine_with_the_secret_is_admitted():
    gathering = joined.Gathering("127.0.0.1", 0, b"secret")
    address = ("127.0.0.1", gathering.port)
    with socket.create_connection(address):  # One that says nothing holds nobody up.
        with pytest.raises(ConnectionError):
            joined.introduce(socket.create_connection(address), b"another", 1)
        ours = joined.introduce(socket.create_connection(address), b"secret", 2)
        [theirs] = gathering.close()
    os.write(ours.fileno(), b"hello")
    assert os.read(theirs.fileno(), 5) == b"hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


@pytest.mark.parametrize("difference", [-1e6, 0, 5e4])
def test_times_are_brought_to_our_clock_and_a_late_message_keeps_its_age(difference):
    clock, now = Clock(), time.monotonic()
    clock.observe(now + difference, now + 0.01)
    clock.observe(now + 1 + difference, now + 6)
    failed = Failed(now + difference, "", "", (), {})
    seen = clock.translate(Snapshot((), time=now + 1 + difference, handling=failed))
    assert (seen.time - now, seen.handling.time - now) == pytest.approx((1, 0), abs=0.02)


@given(st.lists(st.integers(0, 9), min_size=1), st.booleans())
def test_a_groups_members_survive_being_shortened(members, is_p2p):
    channel = Channel("group", tuple(members), is_p2p)
    rebuild, arguments = reducers.FROM_RANKS[Channel](channel)
    assert rebuild(*arguments) == channel


def test_a_large_group_takes_no_more_bytes_than_a_small_one():
    reduced = (reducers.FROM_RANKS[Channel](Channel("0", tuple(range(n)))) for n in (256, 4096))
    assert len({len(pickle.dumps(each)) for each in reduced}) == 1


@pytest.mark.parametrize(
    ("setup", "printed", "complaint"),
    [
        (["A='x y' # it's set", "export A", "test -e /nowhere && A=z"], "x y\n", ""),
        (["false", "export A=1"], "", "This set-up line has failed: false"),
        (['echo "open'], "", "unexpected EOF while looking for matching"),
    ],
)
def test_set_up_lines_end_before_the_agents_command(setup, printed, complaint, tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\necho "$A"')
    python.chmod(0o700)
    line = nbaccel.Slurm(nodes=1, setup=setup, python=python)._start()[-1]
    ended = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
    assert ended.stdout == printed and complaint in ended.stderr


def test_ranks_are_named_with_their_machines():
    with naming({rank: f"gpu{rank // 2}" for rank in range(10)}):
        assert name_ranks([1, 2, 3]) == "rank 1 on gpu0 and ranks 2-3 on gpu1"
        assert name_ranks(range(10)) == "ranks 0-9 on gpu0 and 4 more machines"
    assert name_ranks([1]) == "rank 1"


def test_the_files_that_travel_are_those_that_can_be_imported(tmp_path, monkeypatch):
    wanted = {"tool.py", "pack/__init__.py", "pack/a/b.py", "pack/c.yaml", "src/model.py"}
    left = {".env", "notes.txt", "my-script.py", "data/x.json", "pack/w.pt", "env/bin/a.py"}
    left.add("csv.py")  # Python's own comes first.
    for name in {*wanted, *left, "env/pyvenv.cfg", "env/site.py", "ds.json"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(sys, "path", [os.path.dirname(os.__file__), str(tmp_path)])
    monkeypatch.setattr(code.inventory.take(), "own", {})
    settings = Settings(deepspeed_config={"deepspeed_config_file": str(tmp_path / "ds.json")})
    code.write(there := tmp_path / ".there", before := code.collect(settings))
    assert {name for name in before if (there / name).exists() and name[0] != "."} == wanted
    with open(
        code.with_files_in(there, settings).deepspeed_config["deepspeed_config_file"]
    ) as file:
        assert file.read() == "ds.json"
    (tmp_path / "src/model.py").unlink()
    code.write(there, code.changes(before, code.collect(settings)))
    assert not (there / "src").exists()


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("weights.pt", torch.load),
        ("_C.so", ctypes.CDLL),
        ("_C.so", torch.ops.load_library),
        ("large.json", open),
        ("my data/a.txt", open),
        ("assets/deep/a.txt", os.stat),
    ],
)
def test_a_packages_file_that_has_stayed_is_named(name, use, tmp_path, monkeypatch):
    (path := tmp_path / "pack" / name).parent.mkdir(parents=True)
    path.write_bytes(bytes(MEGABYTE + 1 if "large" in name else 1))
    (tmp_path / "pack/__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(code.inventory.take(), "own", {})
    code.write(there := tmp_path / ".there", code.collect(Settings()))
    monkeypatch.undo()
    headlines = []
    for each in (name, "never-was"):
        with pytest.raises(OSError) as caught:
            use(str(there / "pack" / each))
        headlines.append(failures.report(caught.value).headline)
    assert [f"pack/{name} has stayed on the kernel" in each for each in headlines] == [True, False]
    if name.count("/") == 0:  # It may be a cache that the package fills.
        (there / "pack" / name).write_text("made there")
        assert (there / "pack" / name).read_text() == "made there"


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"python": "3.6"}, "It has Python 3.6, and the kernel has 3."),
        ({"torch": "1.2.0"}, "ssh gpu1 '~/python -m pip install torch==2."),
        ({"tblib": None}, "It has no tblib."),
        ({"nbaccel": None}, "It has no nbaccel."),
        ({"torch": torch.__version__.partition("+")[0] + "+cu999", "tqdm": "1.0"}, None),
    ],
)
def test_a_mismatch_names_what_mends_it(changes, advice):
    ours = versions.ours()
    theirs = {**ours, **changes, "libraries": ours["libraries"] | changes}
    found = versions.obstacles(theirs, versions.Remedy("~/python", ["ssh", "gpu1"]))
    assert [advice in each for each in found] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("SSH([])", "at least one machine"),
        ("SSH('-oProxyCommand=x')", "not a host's name"),
        ("SSH('a b')", "not a host's name"),
        ("SSH(['a', 'a'])", "has a twice"),
        ("SSH(5)", "one line of text"),
        ("SSH('a', ssh_config='/nowhere')", "no such file"),
        ("SSH('a', env=['A=secret'])", r"'A=\.\.\.', which is not a variable's name"),
        ("SSH('a', env={'A': []})", "text or a number"),
        ("SSH('a', link_timeout=0)", "3 seconds or more"),
        ("Slurm(nodes=0)", "whole number"),
        ("Slurm(partition='a\\n#SBATCH --x')", "one line of text"),
        ("Slurm(array='1-3')", "--array cannot be given"),
        ("Slurm(setup=[1])", "lines of bash"),
        ("SageMaker('r', 'ml', output_path='/tmp')", "s3://"),
        ("SageMaker('r', 'ml', instances=2)", "no argument instances"),
        ("notebook_launcher(print, on='gpu1')", "takes a target"),
        ("notebook_launcher(print, num_nodes=2, on=SSH('a'))", "Leave out num_nodes"),
        ("notebook_launcher(print, on=SSH('a', env=['NOT_SET']))", "NOT_SET, which is not set"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(call, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    names = ("SSH", "Slurm", "SageMaker", "notebook_launcher")
    with pytest.raises(ConfigError, match=message):
        eval(call, {name: getattr(nbaccel, name) for name in names})


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({}, 1),
        ({"gpus_per_node": 4}, 4),
        ({"gpus_per_node": "a100:2"}, 2),
        ({"gres": "gpu:v100:3,tmp:100"}, 3),
        ({"gpus": 8}, 4),
    ],
)
def test_each_gpu_of_a_slurm_node_gets_a_rank(options, ranks, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert nbaccel.Slurm(nodes=2, **options)._foresee(None)[0] == ranks


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0:59", 59), ("1:00:00", 3600), ("2-00:01:00", 172_860), ("UNLIMITED", float("inf"))],
)
def test_squeues_durations_are_read(text, seconds):
    assert slurm._seconds(text) == seconds


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "iam_role_name is missing"),
        ("iam_role_name: r\ndistributed_type: MODEL_PARALLEL", "MODEL_PARALLEL"),
        ("iam_role_name: r\nadditional_args: {debugger: 1}", "debugger"),
        ("iam_role_name: r\nsagemaker_inputs_file: nowhere.tsv", "nowhere.tsv cannot be read"),
    ],
)
def test_a_sagemaker_file_that_cannot_be_honoured_is_refused(more, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)  # Nothing may get as far as AWS.
    file = tmp_path / "aws.yaml"
    file.write_text(f"compute_environment: AMAZON_SAGEMAKER\nec2_instance_type: ml\n{more}")
    ended = CliRunner().invoke(main, ["launch", "--config_file", str(file), __file__])
    assert ended.exit_code == 1 and message in ended.output
