import random
from collections import OrderedDict, UserDict, namedtuple
from collections.abc import MutableMapping
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from nbaccel import Accelerator, ConfigError, DeadlockError, PartialState, RankError
from nbaccel._runtime import devices, slurm
from nbaccel.utils import (
    broadcast,
    broadcast_object_list,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
    send_to_device,
)
from tests.engine.support import any_ranks, on_ranks

Pair = namedtuple("Pair", "first second")
DTYPES = torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.complex64


@dataclass
class Output:
    logits: torch.Tensor
    loss: None = None


def rank():
    return PartialState().process_index


@any_ranks
def test_gather_is_cat_for_any_rows_dtype_and_layout(ranks):
    def run():
        for seed in range(40):
            chance = random.Random(seed)
            torch.manual_seed(seed)
            row, dtype = [chance.randrange(3) for _ in range(seed % 3)], chance.choice(DTYPES)
            parts = [torch.randint(9, (2 * chance.randrange(4), *row)) for _ in range(ranks)]
            parts = [part.to(dtype)[::2] for part in parts]
            torch.testing.assert_close(gather(parts[rank()]), torch.cat(parts), rtol=0, atol=0)

    on_ranks(ranks, run)


@any_ranks
def test_gather_keeps_the_nesting_and_takes_scalars(ranks):
    def run():
        mine = torch.tensor(float(rank()))
        entries = [("pair", Pair(mine, [rank()])), ("output", Output(mine.expand(1, 2)))]
        result = gather(OrderedDict(entries[:: -1 if rank() else 1]))
        everyone = torch.arange(ranks)
        assert type(result) is OrderedDict
        torch.testing.assert_close(result["pair"], Pair(everyone.float(), [everyone]))
        torch.testing.assert_close(result["output"].logits[:, 1], everyone.float())
        nothing_here = torch.tensor([]) if rank() else torch.ones(2, 3, dtype=torch.int64)
        torch.testing.assert_close(gather(nothing_here), torch.ones(2, 3, dtype=torch.int64))
        assert gather(0.5 if rank() else 0).tolist() == [0] + [0.5] * (ranks - 1)

    on_ranks(ranks, run)


@any_ranks
def test_reduce(ranks):
    def run():
        mine = torch.tensor([rank() + 1, 200], dtype=torch.uint8)
        total = ranks * (ranks + 1) // 2
        assert Accelerator().reduce(mine).tolist() == [total, 200 * ranks]
        assert reduce({"a": mine}, scale=2)["a"].tolist() == [2 * total / ranks, 400]
        assert reduce(mine, "max").tolist() == [ranks, 200]
        assert reduce(mine, "min").tolist() == [1, 200]
        assert reduce(mine, "none").tolist() == mine.tolist() == [rank() + 1, 200]
        assert reduce(True, "sum").item() == ranks
        large = torch.tensor(60000, dtype=torch.float16)
        torch.testing.assert_close(reduce(large), large)
        with pytest.raises(ConfigError, match="median"):
            reduce(mine, "median")

    on_ranks(ranks, run)


def test_padding_broadcasts_and_objects():
    def run():
        mine = torch.full((1, rank() + 1), rank())
        assert gather(pad_across_processes(mine, 1, -1)).tolist() == [[0, -1], [1, 1]]
        assert gather(pad_across_processes(mine, -1, 7, True)).tolist() == [[7, 0], [1, 1]]
        target = torch.full((2, 3), float(rank())).T
        assert broadcast([target], from_process=1)[0] is target
        assert target.eq(1).all()
        long = "x" * 100_000 * rank()
        assert broadcast_object_list([long, rank()], 1) == ["x" * 100_000, 1]
        assert gather_object([long] * (rank() + 1)) == ["", "x" * 100_000, "x" * 100_000]
        assert gather_object({"rank": rank()}) == [{"rank": 0}, {"rank": 1}]
        with pytest.raises(ConfigError, match="from_process=2"):
            broadcast(mine, 2)

    on_ranks(2, run)


def test_what_cannot_combine_is_an_error_on_every_rank_and_the_next_call_works():
    shapes = r"rank 0  shape \(2, 3\), torch.float32\n  rank 1  shape \(3, 2\), torch.float32"
    cases = [
        ((torch.ones(2, 3), torch.ones(3, 2)), shapes),
        (([torch.ones(2, 3)], [torch.ones(3, 2)]), rf"(?s)value\[0\].*{shapes}"),
        ((torch.ones(2), torch.ones(2, 1)), r"shape \(2, 1\)"),
        ((torch.ones(2), torch.ones(2).int()), r"(?s)dtypes differ.*float32.*int32"),
        (({"a": torch.ones(1)}, {"b": torch.ones(1)}), r"(?s)nested differently.*'a'.*'b'"),
    ]

    def run():
        for call in gather, reduce, broadcast, Accelerator().gather_for_metrics:
            for values, message in cases:
                with pytest.raises(ConfigError, match=message):
                    call(values[rank()])
        with pytest.raises(TypeError, match="gather_object"):
            gather({"text": "a"})
        with pytest.raises(DeadlockError, match=r"(?s)rank 0  gather\(\).*rank 1  reduce"):
            (gather, reduce)[rank()](1)
        return gather(rank()).tolist()

    assert on_ranks(2, run) == [[0, 1]] * 2


def test_debug_catches_raw_collectives_that_would_pair_up(monkeypatch):
    def run():
        Accelerator()
        dist.all_reduce(torch.ones((2, 3) if rank() else (3, 2)))

    on_ranks(2, run)
    monkeypatch.setenv("NBACCEL_DEBUG", "1")
    with pytest.raises(RankError, match="mismatch between collectives"):
        on_ranks(2, run)


@pytest.mark.parametrize("variable", ["NBACCEL_DEBUG=1", "TORCH_DISTRIBUTED_DEBUG=DETAIL"])
def test_in_debug_mode_a_model_trains_and_a_rank_that_waits_in_a_check_is_seen(
    monkeypatch, variable
):
    def run(steps):
        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        for _ in range(steps[rank()]):
            accelerator.backward(model(torch.full((1,), 2.0 * rank())).sum())
        accelerator.wait_for_everyone()
        return model.weight.grad.item()

    monkeypatch.setenv(*variable.split("="))
    if "TORCH" in variable:  # Or the other tests' fork server would be replaced twice.
        monkeypatch.setenv("NBACCEL_START_METHOD", "spawn")
    assert on_ranks(2, run, (3, 3)) == [3.0, 3.0]
    if "NBACCEL" in variable:
        with pytest.raises(DeadlockError, match="rank 0 took fewer steps"):
            on_ranks(2, run, (2, 3))


def test_send_to_device_reaches_every_tensor_but_the_skipped():
    one = torch.ones(1)
    batch = {"a": Pair(one, "text"), "b": Output(one), "keep": [one]}
    moved = send_to_device(batch, "meta", skip_keys="keep")
    assert (moved["a"].first.is_meta, moved["b"].logits.is_meta) == (True, True)
    assert (moved["a"].second, moved["keep"][0].is_cpu, batch["b"].logits.is_cpu) == ("text", 1, 1)


def test_a_rank_takes_its_own_gpu_or_the_one_that_slurm_shows_it(monkeypatch):
    assert devices.Devices("cuda", (2, 5)).for_rank(1) == torch.device("cuda:5")
    with pytest.raises(ConfigError, match="2 processes need 2 GPUs"):
        devices.Devices("cuda", (0,)).for_rank(1)
    monkeypatch.setattr(slurm, "binds_gpus", lambda: True)
    assert devices.Devices("cuda", (0,)).for_rank(1) == torch.device("cuda:0")


def test_a_dict_whose_keys_are_its_attributes_shows_the_result_in_both():
    class AttrDict(dict):
        def __init__(self, **entries):
            super().__init__(entries)
            self.__dict__ = self

    given = AttrDict(loss=torch.tensor(1.0))
    result = reduce(given, scale=2)
    assert (result["loss"], result.loss, given.loss) == (2, 2, 1)


def test_a_mapping_that_keeps_its_entries_in_a_dict_of_its_own_is_not_changed():
    class Metrics(MutableMapping):
        def __init__(self, **entries):
            self.entries = entries

        def __getitem__(self, key):
            return self.entries[key]

        def __setitem__(self, key, value):
            self.entries[key] = value

        def __delitem__(self, key):
            del self.entries[key]

        def __iter__(self):
            return iter(self.entries)

        def __len__(self):
            return len(self.entries)

    given = Metrics(loss=torch.tensor(1.0))
    result = reduce(given, scale=2)
    assert (type(result), result["loss"], given["loss"]) == (Metrics, 2, 1)


def test_a_mapping_whose_copies_share_their_entries_is_left_as_it_was():
    class Shared(UserDict):
        def __copy__(self):
            (twin := Shared()).data = self.data
            return twin

    given = Shared(loss=torch.tensor(1.0))
    assert (reduce(given, scale=2)["loss"], given["loss"]) == (2, 1)
