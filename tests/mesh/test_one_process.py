"""Each dimension, and each pair, gives the results of one plain process."""

import itertools

import pytest
import torch

from nbaccel import notebook_launcher
from tests.mesh import support
from tests.mesh.support import assert_close, build

_NAMES = ("dp_replicate_size", "dp_shard_size", "pp_size", "cp_size", "tp_size")
SINGLES = [{name: 2} for name in _NAMES]
PAIRS = [dict.fromkeys(pair, 2) for pair in itertools.combinations(_NAMES, 2)]
TRIPLE = {"dp_shard_size": 2, "pp_size": 2, "tp_size": 2}
slow = pytest.mark.integration


def through_each_mesh(family, meshes, folder):
    """Each mesh trains from the start, and then goes on from the checkpoint of the one before."""
    results = []
    for number, sizes in enumerate(meshes):
        accelerator = support.on(sizes, family, restore_loader_position=False)
        model = build(family, seed=accelerator.process_index)
        # For `foreach`, DTensor takes long over each new shape on two dimensions.
        is_fused = number % 2 or (len(sizes) > 1 and family != "plain")
        kind = {"fused": True} if is_fused else {"foreach": True}
        model, optimizer = accelerator.prepare(model, support.adam(model, **kind))
        start = support.train(accelerator, model, optimizer, slice(2))
        accelerator.save_state(folder / str(number), blocking=bool(number % 3))
        accelerator.load_state(folder / str(max(number - 1, 0)))
        rest = support.train(accelerator, model, optimizer, slice(2, None))
        with torch.no_grad():
            logits = model(**support.example(support.batches()[0])[0])["logits"]
        lists = {name: start[name] + rest[name] for name in ("losses", "norms")}
        results.append({**lists, "weights": rest["weights"], "logits": logits})
    return results


@pytest.mark.parametrize(
    ("family", "meshes"),
    [
        pytest.param("plain", SINGLES, id="plain-singles"),
        pytest.param("plain", PAIRS, id="plain-pairs", marks=slow),
        *(
            pytest.param(family, meshes, id=f"{family}-{name}", marks=slow)
            for family in ("llama", "gpt_neox")
            for name, meshes in (("singles", SINGLES), ("pairs", PAIRS))
        ),
        pytest.param("plain", [TRIPLE], id="plain-triple", marks=slow),
        # Norms that see only some heads, and a model that adds up two embeddings by itself.
        pytest.param("qwen3", [{"tp_size": 2}], id="qwen3", marks=slow),
        pytest.param("gpt2", [{"pp_size": 2}, {"cp_size": 2}], id="gpt2", marks=slow),
    ],
)
def test_training_and_checkpoints_match_one_process(family, meshes, tmp_path):
    expected = support.plain_training(model := build(family))
    expected["logits"] = model(**support.example(support.batches()[0])[0])["logits"]
    call = through_each_mesh, (family, meshes, tmp_path), 2 ** len(meshes[0])
    for rank in notebook_launcher(*call, results="all"):
        assert_close(
            dict(zip(map(str, meshes), rank, strict=True)),
            dict.fromkeys(map(str, meshes), expected),
        )
