import copy
import inspect
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from nbaccel import Accelerator, ConfigError, RankError
from nbaccel._strategies.replica import Replica
from nbaccel.utils import DDPCommunicationHookType as Hook
from nbaccel.utils import DistributedDataParallelKwargs
from tests.engine.support import (
    Net,
    assert_all_close,
    loader_of,
    mse,
    on_ranks,
    plain_training,
    samples,
    several_ranks,
    sgd,
    weights,
)


class Rich(Net):
    dim = 7  # DDP has an attribute of this name too.

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))
        self.temperature = 1.0

    def scaled(self, x, y):
        return {"loss": mse(self(x) * self.scale, y)}

    def policy(self, x):
        return torch.distributions.Normal(self(x), 1.0)

    def learn(self, x, y):
        self.loss(x, y).backward()

    def learn_and_tell(self, x, y, backward):
        backward(loss := self.loss(x, y))
        return loss

    def features(self, x):
        return self.body(x)

    def score(self, features):
        return self.head(features)

    def describe(self):
        return f"at {self.temperature}"


def through_forward(model, x, y):
    return mse(model(x), y)


def train(step, ranks, build=Rich, handlers=None):
    accelerator, model = Accelerator(kwargs_handlers=handlers), build()
    model, optimizer, loader = accelerator.prepare(model, sgd(model), loader_of(48, 12 // ranks))
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            if (loss := step(model, x, y)) is not None:
                accelerator.backward(loss)
            optimizer.step()
    return weights(model)


@several_ranks
def test_every_way_into_a_model_trains_it_as_forward_does(ranks):
    ways = [
        lambda model, x, y: model.loss(x, y),
        lambda model, x, y: model.scaled(x, y)["loss"],
        lambda model, x, y: mse(model.forward(x), y),
        lambda model, x, y: -2 * model.policy(x).log_prob(y).mean(),
        lambda model, x, y: model.learn(x, y),
        lambda model, x, y: mse(model.head(model.body(x)), y),
        lambda model, x, y: model.module.loss(x, y),
    ]
    results = on_ranks(ranks, lambda: [train(way, ranks) for way in ways])
    assert_all_close(results, [plain_training(48, 12)] * len(ways))


def test_gradients_are_averaged_in_any_order_of_forward_and_backward_passes():
    def twice(model, x, y, backward):
        backward(mse(model(x), y))
        backward(mse(model.head(x.repeat(1, 2)), y))

    def retained(model, x, y, backward):
        backward(mse(prediction := model(x), y), retain_graph=True)
        backward(mse(prediction, 0))

    def looked_at_afterwards(model, x, y, backward):
        backward(mse(model.head(model.body(x)), y))
        model(x)

    def two_methods(model, x, y, backward):
        backward(mse(model.features(x), y) + mse(model.score(x.repeat(1, 2)), y))

    def retained_for_a_plain_pass(model, x, y, backward):
        backward(mse(prediction := model(x), y), retain_graph=True)
        mse(prediction, 0).backward()

    def plain_passes(model, x, y, backward):
        retained(model, x, y, torch.Tensor.backward)

    def plain_pass_through_a_part(model, x, y, backward):
        backward(mse(model(x), y))
        mse(model.head(x.repeat(1, 2)), y).backward()

    def two_forward_passes_first(model, x, y, backward):
        for loss in [mse(model(x), y), mse(model(-x), y)]:
            loss.backward()

    ways = [
        retained_for_a_plain_pass,
        plain_passes,
        plain_pass_through_a_part,
        two_forward_passes_first,
        twice,
        retained,
        looked_at_afterwards,
        two_methods,
        lambda model, x, y, backward: model.learn_and_tell(x, y, backward),
        lambda model, x, y, backward: model.learn_and_tell(x, y, torch.Tensor.backward),
    ]

    def run(way, ranks, finds):
        model, backward = Rich(), torch.Tensor.backward
        optimizer, loader = sgd(model), loader_of(48, 12 // ranks)
        if ranks > 1:
            handlers = [DistributedDataParallelKwargs(find_unused_parameters=finds)]
            accelerator = Accelerator(kwargs_handlers=handlers)
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
            backward = accelerator.backward
        for x, y in loader:
            optimizer.zero_grad()
            way(model, x, y, backward)
            optimizer.step()
        return weights(model)

    def every_way(ranks):
        return [run(way, ranks, finds) for way in ways for finds in (False, True)]

    assert_all_close(on_ranks(2, every_way, 2), every_way(1))


def test_what_ddp_has_averaged_is_not_averaged_again():
    def run():
        accelerator, first, second = Accelerator(gradient_accumulation_steps=2), Net(), Net()
        first, second, *optimizers = accelerator.prepare(first, second, sgd(first), sgd(second))
        with mock.patch.object(Replica, "_average") as average:
            for is_ours in [True] * 4 + [False] * 4:
                with accelerator.accumulate(first, second):
                    losses = first.loss(*samples(2)), second(samples(2)[0]).sum()
                    accelerator.backward(losses[0])
                    (accelerator.backward if is_ours else torch.Tensor.backward)(losses[1])
                    for optimizer in optimizers:
                        optimizer.step()
        return average.call_count

    assert on_ranks(2, run) == [0, 0]


def test_one_rank_may_call_methods_that_do_not_train():
    def step(model, x, y):
        if dist.get_rank() == 0:
            assert model.describe() == "at 1.0"
            with torch.no_grad():
                model.scaled(x, y)
        return model.scaled(x, y)["loss"]

    assert_all_close(on_ranks(2, train, step, 2), plain_training(48, 12))


@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16"), (2, "no")])
def test_a_prepared_model_is_the_users_own_to_look_at(ranks, precision):
    def run():
        accelerator, plain = Accelerator(mixed_precision=precision), Rich()
        model, layers = accelerator.prepare(plain, nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
        assert isinstance(model, Rich)
        assert (model.dim, len(layers), type(layers[1])) == (7, 2, nn.ReLU)
        model.temperature = 0.5
        assert model.describe() == "at 0.5"
        assert model.eval() is model
        assert not plain.training
        assert list(model.state_dict()) == list(plain.state_dict())
        assert inspect.signature(model.forward) == inspect.signature(plain.forward)
        with pytest.raises(AttributeError, match="'Rich' object has no attribute 'missing'"):
            _ = model.missing
        assert accelerator.unwrap_model(model) is plain
        torch.save(model, file := io.BytesIO())
        assert b"nbaccel" not in file.getvalue()
        for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            assert type(other) is Rich
            assert other.head.weight is not plain.head.weight

    on_ranks(ranks, run)


@pytest.mark.parametrize("ranks", [1, 2])
def test_preparing_takes_any_order_and_is_harmless_twice(ranks):
    def run():
        accelerator, model = Accelerator(), Net()
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        given = scheduler, "text", loader_of(48, 12 // ranks), optimizer, None, model
        first = accelerator.prepare(*given)
        for again in accelerator.prepare(*first), accelerator.prepare(*given):
            assert all(one is other for one, other in zip(first, again, strict=True))
        assert isinstance(first[2], DataLoader)
        assert isinstance(first[3], Optimizer)
        # As when a cell is run again.
        accelerator = Accelerator()
        _, text, loader, optimizer, nothing, model = accelerator.prepare(*first)
        assert (text, nothing, len(loader)) == ("text", None, 4)
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(mse(model(x), y))
            optimizer.step()
        return weights(model)

    assert_all_close(on_ranks(ranks, run), plain_training(48, 12, 1))


def test_prepared_objects_come_back_plain():
    def run():
        model = Net()
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        accelerator = Accelerator(mixed_precision="bf16")
        return accelerator.prepare(model, optimizer, scheduler, loader_of(8, 2))

    model, optimizer, scheduler, loader = on_ranks(2, run)[0]
    assert (type(model), type(optimizer), type(loader)) == (Net, torch.optim.SGD, DataLoader)
    assert scheduler.optimizer is optimizer
    assert optimizer.param_groups[0]["params"][0] is model.body[0].weight


@pytest.mark.parametrize("at_first", ["nothing", "body", "all"])
def test_parts_may_be_frozen_and_thawed_after_prepare(at_first):
    def run(ranks):
        model = Net()
        {"nothing": nn.ReLU(), "body": model.body, "all": model}[at_first].requires_grad_(False)
        optimizer, loader = sgd(model), loader_of(48, 12 // ranks)
        if ranks > 1:
            model, optimizer, loader = Accelerator().prepare(model, optimizer, loader)
        for step, (x, y) in enumerate(loader):
            model.head.requires_grad_(True)
            model.body.requires_grad_(step % 2 == 1)
            optimizer.zero_grad()
            mse(model(x), y).backward()
            optimizer.step()
        return weights(model)

    assert_all_close(on_ranks(2, run, 2), run(1))


def test_sparse_gradients_are_averaged_on_either_route():
    def run(ranks, direct):
        torch.manual_seed(0)
        accelerator, model = Accelerator(), nn.Sequential(nn.Embedding(9, 2, sparse=True))
        optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
        if ranks > 1:
            model, optimizer = accelerator.prepare(model, optimizer)
        rows = torch.tensor([1, 3, 3, 5])[accelerator.process_index :: ranks]
        (model[0] if direct else model)(rows).square().mean().backward()
        optimizer.step()
        return weights(model)

    assert_all_close(on_ranks(2, lambda: [run(2, False), run(2, True)]), [run(1, False)] * 2)


class Spare(Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


def test_unused_parameters_are_named_with_the_remedy_which_works():
    with pytest.raises(RankError, match=r"(?s): spare\.weight, spare\.bias\..*find_unused_param"):
        on_ranks(2, train, through_forward, 2, Spare)
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    results = on_ranks(2, train, lambda model, x, y: model.loss(x, y), 2, Spare, handlers)
    assert_all_close([result[:-6] for result in results], plain_training(48, 12))


def test_ranks_that_built_different_models_are_told():
    def run():
        accelerator = Accelerator()
        accelerator.prepare(nn.Linear(2, 3 + accelerator.process_index))

    with pytest.raises(
        RankError, match=r"(?s)weight.*rank 0  shape \(3, 2\).*rank 1  shape \(4, 2"
    ):
        on_ranks(2, run)


def test_compressing_hooks_round_the_gradients_and_other_options_do_not():
    power = {"start_powerSGD_iter": 2, "matrix_approximation_rank": 1, "min_compression_rate": 0.1}
    lossy = [
        {"comm_hook": Hook.FP16},
        {"comm_hook": Hook.BF16},
        {"comm_hook": Hook.POWER_SGD, "comm_state_option": power},
        {"comm_hook": Hook.POWER_SGD, "comm_wrapper": Hook.FP16},
    ]
    exact = [{"static_graph": True}, {"gradient_as_bucket_view": False, "broadcast_buffers": False}]

    def run():
        with pytest.raises(ConfigError, match="batched_power_sgd"):
            train(None, 2, handlers=[DistributedDataParallelKwargs(comm_hook="batched_power_sgd")])
        handlers = ([DistributedDataParallelKwargs(**options)] for options in lossy + exact)
        return [train(through_forward, 2, handlers=each) for each in handlers]

    first, second = on_ranks(2, run)
    errors = [(result - plain_training(48, 12)).abs().max() for result in first]
    assert all(map(torch.equal, first, second))
    assert all(1e-5 < error < 0.2 for error in errors[: len(lossy)]), errors
    assert all(error < 1e-5 for error in errors[len(lossy) :]), errors


def test_a_model_that_the_user_wrapped_compiled_or_traced_trains_too():
    def wrapped():
        Accelerator().wait_for_everyone()
        return DistributedDataParallel(Net())

    def run():
        compiled = torch.compile(plain := Net(), backend="eager")
        accelerator = Accelerator()
        model = accelerator.prepare(compiled)
        assert accelerator.unwrap_model(model) is compiled
        assert accelerator.unwrap_model(model, keep_torch_compile=False) is plain
        builds = wrapped, lambda: compiled, lambda: torch.fx.symbolic_trace(Net())
        return [train(through_forward, 2, build) for build in builds]

    assert_all_close(on_ranks(2, run), [plain_training(48, 12)] * 3)


def test_a_model_for_evaluation_needs_no_other_rank():
    def run():
        accelerator = Accelerator(mixed_precision="bf16")
        model = accelerator.prepare_model(Net(), evaluation_mode=True)
        return model(samples(2)[0]).dtype, dist.is_initialized()

    assert on_ranks(2, run) == [(torch.float32, False)] * 2


def test_the_class_of_a_prepared_model_builds_plain_ones():
    plain = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
    first = Accelerator(mixed_precision="bf16").prepare(plain)[:1]
    assert type(first) is nn.Sequential
    assert torch.equal(first(torch.ones(4)), plain[0](torch.ones(4)))


def test_a_parameter_of_no_prepared_model_is_warned_of_once():
    def run():
        accelerator, model, scale = Accelerator(), Net(), nn.Parameter(torch.ones(1, 1))
        model, own, other = accelerator.prepare(model, sgd(model), torch.optim.SGD([scale], 0.1))
        with pytest.warns(UserWarning) as caught:
            for _ in range(2):
                accelerator.backward((model(torch.ones(4)) * scale).sum())
                own.step()
                other.step()
        return [str(each.message) for each in caught if "drift apart" in str(each.message)]

    [warning] = on_ranks(2, run)[1]
    assert "1 parameter(s)" in warning and "(1, 1)" in warning
