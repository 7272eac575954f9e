"""A small model with the awkward parts of real ones, and its training in plain PyTorch."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

WORDS, WIDTH = 11, 16
BATCH = 12
"""Over all ranks."""
WINDOW, EPOCHS, MAX_NORM = 2, 2, 0.5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32)
        self.down = nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """It has tied weights, a scalar, a frozen weight, a buffer, and sizes that no N divides."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("offset", torch.randn(WIDTH))
        self.blocks[1].up.bias.requires_grad_(False)

    def forward(self, words):
        x = self.embedding(words) + self.offset
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1)) * self.temperature


class Timed(nn.Module):
    """Takes numbers that 16 bits cannot hold, and gives its input to norms first."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.BatchNorm1d(4), nn.LayerNorm(4), nn.RMSNorm(4)])
        self.linear = nn.Linear(4, 4)

    def forward(self, x, timesteps):
        return self.linear(sum(norm(x) for norm in self.norms)), timesteps.sin()


TIMED = torch.eye(4), torch.tensor([1001.0, 2019.0])


def assert_only_the_layers_rounded(outputs):
    expected = build(kind=Timed)(*TIMED)
    for features, waves in outputs:
        torch.testing.assert_close(features.float(), expected[0], atol=0.05, rtol=0)
        assert torch.equal(waves, expected[1])


def build(seed=0, kind=Net):
    # Ranks may be threads, which share the global generator.
    model, generator = kind(), torch.Generator().manual_seed(seed)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.ndim and tensor.is_floating_point():
            tensor.data.copy_(torch.randn(tensor.shape, generator=generator) * 0.3)
    return model


def dataset(size=5 * BATCH):
    """Five batches, so that an epoch's last window is short."""
    words = torch.randint(WORDS, (size, 4), generator=torch.Generator().manual_seed(1))
    return TensorDataset(words, words.sum(1) % WORDS)


def groups(model):
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]


def adam(model):
    # With a large eps, a gradient of the wrong scale changes the result.
    return torch.optim.AdamW(groups(model), lr=0.02, eps=1e-2)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain_training(epochs=EPOCHS, make=adam, schedule=decay, max_norm=MAX_NORM, model=None):
    """The model, its optimizer and each update's norm, where an update takes a whole window."""
    model = build() if model is None else model
    optimizer, norms = make(model), []
    scheduler = schedule(optimizer)
    for _ in range(epochs):
        for words, labels in DataLoader(dataset(), BATCH * WINDOW):
            optimizer.zero_grad()
            cross_entropy(model(words), labels).backward()
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), max_norm)))
            optimizer.step()
            scheduler.step()
    return model, optimizer, norms


def error(model, trained):
    """How far `model` is from `trained`, as a share of how far that one has come."""
    start, mine, theirs = (
        nn.utils.parameters_to_vector(each.parameters()).detach()
        for each in (build(), model, trained)
    )
    return float(mine.dist(theirs) / start.dist(theirs))


def assert_same_weights(state, model, tolerance=1e-5):
    assert list(state) == list(model.state_dict())
    assert all(type(value) is torch.Tensor and value.is_cpu for value in state.values())
    torch.testing.assert_close(dict(state), dict(model.state_dict()), atol=tolerance, rtol=0)


def assert_ordinary(model, like):
    """Nothing of a strategy is left on `model`."""
    assert list(dict(model.named_parameters())) == list(dict(like.named_parameters()))
    for mine, theirs in zip(model.modules(), like.modules(), strict=True):
        assert type(mine) is type(theirs)
        assert vars(mine).keys() == vars(theirs).keys()
        assert not mine._forward_hooks and not mine._forward_pre_hooks
        assert not mine._load_state_dict_post_hooks and not mine._state_dict_pre_hooks
    for mine, theirs in zip(model.parameters(), like.parameters(), strict=True):
        assert type(mine) is nn.Parameter and mine.is_cpu
        assert all(name.startswith("_dynamo") for name in vars(mine))  # torch's own marks
        assert (mine.requires_grad, mine.dtype) == (theirs.requires_grad, theirs.dtype)
