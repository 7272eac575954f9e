"""The saving and loading that `Accelerator` delegates."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import nn

from nbaccel._attendance import rendezvous
from nbaccel._checkpoint import export, fitting, foreign, numbered, pending, reader, store, writer
from nbaccel._checkpoint.hooks import Hooks
from nbaccel._checkpoint.ranks import Ranks
from nbaccel._checkpoint.restore import Restore, Step
from nbaccel._checkpoint.store_exchange import StoreExchange
from nbaccel._engine.prepared import PreparedRegistry, kind_of
from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import optimizer_steps, recovery, rng, wrappers
from nbaccel._runtime.communicator import TorchCommunicator
from nbaccel._runtime.topology import Topology
from nbaccel._strategies import shards, state
from nbaccel._strategies.fsdp import quantized
from nbaccel.errors import CheckpointError, ConfigError

Folder = str | os.PathLike[str]


class Checkpointer:
    """Knows what belongs in a checkpoint of one run."""

    def __init__(self, training: TrainingState, registry: PreparedRegistry) -> None:
        self._training, self._registry = training, registry
        self.save_hooks, self.load_hooks = Hooks(), Hooks()

    def register_for_checkpointing(self, *objects: Any) -> None:
        for position, obj in enumerate(objects):
            if not all(hasattr(obj, name) for name in ("state_dict", "load_state_dict")):
                raise ConfigError(
                    f"Argument {position}, a {type(obj).__name__}, cannot be checkpointed: "
                    "it needs both a state_dict() and a load_state_dict() method."
                )
        self._registry.expect(kind_of("objects", obj) for obj in objects)
        for obj in objects:
            self._registry.add("objects", obj, obj)

    def save(self, obj: Any, f: Folder | BinaryIO, safe_serialization: bool) -> None:
        if self._ranks("save()").writes:
            export.save(obj, f, safe=safe_serialization)

    def save_model(self, model: nn.Module, directory: Folder, limit: int | str, safe: bool) -> None:
        folder, ranks = Path(directory).expanduser(), self._ranks("save_model()")
        if names := quantized.sharded_names(wrappers.plain(model)):
            raise CheckpointError(
                f"save_model() cannot write {names[0]}, which is quantised. Save the adapters, "
                "with save_pretrained(folder, state_dict=accelerator.get_state_dict(model))."
            )
        weights = state.of_model(model).get()
        sharded = any(map(shards.is_sharded, weights.values()))
        if not sharded:
            weights = self._training.strategy.full_state_dict(model)
        if empty := next((k for k, v in weights.items() if getattr(v, "is_meta", False)), None):
            raise CheckpointError(f"{empty} is on the meta device, so it has no values to save.")
        files = export.plan(weights, limit, safe=safe)
        whole = partial(shards.whole, communicator=self._training.communicator)
        joined = (whole(value) for content in files for value in content.values())

        def write() -> None:
            try:
                if ranks.writes:
                    export.write_weights(folder, files, joined, safe=safe)
                    _add_config(wrappers.plain(model), folder)
            finally:
                for _ in joined:
                    pass  # Each tensor is gathered by all ranks, whether they write it or not.

        if sharded:
            ranks.barrier()
            ranks.together(write)
        else:
            write()

    def save_state(
        self, output_dir: Folder | None, safe: bool, blocking: bool, options: dict[str, Any]
    ) -> Path | Future[Path]:
        _refuse_others("save_state", options)
        if not safe:
            raise ConfigError(
                "save_state(safe_serialization=False) is not supported: the one format holds tied "
                "weights and any other state. Leave the argument out."
            )
        project = self._training.project
        is_numbered = project.automatic_checkpoint_naming
        place = self._numbered_root() if is_numbered else _given(output_dir, "save_state")
        pending.wait()
        self._registry.settle()
        attendance = rendezvous.meet(self._training.communicator, place)
        if attendance.written is not None:
            if not blocking:
                raise CheckpointError(
                    "Call save_state(blocking=False) on every rank, or on the main one alone."
                )
            project.iteration += 1
            recovery.note_checkpoint(attendance.written)
            return attendance.written
        ranks = self._alone(attendance.absence) if attendance.absence else self._everyone()
        limit = project.total_limit
        if is_numbered:
            save = self._next_numbered_save(place, ranks, output_dir)
        else:
            save = writer.Save(place, ranks)
        prune = partial(numbered.prune, place.absolute(), limit) if is_numbered else lambda: None
        folder = save.folder
        # XLA's ranks have no store at which their threads could meet.
        in_thread = not blocking and (ranks.me.world_size == 1 or self._has_store)
        save.prepare(partial(self._collect, alone=bool(ranks.absent)), snapshot=in_thread)
        if in_thread:
            future = self._finish_in_thread(save, prune)
        else:
            save.finish(prune)
            recovery.note_checkpoint(folder)
            future = pending.done(folder)
        if ranks.absent:
            rendezvous.note_saved_alone(folder)
        project.iteration += 1
        return folder if blocking else future

    @property
    def _has_store(self) -> bool:
        return isinstance(self._training.communicator, TorchCommunicator)

    def _finish_in_thread(self, save: writer.Save, then: Callable[[], None]) -> Future[Path]:
        folder, exchange = save.folder, None
        if save.ranks.me.world_size > 1:
            world = cast(TorchCommunicator, self._training.communicator).world()
            exchange = StoreExchange(world, save.token, save.writers)
        save.ranks = replace(save.ranks, exchange=exchange or (lambda value: [value]))
        save.folder = folder.absolute()  # The training may change its directory.

        def finish() -> Path:
            try:
                save.finish(then)
            finally:
                if exchange is not None:
                    exchange.close()
            recovery.note_checkpoint(folder)
            return folder

        return pending.start(finish, is_main=save.rank == 0)

    def _everyone(self) -> Ranks:
        ranks = self._ranks("save_state()")
        if len(set(ranks.together(lambda: len(self._training.loaders)))) == 1:
            for loader in self._training.loaders:
                loader.realign()
        self._training.strategy.before_save()
        return ranks

    def _alone(self, absence: str) -> Ranks:
        """The main rank as the only one that saves, if it has all that a checkpoint needs."""
        training, me = self._training, self._training.communicator.topology
        if training.strategy.is_sharded:
            raise writer.needs_every_rank(f"each holds a part of the state, and {absence}")
        if training.project.save_on_each_node and me.local_world_size < me.world_size:
            raise writer.needs_every_rank(f"save_on_each_node is set, and {absence}")
        if optimizer_steps.is_damaged():
            raise CheckpointError(
                "This rank's optimizer has stepped on a collective that was cut short, so its "
                "weights are not to be trusted. Nothing was saved."
            )
        if not training.accumulation.sync_gradients:
            warnings.warn(
                "The main process is saving alone in the middle of an update, so the gradients so "
                "far are left out. Save when accelerator.sync_gradients, or on every rank.",
                stacklevel=4,
            )
        return Ranks(Topology(), lambda value: [value], absent=me.world_size - 1)

    def _next_numbered_save(self, root: Path, ranks: Ranks, ignored: Folder | None) -> writer.Save:
        project, limit = self._training.project, self._training.project.total_limit
        # The main rank's count, since it may have saved without the others.
        done, count = ranks.together(lambda: (numbered.finished(root), project.iteration))[0]
        # A new launch starts counting at 0, and its saves must still be the latest.
        project.iteration = max([count, *(number + 1 for number in done)])
        folder = numbered.folder_for(root, project.iteration)
        if ignored is not None and ranks.writes:
            warnings.warn(
                f"save_state() writes to {folder} and not to {ignored}, because the "
                "ProjectConfiguration has automatic_checkpoint_naming=True.",
                stacklevel=4,
            )
        return writer.Save(folder, ranks, replaces=limit is not None and len(done) >= limit)

    def _collect(self, hook_folder: Path, alone: bool) -> writer.Sections:
        training = self._training
        models = list(training.models)
        weights = [state.of_model(model).get() for model in models]
        for hook in self.save_hooks.in_order():
            hook_folder.mkdir(parents=True, exist_ok=True)
            hook(models, weights, str(hook_folder))
        optimizers = [state.of_optimizer(prepared.optimizer) for prepared in training.optimizers]
        common = {
            **_sections("model", weights),
            **_sections("optimizer", [optimizer.get() for optimizer in optimizers]),
            **_sections(
                "optimizer_info", [fitting.describe(optimizer) for optimizer in optimizers]
            ),
            **_sections("scheduler", [scheduler.state_dict() for scheduler in training.schedulers]),
            "scaler": training.scaler.state_dict() if training.scaler is not None else None,
        }
        own = {
            **_sections("object", [obj.state_dict() for obj in training.objects]),
            **_sections("loader", [loader.state_dict() for loader in training.loaders]),
            "accumulation": training.accumulation.state_dict(),
            "random": rng.capture(training.device),
        }
        if alone and not training.accumulation.sync_gradients:
            del own["accumulation"]  # One rank's gradients are not the others'.
        return writer.Sections(common, own)

    def load_state(
        self, input_dir: Folder | None, load_kwargs: dict[str, Any] | None, options: dict[str, Any]
    ) -> None:
        load_kwargs = dict(load_kwargs or {})
        trusted = load_kwargs.pop("weights_only", True) is False
        _refuse_others("load_state", load_kwargs)
        # Either way the state ends up on its parameter's device.
        if (location := options.pop("map_location", None)) not in (None, "cpu", "on_device"):
            raise ConfigError(f"map_location={location!r} is neither 'cpu' nor 'on_device'.")
        _refuse_others("load_state", options, "strict", "assign")
        ranks = self._ranks("load_state()")
        pending.wait()
        self._registry.settle()
        ranks.barrier()  # The main rank may still be saving alone.
        folder = Path(ranks.together(lambda: self._find(input_dir))[ranks.me.rank])
        native = store.has_checkpoint(folder)
        tokens = ranks.together(lambda: reader.finish_save(folder, ranks) if native else None)
        if len(set(tokens)) > 1:
            raise CheckpointError(f"The ranks see different checkpoints; this one sees {folder}.")
        ranks.together(lambda: reader.verify(folder, ranks) if native else None)
        # One random state of Accelerate's may be a lone process's. Ranks that draw alike take it.
        shares_random = not native and _draw_alike(ranks)
        steps: list[Step] = []
        missing: list[str] = []

        def plan() -> None:
            kind = reader.NativeCheckpoint if native else foreign.AccelerateCheckpoint
            saved = kind(folder, self._training.device, trusted=trusted)
            saved.is_mains_alone &= not shares_random
            restore = Restore(self._training, saved, str(folder))
            rest = [*restore.optimizers(), *restore.objects(), *restore.position()]
            # Last, since a hook changes the models that it takes care of.
            models = list(self._training.models)
            for hook in self.load_hooks.in_order():
                hook(models, str(folder))
            steps.extend([*restore.models(models, options), *rest])
            if (loss := restore.what_is_missing()) and ranks.me.rank == 0:
                missing.append(loss)

        def apply() -> None:
            for step in steps:
                step()

        ranks.together(plan)
        ranks.together(apply)
        recovery.note_checkpoint(folder)
        for loss in missing:
            warnings.warn(loss, stacklevel=3)

    def _find(self, input_dir: Folder | None) -> Path:
        if input_dir is None and self._training.project.automatic_checkpoint_naming:
            root = self._numbered_root()
            if not (done := numbered.finished(root)):
                raise CheckpointError(f"There is no finished checkpoint in {root}.")
            return numbered.folder_for(root, done[-1])
        folder = _given(input_dir, "load_state")
        if store.has_checkpoint(folder) or foreign.recognises(folder):
            return folder
        if not folder.is_dir():
            raise ConfigError(f"There is no checkpoint to load: {folder} is not a folder.")
        reason = (
            "its save did not finish" if store.unfinished(folder) else "is it the right folder?"
        )
        raise CheckpointError(f"{folder / store.MANIFEST} is missing: {reason}")

    def _numbered_root(self) -> Path:
        project = self._training.project
        if project.project_dir is None:
            raise ConfigError("automatic_checkpoint_naming needs a project_dir.")
        if project.total_limit is not None and project.total_limit < 1:
            raise ConfigError(f"total_limit={project.total_limit} would keep no checkpoint.")
        return Path(project.project_dir).expanduser() / "checkpoints"

    def _ranks(self, call: str) -> Ranks:
        communicator = self._training.communicator
        exchange = partial(communicator.exchange, call)
        return Ranks(communicator.topology, exchange, self._training.project.save_on_each_node)


def _draw_alike(ranks: Ranks) -> bool:
    return len(set(ranks.exchange(torch.get_rng_state().numpy().tobytes()))) == 1


def _given(folder: Folder | None, call: str) -> Path:
    if folder is None:
        raise ConfigError(
            f"{call}() needs a folder, unless the ProjectConfiguration has "
            "automatic_checkpoint_naming=True."
        )
    return Path(folder).expanduser()


def _sections(kind: str, values: list[Any]) -> dict[str, Any]:
    return {f"{kind}/{number}": value for number, value in enumerate(values)}


def _refuse_others(call: str, options: dict[str, Any], *known: str) -> None:
    if unknown := [name for name in options if name not in known]:
        raise ConfigError(f"{call}() does not support the option {unknown[0]!r}.")


def _add_config(model: nn.Module, folder: Path) -> None:
    """`from_pretrained` needs a Hugging Face model's config beside its weights."""
    config: Any = vars(model).get("config")
    if hasattr(config, "save_pretrained"):
        config.save_pretrained(folder)
