"""The first cell of most tests' notebooks."""

IMPORTS = """
import os, sys, time, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
import nbaccel
from nbaccel import Accelerator, notebook_launcher

def rank():
    return int(os.environ["RANK"])
"""

# For a kernel that many tests share: `%reset` collects garbage, and would walk all of torch.
WARM_UP = """
import gc, torch
gc.disable()
torch.optim.SGD([torch.ones(1)])
gc.freeze()
gc.enable()
"""

# What is left after a reset belongs to libraries, so the next reset need not walk it either.
RESET = """
%reset -f
__import__("gc").freeze()
"""

TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)

generator = torch.Generator().manual_seed(0)
data = TensorDataset(*(torch.randn(48, width, generator=generator) for width in (4, 1)))

def build(batch_size):
    torch.manual_seed(1)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, DataLoader(data, batch_size=batch_size)

def epoch(model, optimizer, loader, backward=torch.Tensor.backward):
    for x, y in loader:
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()

def in_one_process(batch_size, epochs):
    model, optimizer, loader = build(batch_size)
    for _ in range(epochs):
        epoch(model, optimizer, loader)
    return model

def distance(one, other):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)
"""
