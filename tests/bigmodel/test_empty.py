import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from nbaccel import init_empty_weights, init_on_device
from tests.bigmodel.support import Net, empty, gpt2


def test_parameters_are_empty_and_buffers_are_real():
    model = empty()
    assert all(p.is_meta and type(p) is nn.Parameter for p in model.parameters())
    assert model.order.tolist() == list(range(31, -1, -1))
    with init_empty_weights(include_buffers=True):
        assert Net().order.is_meta


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other allocators")
def test_layers_of_any_size_leave_no_memory_taken():
    before = psutil.Process().memory_info().data
    with init_empty_weights():
        model = nn.Sequential(
            nn.Linear(500_000, 500_000), *(nn.Linear(2048, 2048) for _ in range(100))
        )
        model.register_buffer("table", torch.empty(1024, 1024).fill_(2))
    assert psutil.Process().memory_info().data - before < 100e6
    assert model.table.mean() == 2


def test_ties_survive_however_they_are_made():
    model, language = empty(), empty(gpt2)
    assert model.head.weight is model.embed.weight
    assert language.lm_head.weight is language.transformer.wte.weight
    with init_empty_weights():
        first, second, shared = nn.Module(), nn.Module(), nn.Parameter(torch.ones(2), False)
        shared.tag = "kept"
        first.weight = second.weight = shared
    assert first.weight is second.weight
    assert (first.weight.is_meta, first.weight.requires_grad) == (True, False)
    assert first.weight.tag == "kept"


def test_it_ends_with_the_block_and_leaves_other_threads_alone():
    with pytest.raises(KeyError), init_empty_weights(), ThreadPoolExecutor() as pool:
        assert not pool.submit(nn.Linear, 2, 2).result().weight.is_meta
        raise KeyError
    assert not nn.Linear(2, 2).weight.is_meta


def test_the_innermost_device_wins(other):
    with init_empty_weights():
        with init_on_device("cpu"):
            assert nn.Linear(2, 2).weight.device.type == "cpu"
        with init_on_device(other):
            assert nn.Linear(2, 2).weight.device == other
        assert nn.Linear(2, 2).weight.is_meta
