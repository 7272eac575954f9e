"""What only XLA does, on the real library's CPU plugin, with two replicas in one process."""

import os
import subprocess

import pytest
import torch

from nbaccel import notebook_launcher
from nbaccel._strategies.xla import chips
from tests.strategies import loops, on_xla, support, xla
from tests.support import notebooks

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def survey(xla_kernel):
    return xla.launch(xla_kernel, on_xla.survey)


def test_the_cores_of_a_chip_are_threads_of_one_process(survey):
    assert [each["who"] for each in survey] == [(0, 2, "xla:0"), (1, 2, "xla:1")]
    processes, threads = zip(*(each["where"] for each in survey), strict=True)
    assert (len(set(processes)), len(set(threads))) == (1, 2)


def test_nothing_is_compiled_after_the_first_epoch_or_falls_back_to_the_host(survey):
    counts, fallbacks = survey[0]["compilations"]
    assert counts[0] > 0 and counts == counts[:1] * 3
    assert fallbacks == []


def test_collectives_are_exact_and_a_shuffled_epoch_has_each_sample_once(survey):
    for each in survey:
        assert each["gathered"] == ("xla", [2**40, 2**40 + 1])
        assert each["summed"] == [2**41 + 1]
        assert sorted(each["epoch"]) == list(range(9))


def test_the_devices_generator_is_seeded_and_restored(survey):
    first, second, again, reseeded = survey[0]["draws"]
    assert first == reseeded != second == again
    assert first != survey[1]["draws"][0]


def test_each_chip_of_eight_gets_an_address_of_its_own(xla_kernel):
    xla_kernel.run("from tests.strategies import on_xla")
    for chip, told in enumerate(xla_kernel.value("on_xla.addressing()")):
        assert told["TPU_VISIBLE_CHIPS"] == told["CLOUD_TPU_TASK_ID"] == str(chip)
        assert told["TPU_PROCESS_BOUNDS"] == "2,4,1"
        assert told["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"
        assert len(set(told["TPU_PROCESS_ADDRESSES"].split(","))) == 8


def test_output_bars_and_errors_come_from_the_right_replica(xla_kernel):
    cell = xla_kernel.fail(
        """
        from nbaccel import Accelerator, notebook_launcher, tqdm

        def fail():
            accelerator = Accelerator()
            print("I am", accelerator.process_index)
            for _ in tqdm(range(3), desc="counting"):
                accelerator.wait_for_everyone()
            if accelerator.process_index == 1:
                Accelerator(mixed_precision="fp16")
            accelerator.wait_for_everyone()

        notebook_launcher(fail)
        """
    )
    assert "[rank 1] I am 1" in cell.text and "I am 0" in cell.text and "counting" in cell.text
    assert "rank 1 raised ConfigError: A TPU has no fp16" in cell.error["evalue"]


def test_a_crash_shows_where_the_replica_was_and_not_its_process(xla_kernel):
    cell = xla_kernel.fail(
        """
        import ctypes, nbaccel

        def crash():
            nbaccel.Accelerator().wait_for_everyone()
            ctypes.string_at(0)

        nbaccel.notebook_launcher(crash)
        """
    )
    assert "SIGSEGV" in cell.traceback and ", in crash\n" in cell.traceback


def test_a_count_that_the_tpu_cannot_give_is_refused(xla_kernel):
    cell = xla_kernel.fail("import nbaccel; nbaccel.notebook_launcher(print, num_processes=3)")
    assert "runs on one core or on all 2" in cell.error["evalue"]


def test_cells_run_on_every_core_and_a_missing_collective_is_found(xla_kernel):
    xla_kernel.run("%load_ext nbaccel")
    xla_kernel.run(
        """
        %%distributed
        from tests.strategies import support
        net = accelerator.prepare(support.build(seed=accelerator.process_index))
        mine = (accelerator.process_index, str(net.head.weight.device))
        """
    )
    shown = xla_kernel.run("%%distributed\nprint(mine)").text
    assert "(0, 'xla:0')" in shown and "(1, 'xla:1')" in shown

    xla_kernel.run("%nbaccel pull net")
    xla_kernel.run(
        """
        from tests.strategies import support
        support.assert_ordinary(net, support.build())
        support.assert_same_weights(net.state_dict(), support.build(), tolerance=0)
        """
    )
    stuck = xla_kernel.fail(
        "%%distributed\nif accelerator.is_main_process: accelerator.wait_for_everyone()", seconds=60
    )
    xla_kernel.run("%nbaccel restart")
    waiting = xla_kernel.start("%%distributed\nprint('begun')\nwhile True: pass")
    xla_kernel.follow(waiting, until=lambda cell: "begun" in cell.text)
    xla_kernel.interrupt()
    assert xla_kernel.follow(waiting).error["ename"] == "KeyboardInterrupt"
    xla_kernel.run("%nbaccel stop")
    assert stuck.error["ename"] == "DeadlockError" and "%nbaccel restart" in stuck.traceback


SCRIPT = """
import sys, torch, torch_xla, nbaccel
from tests.strategies import xla

def main(_index=None):
    xla.take_turns_compiling()
    accelerator = nbaccel.Accelerator()
    mine = torch.tensor([accelerator.process_index]).to(accelerator.device)
    accelerator.print(accelerator.distributed_type.value, accelerator.gather(mine).tolist())

if __name__ == "__main__":
    torch_xla.launch(main) if "spawn" in sys.argv else main()
"""


@pytest.mark.parametrize(
    ("line", "strategy"), [("-m nbaccel launch --tpu script.py", ""), ("script.py spawn", "xla")]
)
def test_a_script_runs_on_every_core_under_either_launcher(tmp_path, line, strategy):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, **xla.ENVIRONMENT, "NBACCEL_STRATEGY": strategy}
    command = [xla.python(), *line.split()]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("XLA [0, 1]")) == (0, 1), done.stderr


def test_the_starter_notebook_learns_and_a_kernel_that_takes_the_tpu_is_told(tmp_path):
    kernel = xla.start_kernel(tmp_path, CPU_NUM_DEVICES="1")
    try:
        notebooks.run(kernel, "tpu_starter.ipynb")
        assert kernel.value("type(model) is Net and accuracy > 0.9")
        assert kernel.value("'torch_xla' not in __import__('sys').modules")
        assert kernel.value("Accelerator().device.type") == "xla"
        message = kernel.fail("notebook_launcher(print)").error["evalue"]
        assert "This kernel holds the TPU" in message and "Restart the kernel" in message
    finally:
        kernel.close()


@pytest.mark.tpu
@pytest.mark.skipif(not chips.on_bus().count, reason="needs a TPU")
def test_a_real_tpu_matches_one_process():
    def train():
        torch.set_float32_matmul_precision("highest")
        return loops.Training().run().weights()

    for _ in range(2):  # The second launch needs the chips back.
        weights = notebook_launcher(train, num_processes=1)
        support.assert_same_weights(weights, support.plain_training()[0], tolerance=1e-2)
    ranks = notebook_launcher(lambda: loops.Accelerator().process_index, results="all")
    assert ranks == list(range(chips.on_bus().cores))
