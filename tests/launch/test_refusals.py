"""Bad arguments are refused by name, before any rank starts."""

import socket

import pytest
import torch

from nbaccel import ConfigError, RankError, TransferError, notebook_launcher
from nbaccel._host import processes
from nbaccel._runtime import devices
from nbaccel._serialization import packing


def nothing():
    pass


async def coroutine():
    pass


@pytest.fixture
def no_processes(monkeypatch):
    monkeypatch.setattr(processes, "start", lambda *_: pytest.fail("a rank was started"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_processes": 0}, "num_processes"),
        ({"num_processes": -1}, "num_processes"),
        ({"num_processes": 1.5}, "num_processes"),
        ({"num_processes": True}, "num_processes"),
        ({"num_processes": 10_000}, "num_processes"),
        ({"args": "abc"}, "args must be a tuple"),
        ({"args": (1,)}, "do not fit nothing"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"function": None}, r"not `notebook_launcher\(train\(...\)\)`"),
        ({"function": coroutine}, "async"),
        ({"mixed_precision": "fp61"}, "fp16"),
        ({"results": "every"}, "results"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"use_port": 70_000}, "port"),
        ({"node_rank": 1}, "numbered from 0"),
        ({"rdzv_backend": "etcd"}, "rdzv_backend"),
        ({"rdzv_conf": {"timeuot": 3}}, "Did you mean 'timeout'"),
    ],
)
def test_a_bad_argument_is_named(no_processes, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        notebook_launcher(**{"function": nothing, **arguments})


def test_a_busy_port_is_refused(no_processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port}: Address already in use"):
            notebook_launcher(nothing, use_port=str(port))


def test_more_ranks_than_gpus_are_refused(no_processes, monkeypatch):
    monkeypatch.setattr(devices, "detect", lambda: devices.Devices("cuda", (0, 1)))
    with pytest.raises(ConfigError, match="3 processes need 3 GPUs, but only 2"):
        notebook_launcher(nothing, num_processes=3)


def test_a_payload_larger_than_free_memory_is_refused(no_processes, monkeypatch):
    monkeypatch.setattr(packing, "available_memory", lambda: 1 << 26)
    with pytest.raises(TransferError, match="not enough memory to send"):
        notebook_launcher(len, (torch.empty(1 << 26),))


def test_a_launch_inside_a_rank_is_refused():
    with pytest.raises(RankError, match="inside a rank"):
        notebook_launcher(lambda: notebook_launcher(nothing))
