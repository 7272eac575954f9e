"""Small language models, and one loop that trains them on any mesh or in plain PyTorch."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from nbaccel import Accelerator, ParallelismConfig

WORDS, WIDTH = 37, 32
PLAN = {
    "blocks.*.qkv": "colwise",
    "blocks.*.out": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
    "head": "colwise_gather_output",
}
_SIZES = {"vocab_size": WORDS, "hidden_size": WIDTH, "num_hidden_layers": 3}
_SIZES |= {"intermediate_size": 45, "num_attention_heads": 4, "initializer_range": 0.2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 45), nn.Linear(45, WIDTH)

    def heads(self, x):
        return x.unflatten(-1, (-1, 24))

    def forward(self, x):
        q, k, v = self.heads(self.qkv(self.norm(x))).transpose(1, 2).chunk(3, -1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.down(self.up(x).tanh()) + x


class Plain(nn.Module):
    """Its last stage needs the embedding's output too, and its final norm is declared first."""

    def __init__(self, block=Block):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(16, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.words.weight

    def forward(self, input_ids, position_ids):
        x = self.words(input_ids)
        x *= 0.5
        x = first = x + self.places(position_ids)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(self.norm(x + first)) / 4}


def build(family, seed=0, **options):
    torch.manual_seed(seed)
    if family == "plain":
        return Plain()
    from transformers import AutoConfig, AutoModelForCausalLM

    own = {
        "llama": {"num_key_value_heads": 2, "tie_word_embeddings": True, "pad_token_id": 20},
        "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
        "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    }.get(family, {})
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(family, **{**_SIZES, **tokens, **own, **options})
    return AutoModelForCausalLM.from_config(config)


def batches():
    """They change in length and in size. Each is for all data-parallel ranks together."""
    generator = torch.Generator().manual_seed(1)
    shapes = (12, 9), (4, 13), (8, 17), (12, 9)
    return [torch.randint(WORDS, shape, generator=generator) for shape in shapes]


def example(tokens):
    positions = torch.arange(tokens.shape[1] - 1, device=tokens.device)[None]
    return {"input_ids": tokens[:, :-1].clone(), "position_ids": positions}, tokens[:, 1:].clone()


def loss_fn(output, target):
    return functional.cross_entropy(output["logits"].flatten(0, 1), target.flatten())


def adam(model, **options):
    # With a large eps, a gradient of the wrong scale changes the result.
    trained = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW(trained, lr=0.02, eps=0.05, **options)


def plain_training(model, steps=None):
    optimizer, losses, norms = adam(model), [], []
    for tokens in batches()[:steps]:
        inputs, target = example(tokens)
        (loss := loss_fn(model(**inputs), target)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses, "norms": norms, "weights": model.state_dict()}


def on(sizes, family=None, **options):
    plan = PLAN if family == "plain" else None
    return Accelerator(parallelism_config=ParallelismConfig(tp_plan=plan, **sizes), **options)


def train(accelerator, model, optimizer, steps=slice(None)):
    shares = accelerator.parallelism_config.data_parallel_size
    parts = [part for tokens in batches()[steps] for part in tokens.chunk(shares)]
    losses, norms = [], []
    for tokens in accelerator.prepare(DataLoader(parts, batch_size=None)):
        inputs, target = example(tokens)
        with accelerator.maybe_context_parallel([*inputs.values(), target], [1, 1, 1]):
            loss = accelerator.forward_backward(model, inputs, target, loss_fn)
        norms.append(float(accelerator.clip_grad_norm_(model.parameters(), 1.0)))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(accelerator.gather_for_metrics(loss[None]).mean()))
    return {"losses": losses, "norms": norms, "weights": accelerator.get_state_dict(model)}


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False)
