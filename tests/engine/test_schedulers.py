import warnings

import pytest
import torch
from torch.optim import lr_scheduler

from nbaccel import Accelerator
from tests.engine.support import Net, any_ranks, loader_of, on_ranks, sgd

# Several tests step a scheduler with no gradients for its optimizer to apply.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def prepared(build, count=24, **options):
    accelerator, model = Accelerator(**options), Net()
    optimizer = sgd(model)
    return accelerator, *accelerator.prepare(optimizer, build(optimizer), loader_of(count, 2))


def counter(optimizer):
    return lr_scheduler.StepLR(optimizer, 1000)


@any_ranks
def test_how_far_a_scheduler_advances_in_an_epoch(ranks):
    def advance(**options):
        accelerator, optimizer, scheduler, loader = prepared(
            counter, gradient_accumulation_steps=2, **options
        )
        for _ in loader:
            with accelerator.accumulate():
                optimizer.step()
                scheduler.step()
        return scheduler.last_epoch

    def run():
        once, always = (
            {"step_scheduler_once_per_update": True},
            {"step_scheduler_with_optimizer": 0},
        )
        return advance(), advance(**once), advance(**always)

    assert on_ranks(ranks, run) == [(6, 6 // ranks, 12 // ranks)] * ranks


def test_outside_a_loop_it_advances_once_for_each_call():
    def run():
        accelerator, optimizer, scheduler, loader = prepared(counter, gradient_accumulation_steps=4)
        kept = iter(accelerator.prepare(loader_of(8, 1)))
        for _ in range(3):
            next(kept)
            for _ in loader:
                with accelerator.accumulate():
                    optimizer.step()
                break
            scheduler.step()
        return scheduler.last_epoch

    assert on_ranks(2, run) == [3, 3]


def test_an_epoch_ends_with_its_last_batch_even_if_the_iterator_is_kept():
    def run():
        _, optimizer, scheduler, loader = prepared(counter)
        for _ in range(3):
            batches = iter(loader)
            for _ in range(len(loader)):
                next(batches)
                optimizer.step()
            scheduler.step()
        return scheduler.last_epoch

    assert on_ranks(2, run) == [3, 3]


def test_with_no_loader_it_waits_for_each_update():
    def run():
        accelerator, optimizer, scheduler, _ = prepared(counter, gradient_accumulation_steps=2)
        for _ in range(6):
            with accelerator.accumulate():
                optimizer.step()
                scheduler.step()
        return scheduler.last_epoch

    assert on_ranks(2, run) == [3, 3]


def test_a_scheduler_that_is_not_torchs_can_be_prepared_by_name():
    class Own:
        steps = 0

        def step(self):
            self.steps += 1

    accelerator = Accelerator(gradient_accumulation_steps=2)
    scheduler = accelerator.prepare_scheduler(Own())
    for _ in accelerator.prepare(loader_of(4, 1)):
        with accelerator.accumulate():
            scheduler.step()
    assert scheduler.steps == 2


def test_a_plateau_is_judged_by_the_ranks_mean_once_for_each_call():
    metrics = [(5, 5), (4, 7), (3, 1), (4, 1), (0, 6), (1, 1)]

    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)

    def run():
        accelerator, optimizer, scheduler, loader = prepared(plateau)
        rates = []
        for _, pair in zip(loader, metrics, strict=True):
            scheduler.step(torch.tensor(float(pair[accelerator.process_index])))
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    scheduler, expected = plateau(sgd(Net())), []
    for pair in metrics:
        scheduler.step(sum(pair) / 2)
        expected.append(scheduler.optimizer.param_groups[0]["lr"])
    assert on_ranks(2, run) == [expected] * 2


@pytest.mark.parametrize("shape", ["cos", "linear"])
def test_one_cycle_never_runs_off_its_end(shape):
    def cycle(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=3 * 7, anneal_strategy=shape)

    def run():
        _, optimizer, scheduler, loader = prepared(cycle, count=14)
        rates = []
        for _ in range(3):
            for _ in loader:
                optimizer.step()
                scheduler.step()
                rates.append(scheduler.get_last_lr()[0])
        return rates

    rates, *others = on_ranks(3, run)
    assert others == [rates, rates]
    assert len(rates) == 9
    assert min(rates) > 0
    assert rates[-1] < 0.002


def test_nor_does_a_cycle_that_follows_a_warm_up():
    def rate(steps, prepare):
        optimizer, kinds = sgd(Net()), torch.optim.lr_scheduler
        parts = [kinds.ConstantLR(optimizer), kinds.OneCycleLR(optimizer, 0.1, total_steps=5)]
        scheduler = prepare(kinds.SequentialLR(optimizer, parts, [2]))
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return scheduler.get_last_lr()

    assert rate(10, Accelerator().prepare) == rate(2 + 5, lambda plain: plain)


def test_a_call_after_several_updates_is_an_epochs_unless_the_loop_goes_on():
    def advance(is_left):
        _, optimizer, scheduler, loader = prepared(counter)
        for _ in range(3 if is_left else 1):
            held = enumerate(loader, 1)
            for step, _ in held:
                optimizer.step()
                if step % 2 == 0:
                    if is_left:
                        break
                    scheduler.step()
            if is_left:
                scheduler.step()
        return scheduler.last_epoch

    def run():
        warnings.filterwarnings("error", "scheduler.step")
        after_break = advance(is_left=True)
        with pytest.warns(UserWarning, match="now and then.*2 times.*with_optimizer=False"):
            return after_break, advance(is_left=False)

    assert on_ranks(2, run) == [(3, 6)] * 2


def test_epochs_that_a_step_limit_cuts_to_one_update_do_not_put_a_habit_in_doubt():
    def run():
        warnings.filterwarnings("error", "scheduler.step")
        _, optimizer, scheduler, loader = prepared(counter)
        updates = 0
        for _ in range(4):
            for _ in loader:
                optimizer.step()
                scheduler.step()
                if (updates := updates + 1) >= 3:
                    break
        return scheduler.last_epoch

    assert on_ranks(2, run) == [2 * 6] * 2
