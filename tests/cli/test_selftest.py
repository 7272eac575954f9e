"""`nbaccel test`: it passes on a sound machine, and each of its checks can fail."""

from unittest import mock

import pytest

from nbaccel._config import files
from nbaccel._config.settings import Settings
from nbaccel._driver import selftest
from tests.cli.test_commands import invoke


def test_it_passes_on_two_cpu_ranks_with_no_config():
    lines = invoke("test --cpu").splitlines()
    assert [line.split()[:2] for line in lines[:-1]] == [
        ["ok", name] for name in ("launch", "collectives", "sharding", "training")
    ]
    assert "2 ranks on cpu" in lines[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_tests_this_machines_share_of_a_cluster(precision):
    cluster = {"num_processes": 6, "num_machines": 2, "machine_rank": 1, "main_process_ip": "a"}
    files.save(Settings(cpu=True, gradient_accumulation_steps=4, **cluster))
    checks = selftest.run(mixed_precision=precision)
    assert [check for check in checks if not check.passed] == []
    assert checks[0].detail == "3 ranks on cpu"


def test_settings_that_cannot_launch_are_a_failed_check():
    output = invoke("test --gpu_ids 99", status=1)
    assert output.startswith("FAILED  launch  gpu_ids names GPU 99")


def test_each_check_notices_its_own_fault(monkeypatch):
    def break_in_ranks(work, target, replacement):
        sound = getattr(selftest, work)

        def broken():
            with mock.patch(target, replacement):
                return sound()

        monkeypatch.setattr(selftest, work, broken)

    facade = "nbaccel.accelerator.Accelerator"
    break_in_ranks("_communicate", f"{facade}.reduce", lambda self, tensor, how: tensor)
    break_in_ranks("_read_data", f"{facade}.prepare", lambda self, loader: loader)
    wrapper = "torch.nn.parallel.DistributedDataParallel"
    break_in_ranks("_train", f"{wrapper}.forward", lambda self, *inputs: self.module(*inputs))
    checks = selftest.run(cpu=True, mixed_precision="bf16")
    assert [check.passed for check in checks] == [True, False, False, False]
    assert checks[1].detail == "reduce gave [1.0] on rank 0, not [3]"
    assert checks[2].detail == "two ranks were given the same sample"
    assert "differ from one process's" in checks[3].detail
