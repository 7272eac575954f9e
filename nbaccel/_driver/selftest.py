"""Launches ranks on this machine, and compares what they compute with what one process would."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nbaccel._config import resolve
from nbaccel._config.settings import Settings
from nbaccel._driver.launch import Launch
from nbaccel._host import plan
from nbaccel._operations import broadcast
from nbaccel.accelerator import Accelerator
from nbaccel.errors import NbaccelError

_SECONDS = 600
# fp8 needs multiples of 16.
_BATCH = _WIDTH = 16
_STEPS = 3
# Ranks that did not share their gradients would be out by more than 0.5.
_TOLERANCE = {"no": 1e-4, "fp16": 0.02, "bf16": 0.05, "fp8": 0.25}


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


Verdict = tuple[bool, str]


def run(**settings: Any) -> list[Check]:
    """Test the settings in force, with `settings` on top. On a CPU the default is two ranks."""
    return check(resolve.resolve(**settings))


def check(settings: Settings) -> list[Check]:
    """If no rank can be started, that is the only check returned."""
    try:
        launch = Launch(_plan(settings), all_results=True, timeout=_SECONDS)
    except NbaccelError as error:
        return [Check("launch", False, str(error))]
    first = _attempt("launch", launch, _identify, _judge_identities)
    if not first.passed:
        return [first]
    return [
        first,
        _attempt("collectives", launch, _communicate, _judge_collectives),
        _attempt("sharding", launch, _read_data, _judge_sharding),
        _attempt("training", launch, _train, _judge_training),
    ]


def _plan(settings: Settings) -> plan.Plan:
    """This machine alone, without the settings that are meant to change a result."""
    zero = {key: value for key, value in settings.deepspeed_config.items() if key == "zero_stage"}
    alone = replace(
        settings,
        num_processes=settings.processes_per_machine,
        num_machines=1,
        machine_rank=0,
        main_process_port=None,
        max_restarts=0,
        gradient_accumulation_steps=1,
        deepspeed_config=zero,
        # Our model is too small for a mesh.
        parallelism_config={},
        # It names classes of the user's model, not of ours.
        fsdp_config={},
    )
    found = plan.for_settings(alone)
    if alone.num_processes is None and found.devices.type == "cpu":
        return plan.for_settings(replace(alone, num_processes=2))
    return found


def _attempt(
    name: str, launch: Launch, work: Callable[[], Any], judge: Callable[[list[Any]], Verdict]
) -> Check:
    try:
        return Check(name, *judge(launch.run(work, (), {})))
    except NbaccelError as error:
        return Check(name, False, str(error))


def _identify() -> tuple[int, int, str]:
    accelerator = Accelerator()
    device = str(accelerator.device)
    return accelerator.process_index, accelerator.num_processes, device


def _judge_identities(found: list[tuple[int, int, str]]) -> Verdict:
    count = len(found)
    places = sorted((rank, size) for rank, size, _ in found)
    if places != [(rank, count) for rank in range(count)]:
        return False, f"{count} ranks gave their number and count as {places}"
    devices = dict.fromkeys(device for _, _, device in found)
    return True, f"{count} rank{'s' * (count > 1)} on {', '.join(devices)}"


def _communicate() -> dict[str, list[float]]:
    accelerator = Accelerator()
    mine = torch.tensor([accelerator.process_index + 1.0], device=accelerator.device)
    return {
        "gather": accelerator.gather(mine).tolist(),
        "reduce": accelerator.reduce(mine.clone(), "sum").tolist(),
        "broadcast": broadcast(mine.clone(), accelerator.num_processes - 1).tolist(),
    }


def _judge_collectives(found: list[dict[str, list[float]]]) -> Verdict:
    sent = list(range(1, len(found) + 1))
    expected = {"gather": sent, "reduce": [sum(sent)], "broadcast": sent[-1:]}
    for rank, results in enumerate(found):
        for name, result in results.items():
            if result != expected[name]:
                return False, f"{name} gave {result} on rank {rank}, not {expected[name]}"
    return True, "gather, reduce and broadcast are right on every rank"


def _samples(ranks: int) -> int:
    """Three rounds of batches of two, and one sample that does not divide."""
    return 6 * ranks + 1


def _read_data() -> tuple[list[int], list[int]]:
    accelerator = Accelerator()
    data = TensorDataset(torch.arange(_samples(accelerator.num_processes)))
    own, gathered = [], []
    for (batch,) in accelerator.prepare(DataLoader(data, batch_size=2, shuffle=True)):
        own += batch.tolist()
        gathered += accelerator.gather_for_metrics(batch).tolist()
    return own, gathered


def _judge_sharding(found: list[tuple[list[int], list[int]]]) -> Verdict:
    count = _samples(len(found))
    before_the_last_round = [sample for own, _ in found for sample in own[:6]]
    if len(set(before_the_last_round)) != count - 1:
        return False, "two ranks were given the same sample"
    for rank, (_, gathered) in enumerate(found):
        if sorted(gathered) != list(range(count)):
            return False, f"of {count} samples, rank {rank} gathered {sorted(gathered)}"
    return True, f"each of {count} shuffled samples is counted once"


def _train() -> tuple[float, float]:
    """How far this rank's update is from plain PyTorch's on whole batches, and how far is right."""
    accelerator = Accelerator()
    torch.manual_seed(0)
    whole = _BATCH * accelerator.num_processes
    data = TensorDataset(*torch.randn(2, _STEPS * whole, _WIDTH))
    start = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH))

    alone, shared = copy.deepcopy(start), copy.deepcopy(start)
    _fit(alone, _optimizer(alone), DataLoader(data, whole), torch.Tensor.backward)
    shared, optimizer, loader = accelerator.prepare(
        shared, _optimizer(shared), DataLoader(data, _BATCH)
    )
    _fit(shared, optimizer, loader, accelerator.backward)

    # Sharded weights are whole on one rank only, but every rank can compute with them.
    probe = data.tensors[0][:_BATCH]
    with torch.no_grad():
        result, expected = shared(probe.to(accelerator.device)).float().cpu(), alone(probe)
        error = (result - expected).norm() / (expected - start(probe)).norm()
    tolerance = _TOLERANCE[accelerator.mixed_precision]
    # GPUs and TPUs may multiply fp32 matrices at a lower precision.
    return float(error), tolerance if accelerator.device.type == "cpu" else max(tolerance, 0.05)


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1.0)


def _fit(model: nn.Module, optimizer: Any, loader: Any, backward: Callable[..., Any]) -> None:
    for x, y in loader:
        optimizer.zero_grad()
        backward(nn.functional.mse_loss(model(x).float(), y))
        optimizer.step()


def _judge_training(found: list[tuple[float, float]]) -> Verdict:
    passed = all(error <= tolerance for error, tolerance in found)
    error, tolerance = max(found)
    return passed, f"{_STEPS} steps differ from one process's by {error:.1e} (at most {tolerance})"
