import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from nbaccel import Accelerator, ConfigError, LocalSGD
from nbaccel._runtime import recovery
from nbaccel.utils import DataLoaderConfiguration, GradientAccumulationPlugin
from tests.engine.support import (
    Net,
    any_ranks,
    assert_all_close,
    gradients,
    loader_of,
    mse,
    on_ranks,
    plain_training,
    samples,
    several_ranks,
    sgd,
    weights,
)


def prepared(loader=None, **options):
    accelerator, model = Accelerator(**options), Net()
    return accelerator, *accelerator.prepare(model, sgd(model), loader)


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return zip(*samples(self.count), strict=True)


@any_ranks
def test_ranks_give_the_weights_of_one_process_with_their_global_batch(ranks):
    def train(split):
        loader = loader_of(48, 12 if split else 12 // ranks, shuffle=True)
        accelerator, model, optimizer, loader = prepared(loader, split_batches=split)
        for _ in range(2):
            for x, y in loader:
                for parameter in model.parameters():
                    parameter.grad = None
                accelerator.backward(mse(model(x), y))
                optimizer.step()
        return weights(model)

    expected = plain_training(48, 12, shuffle=True)
    assert_all_close(on_ranks(ranks, lambda: [train(False), train(True)]), [expected] * 2)


@any_ranks
def test_a_window_is_one_batch_wherever_gradients_are_cleared_and_however_short(ranks):
    def train(clear, loader):
        accelerator, model, optimizer, loader = prepared(loader, gradient_accumulation_steps=3)
        for _ in range(2):
            for x, y in loader:
                if clear == "before":
                    optimizer.zero_grad()
                with accelerator.accumulate(model):
                    if clear == "top":
                        optimizer.zero_grad(set_to_none=False)
                    accelerator.backward(mse(model(x), y))
                    if clear != "guarded" or accelerator.sync_gradients:
                        optimizer.step()
                    if clear in ("bottom", "guarded"):
                        optimizer.zero_grad()
        return weights(model)

    def every_way():
        loaders = loader_of(48, 6 // ranks), DataLoader(Stream(48), 6 // ranks)
        return [train(c, each) for c in ("before", "top", "bottom", "guarded") for each in loaders]

    # Eight batches of six make windows of 18, 18 and 12 samples.
    assert_all_close(on_ranks(ranks, every_way), [plain_training(48, 18)] * 8)


@any_ranks
@pytest.mark.parametrize("steps", [1, 3])
def test_weighted_losses_give_the_gradient_of_one_large_batch(ranks, steps):
    counts = [5, 0, 9, 1, 7, 2, 3, 11, 4][: ranks * steps]
    x, y = samples(sum(counts))

    def gradient(as_weight):
        accelerator, model, _, _ = prepared(gradient_accumulation_steps=steps)
        mine = list(zip(x.split(counts), y.split(counts), strict=True))
        for inputs, targets in mine[accelerator.process_index :: ranks]:
            with accelerator.accumulate(model):
                loss = (model(inputs) - targets).square().sum() / max(len(inputs), 1)
                accelerator.backward(loss, weight=as_weight(len(inputs)))
        return gradients(model)

    model = Net()
    model.loss(x, y).backward()
    results = on_ranks(ranks, lambda: [gradient(int), gradient(torch.tensor)])
    assert_all_close(results, [gradients(model)] * 2)


def test_weights_are_checked():
    accelerator, model, _, _ = prepared(gradient_accumulation_steps=2)
    for weight in (-1, float("nan"), torch.ones(2)):
        with pytest.raises(ConfigError, match="one count"):
            accelerator.backward(model.loss(*samples(2)), weight=weight)
    with accelerator.accumulate(model):
        accelerator.backward(model.loss(*samples(2)), weight=2)
    with pytest.raises(ConfigError, match="every backward"), accelerator.accumulate(model):
        accelerator.backward(model.loss(*samples(2)))


@any_ranks
def test_clipping_acts_on_the_whole_update_even_if_called_at_every_batch(ranks):
    def train(by):
        loader = loader_of(48, 6 // ranks)
        accelerator, model, optimizer, loader = prepared(loader, gradient_accumulation_steps=2)
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(x), y))
                getattr(accelerator, by)(model.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)

    def plain(by):
        clip = getattr(nn.utils, by)
        return plain_training(48, 12, 1, lambda model: clip(model.parameters(), 0.05))

    ways = "clip_grad_norm_", "clip_grad_value_"
    assert_all_close(on_ranks(ranks, lambda: [*map(train, ways)]), [*map(plain, ways)])


def test_no_sync_keeps_gradients_on_their_rank_until_the_next_pass():
    x, y = samples(8)

    def run():
        accelerator, model, _, _ = prepared()
        mine = slice(accelerator.process_index, None, 2)
        with accelerator.no_sync(model):
            accelerator.backward(model.loss(x[mine], y[mine]))
        local = gradients(model).clone()
        accelerator.backward(model.loss(x[mine], y[mine]))
        return local, gradients(model)

    def plain(rows):
        model = Net()
        model.loss(x[rows], y[rows]).backward()
        return gradients(model)

    for rank, (local, total) in enumerate(on_ranks(2, run)):
        torch.testing.assert_close(local, plain(slice(rank, None, 2)))
        torch.testing.assert_close(total, 2 * plain(slice(None)))


def syncs(accelerator, loader, inside=lambda step: None):
    flags = []
    for step, _ in enumerate(loader):
        if inside(step) == "break":
            break
        with accelerator.accumulate():
            flags.append(accelerator.sync_gradients)
    return flags


def test_windows_survive_inner_loops_and_early_exits():
    accelerator = Accelerator(gradient_accumulation_steps=3)
    train, check = accelerator.prepare(loader_of(8, 1), loader_of(2, 1))
    usual = [False, False, True, False, False, True, False, True]
    assert syncs(accelerator, train, lambda step: list(check)) == usual
    assert syncs(accelerator, train, lambda step: next(iter(check))) == usual
    assert (
        syncs(accelerator, zip(train, accelerator.prepare(loader_of(9, 1)), strict=False)) == usual
    )
    # The window that `break` leaves open is filled by the next pass.
    assert syncs(accelerator, train, lambda step: "break" if step == 7 else None) == usual[:7]
    assert not accelerator.gradient_state.in_dataloader
    assert syncs(accelerator, train)[:5] == [False, True, False, False, True]


def test_a_window_can_run_on_past_the_end_of_a_loader():
    plugin = GradientAccumulationPlugin(num_steps=3, sync_with_dataloader=False)
    accelerator = Accelerator(gradient_accumulation_plugin=plugin)
    loader = accelerator.prepare(loader_of(2, 1))
    assert syncs(accelerator, loader) + syncs(accelerator, loader) == [False, False, True, False]


@pytest.mark.parametrize("fault", ["before backward", "after backward", "between batches"])
def test_an_interrupted_step_leaves_no_trace_in_the_next_update(fault):
    accelerator, model, optimizer, _ = prepared(gradient_accumulation_steps=2)
    x, y = samples(8)

    def batch(rows, fault=None):
        with contextlib.suppress(KeyboardInterrupt), accelerator.accumulate(model):
            if fault == "before backward":
                raise KeyboardInterrupt
            accelerator.backward(model.loss(x[rows], y[rows]))
            if fault == "after backward":
                raise KeyboardInterrupt
            optimizer.step()
            optimizer.zero_grad()

    batch(slice(0, 4))
    if fault == "between batches":
        recovery.reset_after_failure()
    else:
        batch(slice(1, 2), fault)
    if fault != "before backward":  # The window was given up.
        batch(slice(0, 4))
    batch(slice(4, 8))
    torch.testing.assert_close(weights(model), plain_training(8, 8, 1))


def test_a_window_that_is_cleared_instead_of_applied_is_gone():
    accelerator, model, optimizer, _ = prepared(gradient_accumulation_steps=2)
    for step in range(4):
        with accelerator.accumulate(model):
            accelerator.backward(model.loss(*samples(8)) * (float("nan") if step == 1 else 1))
            if step != 1:
                optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights(model), plain_training(8, 8, 1))


@pytest.mark.parametrize(("ranks", "steps"), [(2, 1), (3, 1), (2, 2)])
def test_a_gan_matches_one_process(ranks, steps):
    def train(accelerator, batch_size):
        generator, critic = nn.Sequential(Net(1), nn.Linear(1, 4)), Net(2)
        parts = generator, critic, sgd(generator), sgd(critic), loader_of(48, batch_size)
        generator, critic, improve, judge, loader = accelerator.prepare(*parts)
        for real, _ in loader:
            noise = real.flip(1)
            with accelerator.accumulate(generator):
                improve.zero_grad()
                critic.requires_grad_(False)
                accelerator.backward(critic(generator(noise)).square().mean())
                critic.requires_grad_(True)
                fake = generator(noise).detach()
                improve.step()
            with accelerator.accumulate(critic):
                judge.zero_grad()
                accelerator.backward(mse(critic(real), 0) + mse(critic(fake), 1))
                judge.step()
        return weights(generator), weights(critic)

    class Plain:
        prepare = staticmethod(lambda *parts: parts)
        accumulate = staticmethod(contextlib.nullcontext)
        backward = staticmethod(torch.Tensor.backward)

    def run():
        return train(Accelerator(gradient_accumulation_steps=steps), 12 // ranks // steps)

    assert_all_close(on_ranks(ranks, run), train(Plain, 12))


def test_a_line_search_goes_the_same_way_on_every_rank():
    x, y = samples(16)

    def fit():
        accelerator, model = Accelerator(), Net().double()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
        mine = slice(accelerator.process_index, None, accelerator.num_processes)
        if accelerator.use_distributed:
            model, optimizer = accelerator.prepare(model, optimizer)

        def closure():
            optimizer.zero_grad()
            accelerator.backward(loss := model.loss(x[mine].double(), y[mine]))
            return loss

        optimizer.step(closure)
        return weights(model)

    assert_all_close(on_ranks(2, fit), fit())


@several_ranks
def test_joined_ranks_end_with_one_model_optimizer_and_rate(ranks):
    count = 4 * (2 * ranks + 1)

    def train(config, override):
        accelerator, model, optimizer, loader = prepared(
            loader_of(count, 4), dataloader_config=config
        )
        scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 1.0))
        for _ in range(2):
            with accelerator.join_uneven_inputs([model], even_batches=override):
                for x, y in loader:
                    optimizer.zero_grad()
                    accelerator.backward(mse(model(x), y))
                    optimizer.step()
                    scheduler.step()
        assert scheduler.last_epoch == 6 * ranks
        return weights(model)

    def both_ways():
        return [train(DataLoaderConfiguration(even_batches=False), None), train(None, False)]

    assert_all_close(on_ranks(ranks, both_ways), [plain_training(count, 4 * ranks)] * 2)


def test_local_sgd_averages_what_each_rank_learned_alone():
    x, y = samples(40)

    def step(model, optimizer, rows):
        optimizer.zero_grad()
        model.loss(x[rows : rows + 4], y[rows : rows + 4]).backward()
        optimizer.step()

    def train():
        accelerator, model, optimizer, _ = prepared()
        with LocalSGD(accelerator, model, local_sgd_steps=2) as local:
            for number in range(5):
                step(model, optimizer, 8 * number + 4 * accelerator.process_index)
                local.step()
        return weights(model)

    pairs = [(model, sgd(model)) for model in (Net(), Net())]
    for number in range(5):
        for rank, pair in enumerate(pairs):
            step(*pair, 8 * number + 4 * rank)
        if number in (1, 3, 4):
            mean = sum(weights(model) for model, _ in pairs) / 2
            for model, _ in pairs:
                nn.utils.vector_to_parameters(mean.clone(), model.parameters())
    assert_all_close(on_ranks(2, train), mean)


@any_ranks
@pytest.mark.parametrize("candidates", [2, 7])
def test_a_gather_with_gradients_gives_those_of_the_unsplit_batch(ranks, candidates):
    x, _ = samples(candidates)

    def loss_of(logits):
        return -logits.flatten().log_softmax(0)[1]

    def run():
        accelerator, model, _, _ = prepared()
        with accelerator.split_between_processes(x) as mine:
            accelerator.backward(loss_of(accelerator.gather(model(mine), with_grad=True)))
        return gradients(model)

    model = Net()
    loss_of(model(x)).backward()
    assert_all_close(on_ranks(ranks, run), gradients(model))


@pytest.mark.filterwarnings("error")
def test_a_second_loader_that_starts_again_ends_no_window():
    accelerator = Accelerator(gradient_accumulation_steps=3)
    main, second = accelerator.prepare(loader_of(7, 1), loader_of(2, 1))
    extra = itertools.chain.from_iterable(itertools.repeat(second))
    for _ in range(2):
        assert syncs(accelerator, main, lambda step: next(extra)) == [0, 0, 1, 0, 0, 1, 1]
    assert syncs(accelerator, zip(main, second, strict=False)) == [0, 1]
    assert syncs(accelerator, zip(main, itertools.cycle(second))) == [0, 0, 1, 0, 0, 1, 1]
    with pytest.warns(UserWarning, match="went on with another's.*last_batch="):
        syncs(accelerator, zip(itertools.cycle(second), main))


@pytest.mark.filterwarnings("error")
def test_a_batch_in_pieces_ends_its_window_at_the_last_piece():
    def pieces(count, size=3):
        accelerator = Accelerator(gradient_accumulation_steps=4)
        loader = accelerator.prepare(loader_of(count, size))
        return syncs(accelerator, (piece for x, _ in loader for piece in x))

    assert pieces(9) == [0, 0, 0, 1, 0, 0, 0, 1, 1]
    with pytest.warns(UserWarning, match="had more blocks"):
        pieces(5, size=5)
    with pytest.warns(UserWarning, match="have not been applied"):
        pieces(5, size=3)
