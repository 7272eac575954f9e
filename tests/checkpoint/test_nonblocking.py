"""`save_state(blocking=False)`, with its thread held back until the training has moved on."""

import errno
import subprocess
import sys
import threading

import pytest
import torch

from nbaccel import Accelerator, CheckpointError, ProjectConfiguration, RankError
from nbaccel import FullyShardedDataParallelPlugin as Plugin
from nbaccel._checkpoint import store, tensorfile
from tests.checkpoint.support import advance, assert_same, files_in, prepared, savers
from tests.engine.support import on_ranks


def hold_writes(fail_on=None):
    """In a rank: no file is written until the event is set. Rank `fail_on` has a full disk."""
    gate, plain = threading.Event(), store.write

    def write(*args, **kwargs):
        gate.wait()
        if torch.distributed.get_rank() == fail_on:
            raise OSError(errno.ENOSPC, "No space left on device")
        return plain(*args, **kwargs)

    store.write = write
    return gate


@pytest.mark.parametrize("options", [{}, {"fsdp_plugin": Plugin()}], ids=["ddp", "fsdp"])
def test_it_holds_the_moment_of_the_call_while_the_training_goes_on(tmp_path, options):
    def run():
        accelerator = Accelerator(**options)
        parts, gate = prepared(accelerator, steps=2), hold_writes()
        saving = accelerator.save_state(tmp_path, blocking=False)
        advance(accelerator, *parts, 4)
        first = {k: v.clone() for k, v in accelerator.get_state_dict(parts[0]).items()}
        assert not saving.done() and not store.has_checkpoint(tmp_path)
        accelerator.wait_for_everyone()
        threading.Timer(0.1, gate.set).start()
        accelerator.load_state(tmp_path)
        assert saving.result(0) == tmp_path
        advance(accelerator, *parts, 4)
        assert_same(dict(accelerator.get_state_dict(parts[0])), first)
        return savers(tmp_path)

    assert on_ranks(2, run) == [2, 2]


@pytest.mark.parametrize(("options", "full"), [({}, 0), ({"fsdp_plugin": Plugin()}, 1)])
def test_a_failed_write_is_raised_on_every_rank_and_the_old_one_stays(tmp_path, options, full):
    def run():
        accelerator = Accelerator(**options)
        prepared(accelerator, steps=1)
        accelerator.save_state(tmp_path)
        before = files_in(tmp_path)
        hold_writes(fail_on=full).set()
        with pytest.raises(CheckpointError, match=r"No space left.*intact"):
            accelerator.save_state(tmp_path, blocking=False).result()
        accelerator.save_state(tmp_path, blocking=False)  # An error that was seen is over.
        with pytest.raises(CheckpointError, match="No space left"):
            accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert files_in(tmp_path) == before
        accelerator.save_state(tmp_path, blocking=False)

    with pytest.raises(RankError, match=r"raised CheckpointError.*No space left"):
        on_ranks(2, run)


def test_a_launch_ends_only_with_its_save_also_when_it_fails(tmp_path):
    def run():
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = Accelerator(project_config=project)
        prepared(accelerator, steps=1)
        accelerator.save_state(blocking=False)
        accelerator.is_main_process and accelerator.save_state(blocking=False).result()
        accelerator.wait_for_everyone()
        threading.Timer(0.3, hold_writes().set).start()
        accelerator.save_state(blocking=False)
        raise KeyError("later")

    with pytest.raises(KeyError):
        on_ranks(2, run)
    found = {folder.name: savers(folder) for folder in (tmp_path / "checkpoints").iterdir()}
    assert found == {"checkpoint_1": 1, "checkpoint_2": 2}


SCRIPT = """
import sys, threading, torch, nbaccel
from nbaccel._checkpoint import store, writer

def after_the_end(*args, plain=store.write, **kwargs):
    threading.main_thread().join()
    if "full" in str(args[0]):
        raise OSError(28, "No space left on device")
    return plain(*args, **kwargs)

store.write, writer._FILE_SIZE = after_the_end, 1
accelerator = nbaccel.Accelerator()
accelerator.prepare(torch.nn.Linear(2, 2))
accelerator.save_state(sys.argv[1], blocking=False)
"""


@pytest.mark.integration
@pytest.mark.parametrize(("folder", "status"), [("roomy", 0), ("full", 1)])
def test_a_script_waits_for_it_and_its_status_says_how_it_went(tmp_path, folder, status):
    command = [sys.executable, "-c", SCRIPT, folder]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.returncode == status and ("No space left" in ended.stderr) == bool(status)
    assert store.has_checkpoint(tmp_path / folder) == (not status)


def test_a_snapshot_has_the_same_bits_and_shares_nothing():
    tensors = {
        "odd": torch.tensor([True, False, True]),
        "scalar": torch.tensor(1.5, dtype=torch.float64),
        "strided": torch.randn(4, 6).bfloat16().t()[::2],
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(torch.randn(2)),
    }
    expected = {key: each.detach().clone() for key, each in tensors.items()}
    copies = tensorfile.snapshot(tensors)
    for each in tensors.values():
        each.data.zero_()
    assert_same(copies, expected)
