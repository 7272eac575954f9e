"""What ranks are told of their GPUs, for machines that the tests do not have."""

import pytest
import torch

from nbaccel._config.settings import Settings
from nbaccel._host import gpus, plan
from nbaccel._host.gpus import NvidiaGpu
from nbaccel._rendezvous.store import Address, Meeting
from nbaccel._runtime import groups
from nbaccel._runtime.devices import Devices
from nbaccel.errors import ConfigError

INSTALLED = [
    NvidiaGpu("0", "GPU-0a", "NVIDIA A100-SXM4-40GB"),
    NvidiaGpu("1", "GPU-1b", "NVIDIA GeForce RTX 3090"),
    NvidiaGpu("2", "GPU-2c", "NVIDIA GeForce RTX 4090"),
]
OFF = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, OFF),
        ({"CUDA_VISIBLE_DEVICES": "0, 2"}, OFF),
        ({"CUDA_VISIBLE_DEVICES": "GPU-0,GPU-2"}, OFF),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, {}),
        ({"NCCL_P2P_DISABLE": "0"}, {"NCCL_IB_DISABLE": "1"}),
        ({"NCCL_P2P_LEVEL": "PIX"}, {}),
    ],
)
def test_peer_to_peer_is_off_on_rtx_40_cards_unless_the_user_has_chosen(environment, expected):
    assert gpus.without_peer_to_peer(INSTALLED, environment) == expected


def ranks_on(monkeypatch, kind, count, **settings):
    monkeypatch.setattr(gpus, "visible", lambda: Devices(kind, tuple(range(count))))
    found = plan.for_settings(Settings(**settings))
    meeting = Meeting(Address("127.0.0.1", 1), found.ranks)
    return [(found.devices.for_rank(n), found.variables(n, meeting)) for n in range(found.ranks)]


@pytest.mark.parametrize(
    ("kind", "variable"), [("cuda", "CUDA_VISIBLE_DEVICES"), ("xpu", "ZE_AFFINITY_MASK")]
)
def test_chosen_gpus_are_numbered_from_zero_and_the_others_hidden(monkeypatch, kind, variable):
    monkeypatch.delenv(variable, raising=False)
    for rank, (device, told) in enumerate(ranks_on(monkeypatch, kind, 4, gpu_ids=(3, 1))):
        assert device == torch.device(kind, rank)
        assert (told[variable], told["NBACCEL_GPU_IDS"]) == ("3,1", "")
        assert "NCCL_HOSTID" not in told


def test_ranks_that_share_gpus_take_turns_and_pass_for_different_machines(monkeypatch):
    ranks = ranks_on(monkeypatch, "cuda", 2, num_processes=3, share_gpus=True)
    assert [device.index for device, _ in ranks] == [0, 1, 0]
    assert len({told["NCCL_HOSTID"] for _, told in ranks}) == 3
    for kind, shared in (("cuda", False), ("xpu", True)):
        with pytest.raises(ConfigError, match="3 processes need 3 GPUs"):
            ranks_on(monkeypatch, kind, 2, num_processes=3, share_gpus=shared)


def test_each_vendor_gets_its_own_back_end():
    found = [groups.backend_for(torch.device(kind)) for kind in ("cpu", "cuda", "xpu")]
    assert found == ["gloo", "cpu:gloo,cuda:nccl", "cpu:gloo,xpu:xccl"]
