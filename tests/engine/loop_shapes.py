"""Training loops as people write them, drawn from a seed, and two ways to run one.

`Alone` is plain PyTorch with the global batch. It is told what nbaccel has to work out: which block
is an epoch's last, whether a scheduler follows updates, and which loader a metric comes from.
"""

import contextlib
import itertools
import queue
import random
import threading
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from nbaccel import Accelerator

EPOCHS = 3


def forever(loader):
    while True:
        yield from loader


def prefetched(batches):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))


def in_a_thread(batches):
    ready = queue.Queue()

    def read():
        for batch in itertools.chain(batches, [None]):
            ready.put(batch)

    threading.Thread(target=read).start()
    while (batch := ready.get()) is not None:
        yield batch


def by_hand(batches, count):
    """The iterator is never asked for more than it has, and so never ends."""
    by_hand.kept = iterator = iter(batches)
    return (next(iterator) for _ in range(count))


WRAPPERS = {
    "plain": lambda batches, count: batches,
    "bar": lambda batches, count: tqdm(batches, disable=True),
    "held bar": lambda batches, count: tqdm(iter(batches), total=count, disable=True),
    "islice": itertools.islice,
    "by hand": by_hand,
    "prefetcher": lambda batches, count: prefetched(batches),
    "thread": lambda batches, count: in_a_thread(batches),
}
READ_AHEAD = ["prefetcher", "thread"]
ORDINARY_WRAPPERS = ["plain", "plain", "bar", "held bar", "islice", "by hand"]


@dataclass(frozen=True)
class Shape:
    seed: int
    sizes: tuple
    """The samples and the batch size of the main, second and evaluation loaders."""
    window: int
    wrapper: str
    second: str | None
    replays: bool
    """Whether the epochs are one `itertools.cycle`."""
    stop: int | None
    pieces: int
    scheduler: str
    peek: str | None
    evaluation: str | None
    evaluation_wrapper: str
    every: int | None
    """Evaluate at every so many steps, or else after each epoch."""
    logs: bool
    is_explicit: bool

    @classmethod
    def draw(cls, seed, ranks):
        choose = random.Random(seed).choice
        batch_sizes = choose([2, 4]), choose([2, 4, 6]), choose([2, 3, 5])
        steps = choose(range(3, 8)), choose(range(1, 9)), choose(range(1, 5))
        sizes = tuple(
            (
                count * size * ranks - choose([0, *range(0, size * ranks, 1 if ranks > 1 else 2)]),
                size,
            )
            for count, size in zip(steps, batch_sizes, strict=True)
        )
        wrappers = [*ORDINARY_WRAPPERS * 3, *READ_AHEAD]
        wrapper, stop = choose(wrappers), choose([None] * 6 + [1, 2, 3, 4, 5])
        seconds = ["zip", "zip in a bar", "zip forever", "zip cycle", "cycle first"]
        seconds += ["next", "chain", "retry"]
        second = choose([None] * 6 + seconds)
        evaluation, around_it = choose([None, "batches", "whole", "break"]), choose(wrappers)
        # A loop that reads ahead and is left early makes the very calls of one that skips its first
        # batches, or gathers more than it should. Nothing can tell.
        stop = None if wrapper in READ_AHEAD else stop
        around_it = "bar" if around_it in READ_AHEAD and evaluation == "break" else around_it
        return cls(
            seed,
            sizes,
            choose([1, 2, 3, 4]),
            wrapper,
            None if wrapper == "thread" else second,
            not (second or stop) and wrapper == "plain" and choose([False, True]),
            stop,
            choose([1, 1, 1, 2]) if ranks > 1 or sizes[0][0] % sizes[0][1] == 0 else 1,
            choose(["inside", "after", "if synced", "each epoch", "each epoch"]),
            choose([None, None, "first", "held", "each epoch"]),
            evaluation,
            around_it,
            choose([None, None, 2, 3]),
            choose([False, True]),
            choose([False, False, False, True]),
        )

    def steps(self, ranks):
        return [-(-count // (size * ranks)) for count, size in self.sizes]

    def length(self, ranks):
        """The steps of an epoch that is not cut short."""
        main, second, _ = self.steps(ranks)
        return min(main, second) if self.second in ("zip", "zip in a bar") else main


class Alone:
    def __init__(self, shape, ranks):
        self.shape, self.ranks, self.sync_gradients = shape, ranks, True
        self.model, self.optimizer, self.scheduler = parts()
        self.loaders = [self.batches(*sizes) for sizes in shape.sizes]
        self.blocks = 0

    def batches(self, count, size):
        """A repeat that pads the last batch is marked by its sign."""
        rows, size = list(range(1, count + 1)), size * self.ranks
        repeats = itertools.islice(itertools.cycle(rows), -count % size if self.ranks > 1 else 0)
        return torch.tensor([*rows, *(-row for row in repeats)]).split(size)

    def pieces(self, batch):
        return batch.view(self.ranks, self.shape.pieces, -1).transpose(0, 1).flatten(1)

    @contextlib.contextmanager
    def accumulate(self, is_last):
        self.blocks = 1 if self.sync_gradients else self.blocks + 1
        self.sync_gradients = is_last or self.blocks == self.shape.window
        yield

    def train(self, loss):
        loss.backward()
        if self.sync_gradients:
            for parameter in self.model.parameters():
                parameter.grad /= self.blocks
            self.optimizer.step()
            self.optimizer.zero_grad()

    def schedule(self, follows_updates):
        for _ in range(self.ranks * self.sync_gradients if follows_updates else 1):
            self.scheduler.step()

    def gather(self, rows, loader):
        return rows[rows > 0].tolist()


class Ours:
    def __init__(self, shape):
        self.shape = shape
        self.accelerator = Accelerator(gradient_accumulation_steps=shape.window, cpu=True)
        loaders = (DataLoader(range(1, count + 1), size) for count, size in shape.sizes)
        prepared = self.accelerator.prepare(*parts(), *loaders)
        self.model, self.optimizer, self.scheduler, *self.loaders = prepared

    @property
    def sync_gradients(self):
        return self.accelerator.sync_gradients

    def pieces(self, batch):
        return batch.chunk(self.shape.pieces)

    def accumulate(self, is_last):
        told = is_last if self.shape.is_explicit else None
        return self.accelerator.accumulate(self.model, last_batch=told)

    def train(self, loss):
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def schedule(self, follows_updates):
        self.scheduler.step()

    def gather(self, rows, loader):
        told = loader if self.shape.is_explicit else None
        return self.accelerator.gather_for_metrics(rows, loader=told).tolist()


def parts():
    model = nn.Linear(1, 1, bias=False, dtype=torch.float64)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


def loss_of(model, *batches):
    inputs = torch.cat(batches).abs().double()[:, None]
    errors = (model(inputs.cos()) - inputs.sin()).square().split(list(map(len, batches)))
    return sum(each.mean() for each in errors)


def retrying(loader):
    iterator = iter(loader)

    def draw():
        nonlocal iterator
        try:
            return next(iterator)
        except StopIteration:
            iterator = iter(loader)
            return next(iterator)

    return draw


def run(shape, world, ranks):
    """What the loop sees, and the weight that it ends with."""
    main, second, check = world.loaders
    seen = {"updates": [], "metrics": [], "rates": []}
    held, length = {}, shape.length(ranks)

    def evaluate():
        held["evaluation"] = batches = WRAPPERS[shape.evaluation_wrapper](check, len(check))
        if shape.evaluation == "batches":
            seen["metrics"] += [world.gather(rows, check) for rows in batches]
            return
        kept = []
        for rows in batches:
            kept.append(rows)
            if shape.evaluation == "break" and len(kept) == 2:
                break
        seen["metrics"].append(world.gather(torch.cat(kept), check))

    def train(step, rows, *others):
        for number, piece in enumerate(world.pieces(rows), 1):
            with world.accumulate(step == length and number == shape.pieces):
                world.train(loss_of(world.model, piece, *others))
                if shape.scheduler == "inside":
                    world.schedule(follows_updates=True)
            if shape.scheduler == "after" or (
                shape.scheduler == "if synced" and world.sync_gradients
            ):
                world.schedule(follows_updates=True)
            seen["updates"].append(world.sync_gradients)
        if shape.logs:
            seen["metrics"].append(world.gather(rows, main))
        if shape.evaluation and shape.every and step % shape.every == 0:
            evaluate()

    if shape.peek in ("first", "held"):
        held["peek"] = iter(check if shape.peek == "held" else main)
        next(held["peek"] if shape.peek == "held" else held.pop("peek"))
    draw = {
        "next": lambda: forever(second).__next__,
        "chain": lambda: itertools.chain.from_iterable(itertools.repeat(second)).__next__,
        "retry": lambda: retrying(second),
    }.get(shape.second, lambda: None)()
    replayed = itertools.cycle(main) if shape.replays else None
    for epoch in range(EPOCHS):
        if shape.peek == "each epoch" and not shape.replays:
            next(iter(main))
        if shape.replays:
            # Only the first pass is a loader's. The others are a list's, which ends no window.
            batches, length = zip(itertools.islice(replayed, len(main))), length * (epoch == 0)
        else:
            batches = WRAPPERS[shape.wrapper](source(shape, main, second), length)
        for step, batch in enumerate(batches, 1):
            train(
                step, *(batch if isinstance(batch, tuple) else [batch]), *([draw()] if draw else [])
            )
            if step == shape.stop:
                break
        if shape.scheduler == "each epoch":
            world.schedule(follows_updates=False)
        seen["rates"].append(world.scheduler.last_epoch)
        if shape.evaluation and not shape.every:
            evaluate()
    by_hand.kept = None
    return {**seen, "weight": round(world.model.weight.item(), 9)}


def source(shape, main, second):
    match shape.second:
        case "zip":
            return zip(main, second, strict=False)
        case "zip in a bar":
            return zip(tqdm(main, disable=True), second, strict=False)
        case "zip forever":
            return zip(main, forever(second), strict=False)
        case "zip cycle":
            return zip(main, itertools.cycle(second), strict=False)
        case "cycle first":
            return (pair[::-1] for pair in zip(itertools.cycle(second), main, strict=False))
    return main
