"""What a mesh does beyond training like one process. Each launch checks several things."""

import random
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

import nbaccel
from nbaccel import Accelerator, ConfigError, ParallelismConfig, notebook_launcher
from nbaccel import FullyShardedDataParallelPlugin as Fsdp
from nbaccel.utils import MegatronLMPlugin, gather_object
from tests.mesh import support
from tests.mesh.support import PLAN, Block, Plain, assert_close, build, example, loss_fn

slow = pytest.mark.integration
TOKENS = support.batches()[0]


def on(**options):
    return Accelerator(parallelism_config=ParallelismConfig(**options))


def gradients_of(accelerator, model, run):
    """What `run(prepared)` leaves, read off a step of SGD."""
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    run(model)
    optimizer.step()
    after = accelerator.get_state_dict(model)
    return {name: before[name] - after[name] for name in before}


def plain_gradients(model):
    return {
        n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()
    }


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index, random.random()


def share_batches_and_dropout():
    accelerator = Accelerator(megatron_lm_plugin=MegatronLMPlugin(tp_degree=2))
    nbaccel.set_seed(0, device_specific=True)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 64), nn.Dropout())
    model._tp_plan = {"0": "colwise", "1": "rowwise"}
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = DataLoader(Noisy(), 2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    noise, seen = [], []
    for indices, values in loader:
        noise += values.tolist()
        seen += accelerator.gather_for_metrics(indices).tolist()
        optimizer.step()
        scheduler.step()
    with pytest.raises(ConfigError, match="use num_replicas=2"):
        accelerator.prepare(DataLoader(Noisy(), sampler=DistributedSampler(Noisy())))
    with accelerator.split_between_processes([1, 2]) as part:
        place = accelerator.data_parallel_rank, accelerator.tensor_parallel_rank, part
    assert accelerator.torch_device_mesh["tp"].get_local_rank() == place[1]
    assert sorted(seen) == list(range(7)) and scheduler.last_epoch == 4
    return place, (noise, (model(torch.ones(4)) == 0).tolist())


def test_a_model_copy_shares_batches_and_dropout_and_counts_once():
    places, drawn = zip(
        *notebook_launcher(share_batches_and_dropout, (), 4, results="all"), strict=True
    )
    assert places == ((0, 0, [1]), (0, 1, [1]), (1, 0, [2]), (1, 1, [2]))
    assert drawn[0] == drawn[1] and drawn[2] == drawn[3]
    assert drawn[0][0] != drawn[2][0] and drawn[0][1] != drawn[2][1]


class CountsHeads(Block):
    def heads(self, x):
        return x.unflatten(-1, (4, -1))


class CountsPositions(Plain):
    def forward(self, input_ids):
        return super().forward(input_ids, torch.arange(input_ids.shape[1]))


class BorrowsWeight(Plain):
    def forward(self, **inputs):
        return super().forward(**inputs)["logits"][..., :32] @ self.places.weight.T


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.blocks = nn.Linear(32, 2), nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.head(self.blocks(x))


@torch.no_grad()
def refuse_what_would_be_wrong():
    inputs, _ = example(TOKENS)
    divided, staged, sequences = on(tp_size=2, tp_plan=PLAN), on(pp_size=2), on(cp_size=2)
    with pytest.raises(ConfigError, match="Between a colwise layer"):
        divided.prepare(Plain(CountsHeads))(**inputs)
    with pytest.raises(ConfigError, match="were given different inputs"):
        divided.prepare(Plain())(**example(TOKENS.chunk(2)[divided.process_index])[0])
    model, tokens = sequences.prepare(CountsPositions()), inputs["input_ids"]
    with sequences.maybe_context_parallel([tokens], [1]):
        with pytest.raises(ConfigError, match="Positions must come in as one of the buffers"):
            model(tokens)
        with pytest.raises(ConfigError, match="Prepare a frozen model in that way too"):
            CountsPositions()(tokens)
        with pytest.raises(ConfigError, match="takes whole samples"):
            sequences.gather_for_metrics(tokens)
    assert torch.equal(tokens, TOKENS[:, :-1])
    with pytest.raises(ConfigError, match="Pad them to 10"):
        sequences.maybe_context_parallel([TOKENS], [1]).__enter__()
    model = staged.prepare(Plain())
    with torch.enable_grad(), pytest.raises(ConfigError, match="forward_backward"):
        model(**inputs)
    with pytest.raises(ConfigError, match="is on another stage"):
        float(sum(parameter.sum() for parameter in model.parameters()))
    with pytest.raises(ConfigError, match="is on a mesh with pp_size=2 already"):
        divided.prepare(model)


def test_what_would_give_other_numbers_is_refused():
    notebook_launcher(refuse_what_would_be_wrong, (), 2)


@pytest.mark.parametrize(
    ("kind", "inputs", "shared", "message"),
    [
        (HeadFirst, {"x": torch.ones(2, 3, 32)}, "head", r"pp_shared_modules=\['head'\]"),
        (BorrowsWeight, example(TOKENS)[0], "places", "places.weight is on another stage"),
    ],
)
@slow
def test_a_module_that_another_stage_uses_is_named_and_can_be_shared(kind, inputs, shared, message):
    def run(model, *names):
        accelerator = on(pp_size=2, pp_shared_modules=names)
        step = inputs, None, lambda output, _: output.square().mean()
        return gradients_of(accelerator, model, lambda m: accelerator.forward_backward(m, *step))

    model = kind()
    with pytest.raises(ConfigError, match=message):
        notebook_launcher(run, (model,), 2)
    found = notebook_launcher(run, (model, shared), 2)
    model(**inputs).square().mean().backward()
    assert_close(found, plain_gradients(model))


class KeepsALoss(nn.Linear):
    def forward(self, x):
        self.penalty = self.keep(self.weight.square().mean())
        return super().forward(x)


def test_a_loss_that_a_block_keeps_for_itself_is_warned_of():
    def run(keep):
        KeepsALoss.keep = staticmethod(keep)
        accelerator = support.on({"pp_size": 2})
        model = accelerator.prepare(nn.Sequential(KeepsALoss(2, 2), KeepsALoss(2, 2)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            accelerator.forward_backward(model, *torch.ones(2, 4, 2), functional.mse_loss)
        return [str(each.message).split()[0] for each in caught]

    found = notebook_launcher(lambda: [run(torch.clone), run(torch.detach)], (), 2)
    assert found == [["0.penalty"], []]


class Residual(nn.Module):
    """It draws dropout, and adds up its blocks' outputs, outside the blocks."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
        self.norm = nn.BatchNorm1d(8)
        for block in self.blocks:
            nn.init.eye_(block.weight)

    def forward(self, x):
        x = functional.dropout(x, training=self.training)
        for block in self.blocks:
            x = x + block(x)
        return x, self.norm(x)


def run_residual():
    accelerator, outputs = on(pp_size=2, pp_split_points=["blocks.1"], num_microbatches=2), []
    model = accelerator.prepare(Residual())

    def note(output, _):
        outputs.append(output[0].detach())
        return output[1].mean()

    for _ in range(2):
        accelerator.forward_backward(model, torch.ones(7, 8), None, note)
    trained = [name for name, p in model.named_parameters() if p.grad is not None]
    stages = gather_object([(trained, outputs)])
    return (model, stages) if accelerator.is_main_process else None


def test_stages_agree_on_what_lies_between_the_blocks_and_one_rank_can_return_the_model():
    model, (first, (trained, outputs)) = notebook_launcher(run_residual, (), 2)
    assert first == (["blocks.0.weight"], []) and "blocks.0.weight" not in trained
    assert [len(output) for output in outputs] == [4, 3, 4, 3]
    assert set(torch.cat(outputs).flatten().tolist()) == {0, 16}
    assert not torch.equal(outputs[0], outputs[2]) and not torch.equal(outputs[0][:3], outputs[1])
    assert model.norm.num_batches_tracked == 4 and type(model.norm.running_mean) is torch.Tensor


def through_many_blocks():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(400)))
    with torch.no_grad():
        return model(torch.ones(3, 2)), on(pp_size=2).prepare(model)(torch.ones(3, 2))


def test_a_stage_of_hundreds_of_blocks_can_tell_the_next_of_them_all():
    assert_close(*notebook_launcher(through_many_blocks, (), 2))


def fill_and_train(folder, sizes):
    accelerator = support.on(sizes, "plain")
    with nbaccel.init_empty_weights():
        model = Plain()
    model.head.weight = model.words.weight
    model, optimizer = accelerator.prepare(model, support.adam(model))
    with pytest.raises(ConfigError, match="still has no values"):
        support.train(accelerator, model, optimizer)
    nbaccel.load_checkpoint_in_model(model, folder / "weights.pt")
    return support.train(accelerator, model, optimizer)


@slow
def test_an_empty_model_is_filled_shard_by_shard(tmp_path):
    torch.save((model := build("plain")).state_dict(), tmp_path / "weights.pt")
    meshes = [{"pp_size": 2, name: 2} for name in ("tp_size", "dp_shard_size")]
    meshes.append({"tp_size": 2, "dp_shard_size": 2})
    found = notebook_launcher(lambda: [fill_and_train(tmp_path, each) for each in meshes], (), 4)
    assert_close(found, [support.plain_training(model)] * 3)


def overflow_on_one_stage():
    accelerator = support.on({"pp_size": 2, "tp_size": 2}, "plain", mixed_precision="fp16")
    model = build("plain")
    model, optimizer = accelerator.prepare(model, support.adam(model))
    skipped = []
    for step in range(5):
        accelerator.forward_backward(model, *example(TOKENS), lambda *x: loss_fn(*x) / 100)
        if step == 3 and accelerator.process_index == 3:
            model.blocks[2].up.weight.grad.to_local().fill_(torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    return skipped, accelerator.scaler.get_scale()


@slow
def test_an_overflow_in_one_part_skips_the_update_everywhere():
    found = notebook_launcher(overflow_on_one_stage, (), 4, results="all")
    assert found == [([False, False, False, True, False], 2**15)] * 4


def train_with(family, sizes, options):
    plan = PLAN if family == "plain" else None
    config = ParallelismConfig(**{"tp_plan": plan, **sizes})
    accelerator, model = Accelerator(parallelism_config=config, **options), build(family)
    return support.train(accelerator, *accelerator.prepare(model, support.adam(model)), slice(2))


@slow
def test_recomputing_compiling_and_torchs_styles_change_nothing():
    recompute = {"fsdp_plugin": Fsdp(activation_checkpointing=True, reshard_after_forward=True)}
    styles = {"blocks.*.up": ColwiseParallel(use_local_output=False)}
    styles["blocks.*.down"] = RowwiseParallel(input_layouts=torch.distributed.tensor.Shard(2))
    ways = [
        ("llama", {"pp_size": 2, "dp_shard_size": 2}, recompute),
        ("llama", {"tp_size": 2, "cp_size": 2}, recompute),
        ("plain", {"pp_size": 2, "cp_size": 2}, recompute),
        ("plain", {"pp_size": 2, "cp_size": 2}, {"dynamo_backend": "eager"}),
        ("plain", {"pp_size": 2, "tp_size": 2, "tp_plan": styles}, {}),
        ("plain", {"pp_size": 2, "tp_size": 2}, {"fsdp_plugin": Fsdp(cpu_offload=True)}),
        ("llama", {"cp_size": 4}, {}),  # more ranks than key heads
    ]
    expected = [support.plain_training(build(family), 2) for family, _, _ in ways]
    assert_close(notebook_launcher(lambda: [train_with(*way) for way in ways], (), 4), expected)


def padded():
    tokens = TOKENS[:4, :8].clone()
    mask = (torch.arange(8) >= torch.tensor([[0], [1], [5], [0]])).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=3, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return get_peft_model(model, config)


def use_transformers_models(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    greedy = {"max_new_tokens": 3, "do_sample": False}

    def usual_loop(model):
        batch = padded()
        with (
            warnings.catch_warnings(),
            accelerator.maybe_context_parallel([*batch.values()], [1] * 3),
        ):
            warnings.simplefilter("error")
            accelerator.backward(loss := model(**batch).loss)
        losses.append(loss.detach())

    for make in (lambda: build("llama"), lambda: with_lora(build("llama"))):
        (loss := (whole := make())(**padded()).loss).backward()
        for accelerator in (on(tp_size=2), on(cp_size=2)):
            losses = []
            assert_close(gradients_of(accelerator, make(), usual_loop), plain_gradients(whole))
            assert_close(losses, [loss])

    whole = build("llama").eval()
    for accelerator in (on(tp_size=2), on(pp_size=2)):
        model = accelerator.prepare(build("llama").eval())
        assert_close(model.generate(TOKENS, **greedy), whole.generate(TOKENS, **greedy))
        nbaccel.set_seed(0, device_specific=True)
        assert_close(
            *accelerator.gather(model.generate(TOKENS, max_new_tokens=3, do_sample=True)[None])
        )
    with torch.no_grad():
        options = {"output_hidden_states": True, **padded()}
        assert_close(dict(model(**options)), dict(whole(**options, use_cache=False)))
    accelerator.save_model(model, folder / "saved")

    accelerator = on(tp_size=2)
    config = DistributedConfig(tp_size=2)
    model = AutoModelForCausalLM.from_pretrained(folder / "qwen3", distributed_config=config)
    with pytest.raises(ConfigError, match=r"ParallelismConfig\(tp_size=2\)"):
        Accelerator().prepare(model)
    model, optimizer = accelerator.prepare(model, support.adam(model))
    return model, support.train(accelerator, model, optimizer)


@slow
def test_transformers_labels_padding_lora_generation_and_its_own_sharding(tmp_path):
    from transformers import AutoModelForCausalLM

    (whole := build("qwen3")).save_pretrained(tmp_path / "qwen3")
    model, found = notebook_launcher(use_transformers_models, (tmp_path,), 2)
    assert_close(found, support.plain_training(whole))
    assert_close(model(TOKENS).logits, whole(TOKENS).logits, 1e-4)
    model.save_pretrained(tmp_path / "again")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(saved.state_dict(), build("llama").state_dict())
