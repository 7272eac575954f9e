"""`save_state` under `if accelerator.is_main_process:`, whatever the other ranks do meanwhile."""

import os
import subprocess
import sys
import sysconfig
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbaccel import (
    Accelerator,
    CheckpointError,
    DeadlockError,
    ProjectConfiguration,
    RankError,
    set_seed,
)
from nbaccel import FullyShardedDataParallelPlugin as Plugin
from tests.checkpoint.support import Box, advance, network, prepared, savers, savers_in
from tests.cli.support import free_port, own_settings, shell  # noqa: F401
from tests.engine.support import loader_of, mse, on_ranks, sgd, weights
from tests.support.kernel import wait_until


@pytest.mark.parametrize("debug", ["false", "true"])
def test_the_main_rank_saves_alone_wherever_the_others_have_gone(tmp_path, monkeypatch, debug):
    monkeypatch.setenv("NBACCEL_DEBUG", debug)

    def run():
        accelerator = Accelerator()
        parts, pair = prepared(accelerator, steps=1), dist.new_group([0, 2])
        onward = {
            "second step": lambda: advance(accelerator, *parts, 1),
            "later step": lambda: advance(accelerator, *parts, 1),
            "barrier": accelerator.wait_for_everyone,
            "raw": lambda: dist.all_reduce(torch.ones(1)),
            "raw barrier": dist.barrier,
            "load": lambda: accelerator.load_state(tmp_path / "load"),
            "own group": lambda: accelerator.process_index != 1 and dist.barrier(pair),
            "save by all": lambda: accelerator.save_state(tmp_path / "all"),
            "all there": lambda: accelerator.save_state(tmp_path / "all there"),
            "end": lambda: None,
        }
        warnings.filterwarnings("ignore", ".*one process alone")
        for name, go_on in onward.items():
            if accelerator.is_main_process:
                accelerator.save_state(tmp_path / name)
                accelerator.save_state(tmp_path / name)
            go_on()
        return list(onward), weights(parts[0]).tolist()

    first, *others = on_ranks(3, run)
    assert others == [first] * 2
    assert savers_in(tmp_path) == {**dict.fromkeys(first[0], 1), "all": 3, "all there": 3}


PACKAGED = """
accelerator.is_main_process and accelerator.save_state(root / "first")
accelerator.save_state(root / "second")
"""


def test_a_save_by_all_is_not_mistaken_for_one_by_the_main_rank(tmp_path):
    def run():
        accelerator = Accelerator()
        rank, side = accelerator.process_index, dist.new_group()
        # gloo counts these with its collectives, and differently on each rank.
        for _ in range(9 if rank else 0):
            (dist.send if rank == 1 else dist.recv)(torch.ones(1), 3 - rank)
        dist.monitored_barrier()
        reporter = threading.Thread(target=dist.barrier, args=[side])
        if rank:
            reporter.start()
            time.sleep(0.3 * rank)
            accelerator.save_state(tmp_path / "late")
        else:
            accelerator.save_state(tmp_path / "late")
            reporter.start()
            time.sleep(0.3)
        accelerator.save_state(tmp_path / "main is late")
        reporter.join()
        # An installed package's two calls are told apart as the user's own are.
        package = compile(PACKAGED, os.path.join(sysconfig.get_path("purelib"), "any.py"), "exec")
        exec(package, {"accelerator": accelerator, "root": tmp_path})

    on_ranks(3, run)
    assert savers_in(tmp_path) == {"late": 3, "main is late": 3, "first": 1, "second": 3}


def test_training_resumes_exactly_but_for_the_random_states_of_other_ranks(tmp_path):
    def run(resume):
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        accelerator, model = Accelerator(project_config=project), network().eval()
        model, optimizer, loader = accelerator.prepare(
            model, sgd(model), loader_of(30, 2, shuffle=True)
        )
        set_seed(10 * resume, device_specific=True)
        before = torch.get_rng_state()
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            resume and accelerator.load_state()
        kept = torch.equal(before, torch.get_rng_state())
        for step, (x, y) in enumerate(loader):
            accelerator.backward(mse(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.is_main_process and step < 3 and not resume:
                accelerator.save_state()
        last = resume and accelerator.save_state().name
        return weights(model).tolist(), kept, [str(each.message) for each in told], last

    whole = on_ranks(3, run, False)[0][0]
    assert savers_in(tmp_path / "checkpoints") == {"checkpoint_1": 1, "checkpoint_2": 1}
    results, kept, (told, *silent), last = zip(*on_ranks(3, run, True), strict=True)
    assert (results, kept, last) == ((whole,) * 3, (False, True, True), ("checkpoint_3",) * 3)
    assert "other ranks' random states were not saved" in told[0] and silent == [[], []]
    assert savers_in(tmp_path / "checkpoints") == {"checkpoint_2": 1, "checkpoint_3": 3}


def test_other_ranks_may_come_with_the_main_one_but_not_without_it(tmp_path):
    def run():
        accelerator = Accelerator(gradient_accumulation_steps=2)
        rank = accelerator.process_index
        # With a DDP module of the user's own, nbaccel has yet to make its control group.
        dist.init_process_group("gloo")
        model = DistributedDataParallel(network())
        model, _ = accelerator.prepare(model, sgd(model))
        if rank < 2:  # as `is_local_main_process` gives on two machines
            assert accelerator.save_state(tmp_path / "two") == tmp_path / "two"
            assert savers(tmp_path / "two") == 1
        accelerator.wait_for_everyone()
        if rank == 1:
            with pytest.raises(CheckpointError, match="main process has gone on"):
                accelerator.save_state(tmp_path / "never")
        accelerator.wait_for_everyone()
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(4)).sum())
        if rank == 0:
            with pytest.warns(UserWarning, match="middle of an update"):
                accelerator.save_state(tmp_path / "half")
        warnings.simplefilter("ignore")
        accelerator.load_state(tmp_path / "half")
        assert accelerator.sync_gradients and all(p.grad is None for p in model.parameters())

    on_ranks(3, run)
    assert savers_in(tmp_path) == {"two": 1, "half": 1}


def test_sharded_state_is_refused(tmp_path):
    def run():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        replicated, sharded = Accelerator(), Accelerator(cpu=True, fsdp_plugin=Plugin())
        sharded.prepare(network())
        mesh = init_device_mesh("cpu", (2,))
        replicated.register_for_checkpointing(
            Box(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
        )
        for accelerator in (replicated, sharded) if sharded.is_main_process else ():
            with pytest.raises(CheckpointError, match=r"Every rank must call.*holds a part"):
                accelerator.save_state(tmp_path)
        sharded.wait_for_everyone()

    on_ranks(2, run)
    assert not list(tmp_path.iterdir())


def test_a_crash_does_not_turn_a_save_by_all_into_a_lesser_one(tmp_path):
    def run():
        prepared(accelerator := Accelerator())
        try:
            for step in range(2):
                1 / (step + accelerator.process_index - 2)
                accelerator.save_state(tmp_path / "last")
        finally:
            if accelerator.is_main_process:
                accelerator.save_state(tmp_path / "rescue")

    with pytest.raises(RankError, match="ZeroDivisionError") as raised:
        on_ranks(2, run)
    assert raised.value.rank == 1
    wait_until(lambda: (tmp_path / "rescue" / "nbaccel-checkpoint.json").exists())
    assert savers_in(tmp_path) == {"last": 2, "rescue": 1}


def test_a_wait_that_no_collective_ends_is_a_deadlock_with_a_remedy(tmp_path):
    def run():
        prepared(accelerator := Accelerator())
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        (dist.recv if accelerator.process_index else dist.send)(torch.ones(1), 1 - dist.get_rank())

    with pytest.raises(DeadlockError, match=r"wait_for_everyone\(\)` after it"):
        on_ranks(2, run)


SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from nbaccel import Accelerator

if os.environ["RANK"] == "0" and "TORCHELASTIC_USE_AGENT_STORE" not in os.environ:
    from nbaccel._rendezvous.network import serve
    store = serve("127.0.0.1", int(os.environ["MASTER_PORT"]))
accelerator = Accelerator()
main = accelerator.is_main_process
{start}
model = accelerator.prepare(torch.nn.Linear(1, 1))
main and accelerator.save_state("step")
accelerator.backward(model(torch.ones(1)).sum())
main and accelerator.save_state("group")
dist.new_group()
main or time.sleep({late})
accelerator.save_state("late")
{ending}
"""
# torchrun shares a store that its process has, and its own would listen on every interface.
TORCHRUN = """
import sys
from torch.distributed.run import main
from nbaccel._rendezvous.network import serve
store = serve("127.0.0.1", 0)
main(f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {store.port} train.py".split())
"""
END = "main and accelerator.save_state('end')"
SAVED = {"step": 1, "group": 1, "late": 2, "end": 1}


def start(folder, *arguments, **variables):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = {**os.environ, **loopback, "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)


def outcomes(*processes):
    try:
        return [(process.communicate(timeout=200)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.terminate()


# Rank 1 makes no process group until rank 0 has said what it waits for.
UNSEEN = """
import logging, pathlib
from nbaccel._attendance import rendezvous
logging.basicConfig(filename="log")
rendezvous._WARN_AFTER = 1
main and accelerator.save_state("no group")
while not pathlib.Path("log").read_text():
    time.sleep(0.05)
"""


@pytest.mark.integration
def test_under_torchrun_a_rank_may_come_ten_seconds_late_and_the_wait_is_explained(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(start=UNSEEN, late=10, ending=END))
    assert outcomes(start(tmp_path, "-c", TORCHRUN)) == [("", 0)]
    assert savers_in(tmp_path) == {**SAVED, "no group": 1}
    assert "on rank 0 has waited 1 s for rank 1" in (tmp_path / "log").read_text()


@pytest.mark.integration
def test_under_nbaccel_launch_a_rank_may_end_by_destroying_its_group(shell):  # noqa: F811
    ending = f"{END}\ndist.destroy_process_group()"
    shell.write("train.py", SCRIPT.format(start="", late=2, ending=ending))
    assert shell.run("launch --num_processes 2 train.py") == ""
    assert savers_in(shell.folder) == SAVED


@pytest.mark.integration
@pytest.mark.parametrize("is_killed", [False, True])
def test_with_no_launcher_the_ranks_part_quietly_and_a_death_is_noticed(tmp_path, is_killed):
    ending = f"main or os.kill(os.getpid(), 9)\n{END}" if is_killed else "main or time.sleep(3)"
    (tmp_path / "train.py").write_text(SCRIPT.format(start="", late=0, ending=ending))
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    main, other = outcomes(*(start(tmp_path, "train.py", RANK=rank, **job) for rank in "01"))
    if is_killed:
        assert "Rank 1 failed before save_state()" in main[0]
    else:
        assert (main, other) == (("", 0), ("", 0))
    assert savers_in(tmp_path) == {"step": 1, "group": 1, "late": 2}
