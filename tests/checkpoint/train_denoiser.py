"""Trains a small denoiser as diffusers' example scripts do. It is written for Accelerate."""

import argparse
import copy
import os
import shutil

import accelerate
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed
from packaging import version
from torch import nn
from torch.utils.data import DataLoader


class MovingAverage:
    def __init__(self, model):
        self.model, self.updates = copy.deepcopy(model).requires_grad_(False), 0

    @torch.no_grad()
    def step(self, parameters):
        self.updates += 1
        for mean, parameter in zip(self.model.parameters(), parameters, strict=True):
            mean.lerp_(parameter, 1 / (1 + self.updates))


def checkpoints_in(folder):
    names = [name for name in os.listdir(folder) if name.startswith("checkpoint-")]
    return sorted(names, key=lambda name: int(name.split("-")[1]))


def register_hooks(accelerator, ema):
    def save(models, weights, folder):
        if accelerator.is_main_process:
            torch.save([ema.model.state_dict(), ema.updates], os.path.join(folder, "ema.pt"))
            for model in models:
                state = accelerator.unwrap_model(model).state_dict()
                torch.save(state, os.path.join(folder, "denoiser.pt"))
                weights.pop()

    def load(models, folder):
        state, ema.updates = torch.load(os.path.join(folder, "ema.pt"))
        ema.model.load_state_dict(state)
        while models:
            model = accelerator.unwrap_model(models.pop())
            model.load_state_dict(torch.load(os.path.join(folder, "denoiser.pt")))

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def main(args):
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=2,
        project_config=ProjectConfiguration(project_dir=args.output_dir),
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=1),
    )
    set_seed(0)
    os.makedirs(args.output_dir, exist_ok=True)
    model = nn.Sequential(nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 4))
    ema = MovingAverage(model)
    if version.parse(accelerate.__version__) >= version.parse("0.16.0"):
        register_hooks(accelerator, ema)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, 12 * accelerator.num_processes
    )
    loader = DataLoader(torch.randn(48, 2, 4), batch_size=3, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

    updates_per_epoch, global_step = len(loader) // 2, 0
    if earlier := checkpoints_in(args.output_dir):
        accelerator.load_state(os.path.join(args.output_dir, earlier[-1]))
        global_step = int(earlier[-1].split("-")[1])
    first_epoch, done = divmod(global_step, updates_per_epoch)

    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            if epoch == first_epoch and step < 2 * done:
                continue
            with accelerator.accumulate(model):
                image, noise = batch.unbind(1)
                accelerator.backward((model(image + noise) - noise).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                ema.step(model.parameters())
                global_step += 1
                if accelerator.is_main_process and global_step % 2 == 0:
                    for name in checkpoints_in(args.output_dir)[:-1]:
                        shutil.rmtree(os.path.join(args.output_dir, name))
                    accelerator.save_state(
                        os.path.join(args.output_dir, f"checkpoint-{global_step}")
                    )
                if global_step == args.stop_at:
                    return

    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        trained = [accelerator.unwrap_model(model).state_dict(), ema.model.state_dict()]
        torch.save(trained, os.path.join(args.output_dir, "trained.pt"))
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("output_dir")
    parser.add_argument("--stop_at", type=int)
    main(parser.parse_args())
