"""Whatever happens to a save, a whole checkpoint is left, and a damaged one is refused."""

import json
import os
import random
import resource
import signal
import sys
import time

import pytest
import torch
from torch import nn

from nbaccel import (
    Accelerator,
    CheckpointError,
    ProjectConfiguration,
    RankDiedError,
    notebook_launcher,
)
from nbaccel._checkpoint import store
from tests.checkpoint.support import Box, files_in, network, prepared
from tests.engine.support import on_ranks, weights


class Versioned:
    """A run all of whose parts hold one number, so that a mix of two saves would show."""

    def __init__(self, number):
        self.accelerator, self.box = Accelerator(), Box(number)
        self.model = self.accelerator.prepare(nn.Linear(300, 300))
        self.noted = number
        nn.init.constant_(self.model.weight, number)
        self.accelerator.register_for_checkpointing(self.box)
        self.accelerator.register_save_state_pre_hook(self.write_note)
        self.accelerator.register_load_state_pre_hook(self.read_note)

    def write_note(self, models, weights, folder):
        if self.accelerator.is_main_process:
            with open(os.path.join(folder, "note"), "w") as file:
                file.write(str(self.noted))

    def read_note(self, models, folder):
        with open(os.path.join(folder, "note")) as file:
            self.noted = int(file.read())

    def save(self, folder):
        self.accelerator.save_state(folder)

    def load(self, folder):
        self.accelerator.load_state(folder)
        (number,) = {self.box.value, self.noted, *self.model.weight.unique().tolist()}
        return number


def on_each_line_of_the_store(action):
    def trace(frame, event, argument):
        if frame.f_code.co_filename != store.__file__:
            return None
        action()
        return trace

    sys.settrace(trace)


def die_at_line(number):
    lines = iter(range(number))
    on_each_line_of_the_store(
        lambda: next(lines, None) is None and os.kill(os.getpid(), signal.SIGKILL)
    )


def test_a_kill_at_any_instant_leaves_the_old_checkpoint_or_the_new(tmp_path):
    def run():
        torch.set_num_threads(1)
        Versioned(0).save(tmp_path)
        lines, began = [], time.perf_counter()
        Versioned(0).save(tmp_path)
        duration = time.perf_counter() - began
        on_each_line_of_the_store(lambda: lines.append(None))
        Versioned(0).save(tmp_path)
        sys.settrace(None)
        chance, latest, outcomes = random.Random(0), 0, set()
        for number in range(1, 61):
            job = Versioned(number)
            line, moment = chance.randrange(len(lines)), chance.random() * duration
            if not (child := os.fork()):
                if number % 3:
                    die_at_line(line)
                else:  # This can strike in the middle of a write.
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.setitimer(signal.ITIMER_REAL, moment)
                try:
                    job.save(tmp_path)
                finally:
                    os._exit(0)
            was_killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
            found = job.load(tmp_path)
            assert found in ((latest, number) if was_killed else (number,))
            outcomes.add((was_killed, found == number))
            latest = found
        job.save(tmp_path)
        return outcomes

    assert notebook_launcher(run, num_processes=1) >= {(True, True), (True, False)}
    assert len(files_in(tmp_path)) == 4


@pytest.mark.parametrize("victim", [0, 1])
def test_so_does_the_death_of_one_rank(tmp_path, victim):
    def run():
        Versioned(1).save(tmp_path)
        job = Versioned(2)
        if job.accelerator.process_index == victim:
            die_at_line(8)
        job.save(tmp_path)

    with pytest.raises(RankDiedError):
        on_ranks(2, run)
    assert Versioned(0).load(tmp_path) == 1


def test_a_disk_that_takes_no_more_is_an_error_on_every_rank_and_costs_nothing(tmp_path):
    def run():
        Versioned(1).save(tmp_path)
        before = files_in(tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        job = Versioned(2)
        with pytest.raises(CheckpointError, match=r"File too large.*before is intact"):
            job.save(tmp_path)
        job.accelerator.wait_for_everyone()
        assert files_in(tmp_path) == before
        return job.load(tmp_path)

    assert on_ranks(2, run) == [1, 1]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize("pattern", ["*.safetensors", "*state.json", "*checkpoint.json", "note"])
def test_a_damaged_file_is_named_before_anything_changes(tmp_path, damage, pattern):
    Versioned(1).save(tmp_path)
    damage(path := next(tmp_path.glob(pattern)))
    job = Versioned(2)
    with pytest.raises(CheckpointError, match=path.name):
        job.load(tmp_path)
    assert (job.box.value, job.noted, job.model.weight.unique().item()) == (2, 2, 2)


def test_a_checkpoint_of_something_else_is_refused_before_anything_changes(tmp_path):
    saving, loading = Accelerator(), Accelerator()
    saving.prepare(network(0), network(0, width=5))
    saving.save_state(tmp_path)
    first, _ = loading.prepare(network(1), network(1))
    with pytest.raises(CheckpointError, match=r"model 1: 0.weight is \[5, 4\] there and \[8, 4\]"):
        loading.load_state(tmp_path)
    assert torch.equal(weights(first), weights(network(1)))


def test_a_later_format_is_refused(tmp_path):
    Versioned(1).save(tmp_path)
    manifest = json.loads((tmp_path / store.MANIFEST).read_text())
    (tmp_path / store.MANIFEST).write_text(json.dumps({**manifest, "version": store.VERSION + 1}))
    with pytest.raises(CheckpointError, match="Upgrade nbaccel"):
        Versioned(2).load(tmp_path)


def test_the_last_few_are_kept_the_latest_is_found_and_other_files_stay(tmp_path):
    def start():
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        accelerator = Accelerator(project_config=project)
        accelerator.register_for_checkpointing(box := Box())
        return accelerator, box

    root = tmp_path / "checkpoints"
    for number in range(11):
        accelerator, box = start()  # Each launch starts counting at 0.
        box.value = number
        folder = accelerator.save_state()
        if number == 3:
            (folder / "notes.txt").write_text("mine")
    assert {path.name for path in root.iterdir()} == {f"checkpoint_{n}" for n in (3, 9, 10)}
    assert files_in(root / "checkpoint_3") == ["notes.txt"]
    accelerator, box = start()
    accelerator.load_state()
    assert box.value == 10


def test_only_files_are_renamed_and_nothing_is_linked(tmp_path):
    def run():
        renamed = []

        def audit(event, arguments):
            assert event not in ("os.link", "os.symlink")
            if event == "os.rename":
                renamed.append(os.path.isfile(arguments[0]))

        sys.addaudithook(audit)
        for number in 1, 2:
            Versioned(number).save(tmp_path)
        return set(renamed)

    assert notebook_launcher(run, num_processes=1) == {True}


def test_ranks_must_name_one_folder(tmp_path):
    def run():
        accelerator = Accelerator()
        prepared(accelerator)
        with pytest.raises(CheckpointError, match="different folders"):
            accelerator.save_state(tmp_path / str(accelerator.process_index))

    on_ranks(2, run)
