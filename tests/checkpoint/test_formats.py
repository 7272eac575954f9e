"""Checkpoints of earlier versions and of Accelerate, odd modules, and exported weights."""

import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

from nbaccel import Accelerator, CheckpointError, ConfigError, notebook_launcher
from nbaccel._checkpoint import store
from nbaccel.utils import ProjectConfiguration
from tests.checkpoint.support import Box, advance, assert_same, network, prepared
from tests.engine.support import on_ranks, weights

FIXTURES = Path(__file__).parent / "fixtures"


def small_run():
    accelerator, model = Accelerator(), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    accelerator.register_for_checkpointing(box := Box())
    return accelerator, box, *accelerator.prepare(model, optimizer, scheduler, DataLoader(range(4)))


def write_fixture(folder):
    """How the folder of each version was made."""
    accelerator, box, model, optimizer, scheduler, loader = small_run()
    nn.utils.vector_to_parameters(torch.tensor([1.0, 2.0, 3.0]), model.parameters())
    for _ in loader:
        accelerator.backward(model(torch.tensor([2.0, 4.0])).sum())
        optimizer.step()
        scheduler.step()
        box.value = {"best": (0.25, "first")}
        torch.manual_seed(7)
        return accelerator.save_state(folder)
    return None


@pytest.mark.parametrize("version", range(1, store.VERSION + 1))
def test_every_format_version_still_loads(version, tmp_path):
    accelerator, box, model, optimizer, scheduler, loader = small_run()
    accelerator.load_state(shutil.copytree(FIXTURES / f"version-{version}", tmp_path / "copy"))
    assert weights(model).tolist() == [0.0, 0.0, 2.5]
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2.0, 4.0]]
    assert (scheduler.get_last_lr(), box.value) == ([0.25], {"best": (0.25, "first")})
    assert torch.initial_seed() == 7
    assert [batch.item() for batch in loader] == [1, 2, 3]


def test_a_folder_that_accelerate_saved_resumes_as_it_would_there(tmp_path):
    def with_accelerate():
        import accelerate

        accelerator = accelerate.Accelerator(cpu=True)
        parts = prepared(accelerator, steps=3)
        accelerator.register_for_checkpointing(Box("kept"))
        accelerator.save_state(tmp_path)
        advance(accelerator, *parts, 3)
        return weights(parts[0])

    expected = notebook_launcher(with_accelerate, num_processes=1)
    accelerator = Accelerator(cpu=True)
    parts = prepared(accelerator, seed=1)
    accelerator.register_for_checkpointing(box := Box())
    accelerator.load_state(tmp_path)
    advance(accelerator, *parts, 3)
    assert torch.equal(weights(parts[0]), expected)
    assert box.value == "kept"

    def resume_on_two():
        accelerator, draws = Accelerator(cpu=True), []
        prepared(accelerator)
        accelerator.register_for_checkpointing(Box())
        for seed in 7, 7 + accelerator.process_index:
            torch.manual_seed(seed)
            with warnings.catch_warnings(record=True) as told:
                warnings.simplefilter("always")
                accelerator.load_state(tmp_path)
            draws.append((torch.rand(1).item(), ["random states" in str(w.message) for w in told]))
        return draws

    accelerator.load_state(tmp_path)
    saved, own = (
        torch.rand(1, generator=g).item() for g in (None, torch.Generator().manual_seed(8))
    )
    # Ranks that drew alike still do, and one that had its own numbers keeps them.
    assert notebook_launcher(resume_on_two, num_processes=2, results="all") == [
        [(saved, []), (saved, [True])],
        [(saved, []), (own, [])],
    ]

    torch.save({"value": Box()}, tmp_path / "custom_checkpoint_0.pkl")
    with pytest.raises(CheckpointError, match=r"custom_checkpoint_0.pkl holds .*Box as a pickle"):
        accelerator.load_state(tmp_path)
    accelerator.load_state(tmp_path, load_kwargs={"weights_only": False})
    assert isinstance(box.value, Box)


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embedding.weight
        flat = torch.randn(10)
        self.left, self.right = nn.Parameter(flat[:6]), nn.Parameter(flat[4:])
        self.turned = nn.Parameter(torch.randn(2, 3).T)
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.register_buffer("spread", torch.randn(1).expand(3))
        self.register_buffer("empty", torch.empty(0, 2))
        self.register_buffer("turns", torch.randn(2, dtype=torch.complex64))
        self.extra = {"seed": seed}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_any_layout_and_sharing_of_tensors_comes_back_exactly(tmp_path):
    saving, loading = Accelerator(cpu=True), Accelerator(cpu=True)
    saved, loaded = saving.prepare(Odd(0)), loading.prepare(Odd(1))
    loading.load_state(saving.save_state(tmp_path))
    assert_same(loaded.state_dict(), saved.state_dict())
    assert loaded.head.weight is loaded.embedding.weight
    assert loaded.right.data_ptr() == loaded.left[4:].data_ptr()


def test_hooks_may_take_a_model_over_and_be_removed(tmp_path):
    accelerator = Accelerator()
    model = accelerator.prepare(network(0))

    def save(models, states, folder):
        save_file(states.pop(), os.path.join(folder, "mine.safetensors"))

    def load(models, folder):
        models.pop().load_state_dict(load_file(os.path.join(folder, "mine.safetensors")))

    accelerator.register_save_state_pre_hook(save)
    handle = accelerator.register_load_state_pre_hook(load)
    accelerator.save_state(tmp_path)
    nn.init.zeros_(model[0].weight)
    accelerator.load_state(tmp_path)
    assert torch.equal(weights(model).cpu(), weights(network(0)))
    handle.remove()
    with pytest.raises(CheckpointError, match="no state for model 0"):
        accelerator.load_state(tmp_path)


def test_each_rank_gets_its_own_registered_state_back(tmp_path):
    def run():
        accelerator = Accelerator()
        mine = torch.full((300_000,), float(accelerator.process_index))
        accelerator.register_for_checkpointing(box := Box(mine))
        accelerator.save_state(tmp_path)
        box.value = None
        accelerator.load_state(tmp_path)
        return torch.equal(box.value, mine)

    assert on_ranks(2, run) == [True, True]


def test_mistakes_are_named(tmp_path):
    accelerator = Accelerator()
    with pytest.raises(ConfigError, match="needs a folder"):
        accelerator.save_state()
    with pytest.raises(ConfigError, match="nowhere is not a folder"):
        accelerator.load_state(tmp_path / "nowhere")
    with pytest.raises(ConfigError, match="a int, cannot be checkpointed"):
        accelerator.register_for_checkpointing(3)
    for size in "large", 0:
        with pytest.raises(ConfigError, match="max_shard_size"):
            accelerator.save_model(network(), tmp_path, max_shard_size=size)
    project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True)
    with pytest.warns(UserWarning, match="checkpoint_0 and not to .*mine") as caught:
        Accelerator(project_config=project).save_state(tmp_path / "mine")
    assert caught[0].filename == __file__


def test_from_pretrained_opens_what_is_saved_in_each_way(tmp_path):
    def run():
        import transformers

        accelerator = Accelerator(mixed_precision="bf16")
        sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 16, "n_positions": 8}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        model = accelerator.prepare(transformers.GPT2LMHeadModel(config))
        tokens = torch.arange(6)[None]
        accelerator.backward(model(tokens, labels=tokens).loss)
        if accelerator.is_main_process:  # What a larger model left there.
            transformers.GPT2Config(**{**sizes, "n_layer": 2}).save_pretrained(tmp_path / "single")
        accelerator.save_model(model, tmp_path / "single")
        accelerator.save_model(model, tmp_path / "shards", max_shard_size="2KB")
        accelerator.unwrap_model(model).save_pretrained(
            tmp_path / "theirs",
            is_main_process=accelerator.is_main_process,
            save_function=accelerator.save,
        )
        if accelerator.is_main_process:
            assert model.generate(tokens, max_new_tokens=1, pad_token_id=0).shape == (1, 7)
            for name in "single", "shards", "theirs":
                loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
                assert torch.equal(weights(loaded), weights(model))
        accelerator.wait_for_everyone()

    on_ranks(2, run)
    assert (tmp_path / "single/model.safetensors").exists()
    index = json.loads((tmp_path / "shards/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1


def test_save_writes_once_with_the_models_own_keys(tmp_path):
    def run():
        accelerator = Accelerator()
        state = accelerator.get_state_dict(accelerator.prepare(network()))
        accelerator.save(state, tmp_path / f"{accelerator.process_index}.pt")
        accelerator.save(state, tmp_path / "safe", safe_serialization=True)

    on_ranks(2, run)
    assert {path.name for path in tmp_path.iterdir()} == {"0.pt", "safe"}
    for state in torch.load(tmp_path / "0.pt"), load_file(tmp_path / "safe"):
        torch.testing.assert_close(state, network().state_dict(), check_device=False)
