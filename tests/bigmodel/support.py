"""Small models, and checkpoints of them in each format."""

import json

import torch
from safetensors.torch import save_file
from torch import nn

from nbaccel import init_empty_weights

IDS = torch.arange(24).view(2, 12)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Net(nn.Module):
    """Has a tied weight, a parameter on the root, and buffers both saved and not."""

    def __init__(self, width=32, depth=4):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width))
        self.embed = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(Residual(width) for _ in range(depth))
        self.head = nn.Linear(width, 50, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.rand(width))
        self.register_buffer("order", torch.arange(width).flip(0), persistent=False)

    def forward(self, ids):
        x = (self.embed(ids) * self.scale + self.shift)[..., self.order]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def seeded(build=Net, *args, **kwargs):
    torch.manual_seed(0)
    return build(*args, **kwargs).eval()


def empty(build=Net, *args, **kwargs):
    with init_empty_weights():
        return build(*args, **kwargs).eval()


def save(model_or_state, path):
    state = model_or_state if isinstance(model_or_state, dict) else model_or_state.state_dict()
    if path.suffix == ".safetensors":
        save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path)
    else:
        torch.save(state, path)
    return path


def save_shards(model, folder, suffix=".safetensors", count=3):
    state = model.state_dict()
    files = {name: f"part-{n % count}{suffix}" for n, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, folder / file)
    index = folder / f"model{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    return index


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 2, "vocab_size": 128, "n_positions": 128}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=None, **sizes | options))


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "vocab_size": 128}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=2, **sizes | options))


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    return ResNetForImageClassification(config)
