"""Lets ranks take different numbers of steps, and brings their optimizers back in line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbaccel._data.options import DataLoaderConfiguration
from nbaccel._engine.training_state import TrainingState
from nbaccel._runtime import nested

_CALL = "join_uneven_inputs()"


@contextmanager
def uneven_inputs(
    training: TrainingState,
    joinables: Sequence[Any],
    loading: DataLoaderConfiguration,
    even_batches: bool | None,
) -> Iterator[None]:
    before, calls = loading.even_batches, _calls(training)
    loading.even_batches = before if even_batches is None else even_batches
    try:
        with training.strategy.join(joinables):
            yield
    finally:
        loading.even_batches = before
    steps = training.communicator.exchange(_CALL, _calls(training) - calls)
    if len(set(steps)) > 1:
        # torch copies the weights of the last of the ranks that went on longest.
        source = max(range(len(steps)), key=lambda rank: (steps[rank], rank))
        is_source = training.communicator.topology.rank == source
        scalers = [] if training.scaler is None else [training.scaler]
        for part in (*training.optimizers, *training.schedulers, *scalers):
            mine = nested.on_host(part.state_dict()) if is_source else {}  # type: ignore[attr-defined]
            state = training.communicator.share(_CALL, mine, source)
            if not is_source:
                part.load_state_dict(state)  # type: ignore[attr-defined]
        training.accumulation.discard()


def _calls(training: TrainingState) -> int:
    return sum(optimizer.calls for optimizer in training.optimizers)
