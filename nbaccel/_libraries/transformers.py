"""`transformers.Trainer`, and the trainers of TRL and others that are built on it."""

import copyreg
import dataclasses
import functools
import re
import warnings
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from nbaccel._libraries.refusal import refuse_for_several
from nbaccel._tracking.hub import Trackers
from nbaccel.errors import TransferError

_OF_ONE_PROCESS = ("_setup_devices", "distributed_state", "deepspeed_plugin", "hf_deepspeed_config")
_NOT_WORTH_A_CHART = re.compile(
    "epoch|train_loss|total_flos|num_(input_)?tokens(_seen)?"
    "|.*_(runtime|per_second|model_preparation_time|num_tokens)"
)


def reduce(value: Any, kinds: set[str], ranks: int | None) -> Any:
    if "Trainer" in kinds and ranks is None:
        # It may have kept loaders of this rank's share.
        state = {k: v for k, v in vars(value).items() if k != "_eval_dataloaders"}
        return vars(copyreg)["__newobj__"], (type(value),), state
    if "Trainer" in kinds:
        refuse_for_several(value, ranks, "create the trainer. Its model and arguments can be sent")
    if "TrainingArguments" in kinds and ranks is not None:
        state = {k: v for k, v in vars(value).items() if not k.endswith(_OF_ONE_PROCESS)}
        return vars(copyreg)["__newobj__"], (type(value),), state, None, None, _set_up_in_rank
    return None


def _set_up_in_rank(arguments: Any, state: dict[str, Any]) -> None:
    from transformers import TrainingArguments

    vars(arguments).update(state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The kernel has shown them.
        TrainingArguments.__post_init__(arguments)
        # A subclass may have worked fields out from the number of processes, as GRPO's does.
        before = _fields(arguments)
        try:
            arguments.__post_init__()
            changed = [name for name, text in _fields(arguments).items() if text != before[name]]
            obstacle = changed and f"that would change {', '.join(changed)}"
        except Exception as error:
            obstacle = f"it says: {error}"
    if obstacle:
        raise TransferError(
            f"A {type(arguments).__name__} that was made in the kernel is set up for a single "
            f"process. It cannot be set up again here, since {obstacle}\n"
            "Create it in the code that the ranks run."
        )


def _fields(arguments: Any) -> dict[str, str]:
    given = (field.name for field in dataclasses.fields(arguments) if field.init)
    return {name: repr(getattr(arguments, name, None)) for name in given}


def patch(module: ModuleType) -> None:
    """Chart what each trainer logs. A callback would show among the user's, and could be lost."""
    handler = module.CallbackHandler
    plain_begin, plain_log = handler.on_train_begin, handler.on_log
    runs: WeakKeyDictionary[Any, tuple[Trackers, int]] = WeakKeyDictionary()

    @functools.wraps(plain_begin)
    def on_train_begin(self: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> Any:
        if self in runs and state.global_step < runs[self][1]:
            del runs[self]  # It starts again, as in each trial of a search.
        return plain_begin(self, args, state, *rest, **kwargs)

    @functools.wraps(plain_log)
    def on_log(self: Any, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        charts = runs[self][0] if self in runs else Trackers(None, None, _NOT_WORTH_A_CHART)
        runs[self] = charts, state.global_step
        charts.log(logs, state.global_step, None)
        return plain_log(self, args, state, control, logs, **kwargs)

    handler.on_train_begin, handler.on_log = on_train_begin, on_log
