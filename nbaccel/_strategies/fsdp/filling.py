"""Gives a model's shards their first values, without any rank holding more than one block whole."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from nbaccel._bigmodel.weights import Weight, list_weights
from nbaccel._runtime import torch_compat
from nbaccel._runtime.communicator import Communicator
from nbaccel._strategies.absent import Absent
from nbaccel._strategies.shards import is_dtensor, local
from nbaccel.errors import ConfigError


class Filler:
    """Takes each weight from rank 0. One that is empty there too waits for a checkpoint."""

    def __init__(
        self,
        model: nn.Module,
        communicator: Communicator,
        initialise: Callable[[nn.Module], None] | None,
    ) -> None:
        self.model, self._communicator, self._initialise = model, communicator, initialise
        weights = list_weights(model)
        outlines = [(w.name, tuple(w.tensor.shape), w.tensor.dtype) for w in weights]
        mine = outlines, [weight.tensor.is_meta for weight in weights]
        told = communicator.exchange("prepare()", mine)
        _require_alike([outlines for outlines, _ in told])
        self._empty = [w for w, is_empty in zip(weights, told[0][1], strict=True) if is_empty]
        if unsaved := next((weight for weight in self._empty if not weight.is_saved), None):
            raise ConfigError(
                f"{unsaved.name} is empty, and checkpoints do not hold it. Build the model under "
                "init_empty_weights() without include_buffers, which keeps buffers real."
            )
        self._waiting = {id(weight.tensor): weight for weight in weights}

    def bring(self, block: nn.Module) -> None:
        """Put on the device the weights of `block` that are not sharded yet."""
        tensors: list[Tensor] = [*block.parameters(), *block.buffers()]
        device, is_first = self._communicator.device, self._communicator.topology.rank == 0
        weights = [self._waiting.pop(id(t)) for t in tensors if id(t) in self._waiting]
        empty = [weight for weight in weights if weight in self._empty]
        if self._initialise is not None:
            # While they are whole: on shards, ranks with one seed would all draw the same values.
            for weight in empty:
                _allocate(weight, device)
            for module in dict.fromkeys(weight.slots[0].module for weight in empty):
                self._initialise(module)
            empty = []
        for weight in weights:
            old = weight.tensor
            if weight in empty:
                values = torch.empty(old.shape, dtype=old.dtype, device="meta")
            else:
                old = self._whole(old)
                mine = old.detach().to(device) if is_first else torch.empty_like(old, device=device)
                values = self._communicator.broadcast(mine.contiguous())
            # A new object, or an optimizer that holds the old one would keep it on the device.
            weight.replace(self._kept(weight, values))

    def _whole(self, given: Tensor) -> Tensor:
        return given

    def _kept(self, weight: Weight, values: Tensor) -> Tensor:
        """What this rank keeps of a weight's `values`."""
        return values

    def allocate(self, home: torch.device) -> None:
        """Give memory to the weights that are still empty. Shards live on `home`."""
        if not self._empty:
            return
        for weight in (weight for weight in self._empty if weight.tensor.is_meta):
            _allocate(weight, home if is_dtensor(weight.tensor) else self._communicator.device)
        self._await_values()

    def _await_values(self) -> None:
        # FSDP then takes up the new parameters.
        torch_compat.apply_to_tensors(self.model, lambda tensor: tensor)
        self._check = self.model.register_forward_pre_hook(self._require_values, prepend=True)

    def _require_values(self, *_: object) -> None:
        self.refuse_empty()
        self._check.remove()

    def refuse_empty(self) -> None:
        here = (weight for weight in self._empty if not isinstance(weight.tensor, Absent))
        mine = [weight.name for weight in here if local(weight.tensor).isnan().any()]
        for names in filter(None, self._communicator.exchange("forward()", mine)):
            raise ConfigError(
                f"{names[0]} was empty when the model was prepared, and still has no values. "
                "Call load_checkpoint_in_model(model, folder) or accelerator.load_state(folder) "
                "after prepare, or give the FSDP plugin a param_init_fn."
            )


def _allocate(weight: Weight, device: torch.device) -> None:
    values = torch.empty_like(weight.tensor, device=device, requires_grad=False)
    # So that a weight which nothing fills can be told from one that was loaded.
    local(values).fill_(torch.nan if values.is_floating_point() else 0)
    weight.replace(values)


def _require_alike(outlines: Iterable[list[tuple[str, tuple[int, ...], torch.dtype]]]) -> None:
    first, *others = outlines
    for rank, other in enumerate(others, start=1):
        if other != first:
            name = min(set(first) ^ set(other) or first, key=str)[0]
            raise ConfigError(
                f"Ranks 0 and {rank} built different models: they disagree about {name}."
            )
