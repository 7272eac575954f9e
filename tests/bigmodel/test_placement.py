from itertools import combinations_with_replacement, pairwise, product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbaccel import ConfigError, infer_auto_device_map
from nbaccel._bigmodel import budgets
from nbaccel._bigmodel.placement import Block, balance, lineage, place, shorten
from nbaccel.utils.modeling import (
    compute_module_sizes,
    find_tied_parameters,
    get_balanced_memory,
    get_max_memory,
)
from tests.bigmodel.support import Net, empty, gpt2, llama


def blocks_of(sizes):
    return [Block((f"b{n}",), size) for n, size in enumerate(sizes)]


def load(placed, where):
    return sum(block.size for block in placed if placed[block] == where)


some_blocks = st.lists(st.integers(1, 40), min_size=1, max_size=10).map(blocks_of)


@given(some_blocks, st.lists(st.integers(1, 150), max_size=8), st.integers(0, 150))
def test_no_budget_is_exceeded_even_while_offloaded_blocks_run(blocks, gpus, cpu):
    limits = dict(enumerate(gpus)) | {"cpu": cpu}
    sizes = sorted(block.size for block in blocks)
    try:
        placed = place(blocks, limits)
    except ConfigError:
        assert max(gpus or [cpu]) < min(sum(sizes), sum(sizes[-2:]) + sizes[0] * bool(gpus))
        return
    used = [where for where in placed.values() if isinstance(where, int)]
    assert list(placed) == blocks
    assert bool(used) == bool(gpus)
    main = min(used, default="cpu")
    offloaded = sorted(b.size for b in blocks if placed[b] not in (*used, main))
    for where, limit in limits.items():
        assert load(placed, where) + (sum(offloaded[-2:]) if where == main else 0) <= limit


@given(some_blocks, st.integers(2, 4))
def test_balancing_is_as_good_as_any_split_in_order(blocks, count):
    placed = place(blocks, balance(blocks, dict.fromkeys(range(count), 1000)))
    best = min(
        max(sum(b.size for b in blocks[i:j]) for i, j in pairwise((0, *cuts, len(blocks))))
        for cuts in combinations_with_replacement(range(len(blocks) + 1), count - 1)
    )
    assert max(load(placed, gpu) for gpu in range(count)) == best
    assert list(placed.values()) == sorted(placed.values())


@pytest.mark.parametrize(("each", "loads"), [(100, [0, 60, 60]), (50, [20, 50, 50])])
def test_low_zero_gives_the_first_gpu_only_what_is_left_over(each, loads):
    blocks = blocks_of([10] * 12)
    placed = place(blocks, balance(blocks, dict.fromkeys(range(3), each), spare_first=True))
    assert [load(placed, gpu) for gpu in range(3)] == loads


def test_sequential_fills_gpus_then_cpu_then_disk():
    placed = place(blocks_of([10] * 8), {1: 20, 0: 40, "cpu": 30})
    assert list(placed.values()) == [0, 0, 1, 1, "cpu", "cpu", "cpu", "disk"]


def test_buffers_of_offloaded_blocks_count_against_the_device_that_runs_them():
    blocks = [Block((str(n),), 10, pinned=4) for n in range(6)]
    assert list(place(blocks, {"cpu": 45}).values()) == ["cpu"] + ["disk"] * 5


@given(
    st.dictionaries(
        st.sampled_from([".".join(p) for p in product("ab", repeat=3)]), st.integers(0, 1)
    )
)
def test_a_shortened_map_means_the_same(places):
    short = shorten(places)
    for name, where in places.items():
        assert [short[parent] for parent in lineage(name) if parent in short] == [where]


def test_a_model_of_seventy_billion_parameters_is_planned_for_eight_gpus():
    with torch.device("meta"):
        model = llama(hidden_size=8192, intermediate_size=28672, num_hidden_layers=72)
    limits = get_balanced_memory(model, dict.fromkeys(range(8), "80GB"), dtype="bfloat16")
    device_map = infer_auto_device_map(model, limits, dtype="bfloat16")
    layers = [device_map[f"model.layers.{n}"] for n in range(72)]
    assert layers == [n // 9 for n in range(72)]


def test_tied_weights_count_once_and_share_a_place():
    model = empty(gpt2)
    size = sum(p.numel() * 4 for p in model.parameters())
    assert compute_module_sizes(model)[""] == size
    assert compute_module_sizes(model, torch.float16)[""] == size // 2
    assert find_tied_parameters(model) == [["lm_head.weight", "transformer.wte.weight"]]
    assert infer_auto_device_map(model, {0: size, 1: size}) == {"": 0}
    device_map = infer_auto_device_map(model, {0: size - 1, 1: size})
    assert device_map["lm_head"] == device_map["transformer.wte"] == 0
    assert device_map["transformer.ln_f"] == 1


def test_named_classes_are_not_split():
    limits = {0: 35_000, 1: "1MB"}
    assert "blocks.1.down" in infer_auto_device_map(empty(), limits)
    whole = infer_auto_device_map(empty(), limits, ["Residual"])
    assert [whole[f"blocks.{n}"] for n in range(4)] == [0, 1, 1, 1]


def test_a_budget_too_small_names_the_block_and_a_budget_that_works():
    model = empty(Net)
    with pytest.raises(ConfigError, match=r"CPU has 1000 B.*largest is blocks\.0") as error:
        infer_auto_device_map(model, {"cpu": 1000}, ["Residual"])
    needed = int(str(error.value).split("(")[1].split()[0])
    assert "disk" in infer_auto_device_map(model, {"cpu": needed}, ["Residual"]).values()
    with pytest.raises(ConfigError, match="left for the disk"):
        infer_auto_device_map(model, {"cpu": needed, "disk": "1KB"}, ["Residual"])


def test_sizes_are_read_in_each_spelling():
    given = {0: "10GiB", "cuda:1": "500 MB", "2": 7, "cpu": "1.5 gib", "disk": 2e9}
    expected = {0: 10 * 2**30, 1: 500 * 10**6, 2: 7, "cpu": 3 * 2**29, "disk": 2 * 10**9}
    assert get_max_memory(given) == expected


@pytest.mark.parametrize("bad", [{0: "lots"}, {0: -1}, {0: "1,5GB"}, {"gpu": 1}, {-1: 1}, "1GB"])
def test_a_bad_budget_is_refused(bad):
    with pytest.raises(ConfigError, match="max_memory"):
        get_max_memory(bad)


@pytest.mark.parametrize(("free", "budget"), [(10_000, 9000), (1000, 744), (100, 50)])
def test_the_default_budget_follows_the_memory_free_to_this_process(monkeypatch, free, budget):
    monkeypatch.setattr(budgets, "available_memory", lambda: free << 20)
    assert get_max_memory()["cpu"] == budget << 20
