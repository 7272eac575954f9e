"""A training script for the launcher to run, and the same training in plain PyTorch."""

import argparse
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, GLOBAL_BATCH = 4, 12


def build(lr, batch_size):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(48, 5), torch.randn(48, 1))
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    return model, optimizer, DataLoader(data, batch_size=batch_size)


def reference(lr):
    model, optimizer, loader = build(lr, GLOBAL_BATCH)
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    return model.state_dict()


def check(path, lr, ranks):
    """Assert that the script's result is that of `ranks` ranks, and equal to one process's."""
    saved = torch.load(path)
    assert saved["ranks"] == ranks
    torch.testing.assert_close(saved["weights"], reference(lr), atol=1e-5, rtol=0)
    return saved


def train(lr, out="result.pt", kill_rank=None):
    from nbaccel import Accelerator

    accelerator = Accelerator()
    batch_size = GLOBAL_BATCH // accelerator.num_processes
    model, optimizer, loader = accelerator.prepare(*build(lr, batch_size))
    done = len(list(Path().glob("epoch*/nbaccel-checkpoint.json"))) if kill_rank is not None else 0
    if done:
        accelerator.load_state(f"epoch{done - 1}")
    is_victim = accelerator.process_index == kill_rank
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    if is_victim and attempt == 1:  # in the middle of a save
        accelerator.register_save_state_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    for epoch in range(done, EPOCHS):
        for step, (x, y) in enumerate(loader):
            if is_victim and (attempt, epoch, step) == (0, 2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            accelerator.backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
        if kill_rank is not None:
            accelerator.save_state(f"epoch{epoch}")
    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        weights = {name: tensor.cpu() for name, tensor in weights.items()}
        facts = {"ranks": accelerator.num_processes, "resumed_at": done}
        torch.save({"weights": weights, "kind": accelerator.distributed_type.value, **facts}, out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--out", default="result.pt")
    parser.add_argument("--kill-rank", type=int)
    train(**vars(parser.parse_args()))
