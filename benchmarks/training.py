"""What the engine costs beside plain DDP. The rivals take turns on the same two ranks."""

from functools import partial
from typing import Any

from benchmarks.measuring import kernel, report, take_turns

_COMMON = """
import accelerate, nbaccel

def in_turns(rivals, rounds, before=lambda: None):
    samples = {name: [] for name in rivals}
    for number in range(rounds + 1):
        for name in sorted(rivals, reverse=bool(number % 2)):
            before()
            dist.barrier()
            start = now()
            rivals[name]()
            dist.barrier()
            samples[name] += [now() - start] * bool(number)
    return samples

def set_ups(build, data, batch_size):
    "For each rival: its model, optimizer, loader, backward, and what it does with a batch."
    ours = nbaccel.Accelerator()
    ours.wait_for_everyone()
    def parts():
        torch.manual_seed(0)
        model = build().to(ours.device)
        return model, torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer = parts()
    # The same batches as the other two give this rank.
    rows = torch.arange(len(data)).view(-1, 2, batch_size)[:, dist.get_rank()].flatten().tolist()
    loader = DataLoader(data, batch_size, sampler=rows, pin_memory=ON_GPUS)
    move = lambda batch: [each.to(ours.device, non_blocking=True) for each in batch]
    ddp = DistributedDataParallel(model)
    found = {"plain DDP": (ddp, optimizer, loader, torch.Tensor.backward, move)}
    for name, accelerator in (("Accelerate", accelerate.Accelerator()), ("nbaccel", ours)):
        prepared = accelerator.prepare(*parts(), DataLoader(data, batch_size))
        found[name] = (*prepared, accelerator.backward, lambda batch: batch)
    return ours, found

def train(model, optimizer, loader, backward, move, log=lambda loss: None):
    for batch in loader:
        x, y = move(batch)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        backward(loss)
        optimizer.step()
        log(loss)

def require_same_weights(found):
    for ours, plain in zip(*(found[name][0].parameters() for name in ("nbaccel", "plain DDP"))):
        torch.testing.assert_close(ours, plain, rtol=0, atol=1e-6)
"""

_EPOCH = """
data = TensorDataset(torch.randn(8192, 64), torch.randn(8192, 10))
def measure():
    build = lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    _, found = set_ups(build, data, 64)
    rivals = {name: lambda parts=parts: train(*parts) for name, parts in found.items()}
    samples = in_turns(rivals, ROUNDS)
    require_same_weights(found)
    return samples
"""

_TRANSFORMER = """
data = TensorDataset(*torch.randn(2, 160, 64, 128))
def measure():
    layer = lambda: nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    ours, found = set_ups(lambda: nn.Sequential(layer(), layer()), data, 8)
    rivals = {name: lambda parts=parts: train(*parts) for name, parts in found.items()}
    model, optimizer, loader, *rest = found["nbaccel"]
    log = lambda loss: ours.log({"loss": loss})
    bar = lambda: nbaccel.tqdm(loader, leave=False)
    rivals["nbaccel"] = lambda: train(model, optimizer, bar(), *rest, log)
    samples = in_turns(rivals, ROUNDS)
    require_same_weights(found)
    return {name: [seconds / len(loader) for seconds in each] for name, each in samples.items()}
"""

_CHECKPOINT = """
import shutil
def prepared(accelerator):
    "With Adam's two moments, 1 GiB."
    model = nn.Sequential(*(nn.Linear(2048, 2080) for _ in range(21)))
    return accelerator.prepare(model, torch.optim.Adam(model.parameters()))

def resume(name):
    nbaccel.Accelerator().wait_for_everyone()
    accelerator = (nbaccel if name == "nbaccel" else accelerate).Accelerator()
    _kept = prepared(accelerator)
    dist.barrier()
    start = now()
    accelerator.load_state(name)
    dist.barrier()
    return now() - start

def measure():
    ours, accelerators = nbaccel.Accelerator(), {}
    ours.wait_for_everyone()
    for name, accelerator in (("Accelerate", accelerate.Accelerator()), ("nbaccel", ours)):
        model, optimizer = prepared(accelerator)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        accelerators[name] = accelerator
    saves = {name: lambda a=a, name=name: a.save_state(name) for name, a in accelerators.items()}
    synced = {**saves, "Accelerate, then `sync`": lambda: (saves["Accelerate"](), os.sync())}
    pending = []
    synced["nbaccel, blocking=False"] = lambda: pending.append(
        ours.save_state("nbaccel", blocking=False)
    )
    def settle():
        pending and pending.pop().result()
        os.sync()
    loads = {name: lambda a=a, name=name: a.load_state(name) for name, a in accelerators.items()}
    def remove():
        for name in accelerators if ours.is_main_process else ():
            shutil.rmtree(name, ignore_errors=True)
        os.sync()
    return in_turns(saves, 5, remove), in_turns(synced, 5, settle), in_turns(loads, 9, settle)
"""


def _measure(code: str, rounds: int = 60) -> Any:
    with kernel(f"{_COMMON}{code}\nROUNDS = {rounds}") as running:
        running.run("found = nbaccel.notebook_launcher(measure, (), 2)", seconds=1200)
        return running.value("found")


def epoch(rounds: int = 60) -> None:
    report("An epoch of a small MLP on a `TensorDataset`", _measure(_EPOCH, rounds))


def transformer(rounds: int = 60) -> None:
    title = "A step of a small transformer, nbaccel with a bar and a chart"
    report(title, _measure(_TRANSFORMER, rounds))


def short() -> None:
    """What `make gpu` has time for."""
    epoch(9)
    transformer(9)


def checkpoint() -> None:
    with kernel(_COMMON + _CHECKPOINT) as running:
        running.run("found = nbaccel.notebook_launcher(measure, (), 2)", seconds=1200)
        new, over, loads = running.value("found")
        launch = "nbaccel.notebook_launcher(resume, ({!r},), 2)".format
        resumes = take_turns({name: partial(running.value, launch(name)) for name in loads}, 9)
    report("`save_state` of 1 GiB, into a new folder", new)
    report("`save_state` of 1 GiB, over a checkpoint", over)
    report("`load_state` of 1 GiB in new ranks, as when a run is resumed", resumes)
    report("`load_state` of 1 GiB again and again in the same ranks", loads)
