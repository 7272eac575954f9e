"""Real ranks, a small regression problem, and its answer from plain PyTorch in one process."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbaccel import notebook_launcher

any_ranks = pytest.mark.parametrize("ranks", [1, 2, 3])
several_ranks = pytest.mark.parametrize("ranks", [2, 3])


def on_ranks(ranks, function, *args):
    """Each rank's result. One rank is this process, as it is in a kernel."""
    if ranks == 1:
        return [function(*args)]
    return notebook_launcher(function, args, num_processes=ranks, results="all")


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, x, y):
        return mse(self(x), y)


def mse(prediction, target):
    return (prediction - target).square().mean()


def samples(count):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 4, generator=generator), torch.randn(count, 1, generator=generator)


def loader_of(count, batch_size, **options):
    return DataLoader(TensorDataset(*samples(count)), batch_size, **options)


def sgd(model):
    # Unlike Adam, it shows any error in the size of a gradient.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def plain_training(count, batch_size, epochs=2, before_step=None, **options):
    model = Net()
    optimizer, loader = sgd(model), loader_of(count, batch_size, **options)
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            model.loss(x, y).backward()
            if before_step:
                before_step(model)
            optimizer.step()
    return weights(model)


def assert_all_close(results, expected, tolerance=1e-5):
    """Every rank has the very same result, and it is the expected one."""
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
