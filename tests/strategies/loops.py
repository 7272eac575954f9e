"""What the ranks run. Nothing here knows which strategy it is under."""

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from nbaccel import Accelerator
from tests.strategies.support import (
    BATCH,
    EPOCHS,
    MAX_NORM,
    TIMED,
    WINDOW,
    Timed,
    adam,
    build,
    dataset,
    decay,
)


def on_host(state):
    return {key: value.detach().cpu().clone() for key, value in state.items()}


class Training:
    def __init__(self, model=None, make=adam, schedule=decay, **options):
        options.setdefault("gradient_accumulation_steps", WINDOW)
        self.accelerator = accelerator = Accelerator(step_scheduler_once_per_update=True, **options)
        # Only rank 0 has the right weights.
        model = build(accelerator.process_index) if model is None else model
        optimizer = make(model)
        mesh = accelerator.parallelism_config
        self.is_pipeline = mesh and mesh.pp_enabled
        shares = mesh.data_parallel_size if mesh else accelerator.num_processes
        loader = DataLoader(dataset(), BATCH // shares)
        self.model, self.optimizer, self.loader, self.scheduler = accelerator.prepare(
            model, optimizer, loader, schedule(optimizer)
        )
        self.norms = []

    def loss(self, words, labels):
        return cross_entropy(self.model(words), labels)

    def batch(self, words, labels, max_norm=MAX_NORM):
        accelerator = self.accelerator
        with accelerator.accumulate(self.model):
            if self.is_pipeline:
                loss = accelerator.forward_backward(self.model, words, labels, cross_entropy)
            else:
                accelerator.backward(loss := self.loss(words, labels))
            if accelerator.sync_gradients and max_norm:
                self.norms.append(accelerator.clip_grad_norm_(self.model.parameters(), max_norm))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return loss

    def run(self, epochs=EPOCHS, **options):
        for _ in range(epochs):
            for batch in self.loader:
                self.batch(*batch, **options)
        return self

    def weights(self):
        return on_host(self.accelerator.get_state_dict(self.model))


def train_and_save(folder, **options):
    training = Training(**options).run(1)
    accelerator = training.accelerator
    accelerator.save_state(folder / "halfway")
    saving = accelerator.save_state(folder / "meanwhile", blocking=False)
    training.run(EPOCHS - 1)
    saving.result()
    accelerator.save_model(training.model, folder / "model")
    training.model.eval()
    seen = []
    with torch.no_grad():
        for words, _ in accelerator.prepare(DataLoader(dataset(23), 4)):
            seen.append(accelerator.gather_for_metrics(training.model(words)).cpu())
    return {
        "type": accelerator.distributed_type.value,
        "norms": [float(norm) for norm in training.norms],
        "weights": training.weights(),
        "predictions": torch.cat(seen),
        "model": training.model,
        "unwrapped": accelerator.unwrap_model(training.model),
        "optimizer": training.optimizer,
    }


def resume(checkpoint, **options):
    training = Training(build(seed=7), **options)
    training.accelerator.load_state(checkpoint)
    return training.run(EPOCHS - 1).weights()


def uneven_steps(**options):
    """Two losses for one update, an update that is given up, weights, and clipping by value."""
    options["gradient_accumulation_steps"] = 1
    training = Training(**options)
    accelerator, model, optimizer = training.accelerator, training.model, training.optimizer
    batches = iter(training.loader)

    def backward(**weight):
        accelerator.forward_backward(model, *next(batches), cross_entropy, **weight)

    backward()
    backward()
    accelerator.clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    backward()
    optimizer.zero_grad()
    accelerator.gradient_accumulation_steps = 2
    for weight in (1, 3):
        with accelerator.accumulate(model):
            backward(weight=weight)
            optimizer.step()
            optimizer.zero_grad()
    return training.weights()


def in_bf16(**options):
    training = Training(mixed_precision="bf16", **options).run()
    words = dataset().tensors[0].to(training.accelerator.device)
    with torch.set_grad_enabled(not training.is_pipeline):
        return {"dtype": training.model(words).dtype, "model": training.model}


def timed_in_bf16(**options):
    accelerator, model = Accelerator(mixed_precision="bf16", **options), build(kind=Timed)
    model, _ = accelerator.prepare(model, adam(model))
    with torch.no_grad():
        return [each(*TIMED) for each in (model, accelerator.unwrap_model(model))]


def everything(folder, plain_checkpoint, **options):
    return {
        **train_and_save(folder, **options),
        "resumed": resume(folder / "halfway", **options),
        "resumed_from_plain": resume(plain_checkpoint, **options),
        "uneven": uneven_steps(**options),
        "bf16": in_bf16(**options),
    }
