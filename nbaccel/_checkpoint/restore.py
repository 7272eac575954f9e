"""Plans a load: reads and checks everything, and returns the steps that then change the run."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from nbaccel._checkpoint import fitting
from nbaccel._checkpoint.encode import identity
from nbaccel._checkpoint.foreign import AccelerateCheckpoint
from nbaccel._checkpoint.reader import NativeCheckpoint
from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import rng
from nbaccel._strategies import state
from nbaccel._strategies.shards import Stored, is_dtensor, is_sharded
from nbaccel.errors import CheckpointError

Step = Callable[[], Any]
Saved = NativeCheckpoint | AccelerateCheckpoint


class Restore:
    def __init__(self, training: TrainingState, saved: Saved, where: str) -> None:
        self._training, self._saved, self._where = training, saved, where
        me = training.communicator.topology
        self._resized = saved.world_size != me.world_size
        self._rank = 0 if self._resized else me.rank

    def models(self, models: Sequence[nn.Module], options: dict[str, Any]) -> Iterator[Step]:
        for number, model in enumerate(models):
            target, saved = state.of_model(model), self._get("model", number, lazy_at=1)
            if isinstance(self._saved, AccelerateCheckpoint):
                _add_tied_keys(saved, target.get())
            self._refuse(f"model {number}", fitting.model_problems(target, saved, **options))
            yield partial(target.put, saved, **options)

    def optimizers(self) -> Iterator[Step]:
        for number, prepared in enumerate(self._training.optimizers):
            target = state.of_optimizer(prepared.optimizer)
            saved = self._get("optimizer", number, lazy_at=3)
            about = self._optional(f"optimizer_info/{number}")
            self._refuse(f"optimizer {number}", fitting.optimizer_problems(target, saved, about))
            yield partial(target.put, saved)
        for number, scheduler in enumerate(self._training.schedulers):
            yield partial(scheduler.load_state_dict, self._get("scheduler", number))
        if self._training.scaler is not None and (scaler := self._optional("scaler")):
            yield partial(self._training.scaler.load_state_dict, scaler)

    def objects(self) -> Iterator[Step]:
        objects = self._training.objects
        if (saved := self._count("object")) != len(objects):
            raise CheckpointError(
                f"{self._where} holds {saved} registered objects, and {len(objects)} are "
                "registered here. Call register_for_checkpointing as the run that saved it did."
            )
        sharded = any(is_dtensor(p) for model in self._training.models for p in model.parameters())
        for number, target in enumerate(objects):
            value = self._get("object", number)
            if sharded:
                value = _divided_like(value, target.state_dict())
            yield partial(target.load_state_dict, value)

    def position(self) -> Iterator[Step]:
        training = self._training
        # A run that trains nothing has no use for a half-finished update.
        if training.optimizers and "accumulation" in self._saved:
            yield partial(training.accumulation.load_state_dict, self._optional("accumulation"))
        elif training.optimizers:
            yield training.accumulation.discard
        loaders = training.loaders if training.strategy.settings.restore_loader_position else []
        for number, loader in enumerate(loaders[: self._count("loader")]):
            yield partial(loader.load_state_dict, self._get("loader", number))
        yield from self._random()

    def what_is_missing(self) -> str | None:
        """The warning, if some ranks cannot go on exactly."""
        if not self._saved.is_mains_alone or self._training.communicator.topology.world_size == 1:
            return None
        objects = ", and get its registered objects" if self._training.objects else ""
        return (
            f"{self._where} was saved by one process alone, so the other ranks' random states "
            f"were not saved. They keep their present ones{objects}. To resume with the same "
            "dropout and noise, call save_state() on every rank."
        )

    def _random(self) -> Iterator[Step]:
        saved, rank = self._saved, self._training.communicator.topology.rank
        if rank and saved.is_mains_alone:
            return  # With the main rank's, every rank would draw the same noise.
        yield partial(rng.restore, saved.get("random", rank), self._training.device)
        if rank >= saved.world_size > 1:
            # Ranks that drew different numbers must not gain a twin of rank 0.
            first, second = (saved.get("random", r)["torch"] for r in (0, 1))
            if not rng.same(first, second):
                yield lambda: rng.set_seed(
                    random.Random(f"{random.random()}/{rank}").getrandbits(63)
                )

    def _get(self, kind: str, number: int, lazy_at: int = -1) -> Any:
        if f"{kind}/{number}" not in self._saved:
            raise CheckpointError(
                f"{self._where} has no state for {kind} {number}: it holds {self._count(kind)}. "
                "Prepare what the run that saved it prepared, in the same order."
            )
        return self._saved.get(f"{kind}/{number}", self._rank, lazy_at=lazy_at)

    def _optional(self, section: str) -> Any:
        return self._saved.get(section, self._rank) if section in self._saved else None

    def _count(self, kind: str) -> int:
        count = 0
        while f"{kind}/{count}" in self._saved:
            count += 1
        return count

    def _refuse(self, what: str, problems: Iterable[str]) -> None:
        if problem := "; ".join(problems):
            raise CheckpointError(
                f"{self._where} does not fit {what}: {problem}. Nothing was loaded."
            )


def _add_tied_keys(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Accelerate keeps one key for each set of tensors that share memory."""
    tensors = {
        key: value
        for key, value in current.items()
        if isinstance(value, Tensor) or is_sharded(value)
    }
    found = {identity(value): saved[key] for key, value in tensors.items() if key in saved}
    for key, value in tensors.items():
        if key not in saved and identity(value) in found:
            saved[key] = found[identity(value)]


def _divided_like(value: Any, template: Any) -> Any:
    """`value`, with each tensor sharded whose counterpart in `template` is."""
    if is_dtensor(template) and isinstance(value, Tensor) and value.shape == template.shape:
        return Stored.of(value).like(template)
    if isinstance(value, dict) and isinstance(template, dict):
        value.update({k: _divided_like(v, template.get(k)) for k, v in value.items()})
    elif type(template) is type(value) in (list, tuple) and len(value) == len(template):
        return type(value)(map(_divided_like, value, template))
    return value
