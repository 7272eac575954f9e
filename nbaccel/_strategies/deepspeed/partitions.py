"""Shows ZeRO's flat partitions as the weights and optimizer state of one plain process.

Every use of DeepSpeed's inner layout is here, or for its files in `nvme`.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nbaccel._runtime import torch_compat
from nbaccel._strategies import shards
from nbaccel._strategies.deepspeed import nvme
from nbaccel._strategies.sharding import load_in_place
from nbaccel._strategies.shards import Index, Shards, Stored
from nbaccel._strategies.state import ModelState, OptimizerState, parameter_numbers

Group = tuple[dict[str, Any], list[Tensor]]
"""A parameter group's options, which stay live, and the parameters that it had before ZeRO."""

_WRITE = "_nbaccel_write"


def shape_of(parameter: Any) -> Index:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


@dataclass(frozen=True, eq=False)
class Piece:
    """Elements `start:start + length` of a flattened parameter, which lie in `flat` from `at`."""

    shape: Index
    flat: Tensor
    at: int = 0
    start: int = 0
    length: int = 0

    def of(self, flat: Tensor) -> Shards:
        """This piece of `flat`: the weights themselves, or state that is laid out like them."""
        values = flat.detach()[self.at : self.at + self.length]
        return shards.of_flat_range(self.shape, self.start, values)


class Layout:
    """Where one rank's part of each parameter is."""

    def __init__(self, engine: Any, rank: int, folders: object) -> None:
        """`folders` hold what is offloaded to files, for as long as they are kept."""
        self.engine, self._rank, self._folders = engine, rank, folders
        self.masters: dict[Tensor, Piece] = {}
        """The fp32 weights that the optimizer updates."""
        zero = engine.optimizer
        self.swapped = nvme.SwappedState(zero)
        for group, parameters in enumerate(getattr(zero, "bit16_groups", ())):
            for parameter in parameters:
                self.masters[parameter] = _fragment(
                    parameter, zero.single_partition_of_fp32_groups[group]
                )
        for parameters in getattr(zero, "fp16_groups", ()):
            for parameter in parameters:
                group, at, _ = zero.grad_position[zero.get_param_id(parameter)]
                flat = zero.fp32_partitioned_groups_flat[group]
                self.masters[parameter] = self._even_share(parameter, flat, at)

    def _even_share(self, parameter: Any, flat: Tensor, at: int) -> Piece:
        share = parameter.ds_tensor.ds_numel
        start = min(share * self._rank, parameter.ds_numel)
        return Piece(shape_of(parameter), flat, at, start, min(share, parameter.ds_numel - start))

    def working(self, parameter: Any) -> Shards | Tensor:
        """The weights that the model computes with."""
        if not is_partitioned(parameter):
            return parameter.detach()  # type: ignore[no-any-return]
        return self._shares(parameter)[0]

    def _shares(self, parameter: Any) -> list[Shards]:
        return [self._even_share(parameter, p, 0).of(p) for p in nvme.partitions_of(parameter)]

    def exact(self, parameter: Tensor) -> Shards | Tensor:
        """The weights in their best precision."""
        piece = self.masters.get(parameter)
        if piece is None or piece.flat.dtype == parameter.dtype:
            return self.working(parameter)
        return piece.of(self.swapped.values(piece.flat))

    def write(self, values: Stored, parameter: Tensor) -> None:
        """Change every copy of `parameter`: the next step overwrites the others from the master."""
        if piece := self.masters.get(parameter):
            values.fill(piece.of(self.swapped.values(piece.flat)))
        for share in self._shares(parameter) if is_partitioned(parameter) else ():
            values.fill(share)
        if parameter.shape == values.shape:  # Under stage 3, small weights stay gathered.
            values.copy_to(parameter.detach())

    def take_over_loading(self, model: nn.Module) -> None:
        """Make `load_state_dict` and `load_checkpoint_in_model` write, on any part of `model`."""
        for parameter in model.parameters():
            vars(parameter)[_WRITE] = self.write  # Here, because a copy of a module loses it.
        for module in model.modules():
            vars(module)["_nbaccel_load"] = partial(load_in_place, module, _write)
            if torch_compat.own_parameters(module):
                module.register_load_state_dict_pre_hook(_write_own)

    def gradient_norm(self) -> Tensor:
        zero = self.engine.optimizer
        if hasattr(zero, "scaled_global_norm"):
            norms = [zero.scaled_global_norm()]
        else:
            norms = zero._get_norm_groups()
        stacked = torch.stack([torch.as_tensor(norm).float() for norm in norms])
        # DeepSpeed reports an overflow as -1.
        norm: Tensor = torch.linalg.vector_norm(torch.where(stacked < 0, torch.inf, stacked))
        return norm / float(zero.loss_scale)


def _write(values: Stored, tensor: Tensor) -> None:
    vars(tensor).get(_WRITE, Stored.copy_to)(values, tensor)


def _write_own(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors = rest[-1]
    for key, parameter in module.named_parameters(prefix[:-1], False, remove_duplicate=False):
        if not isinstance(value := state.get(key), Tensor) or value is parameter:
            continue
        if value.shape == (shape := shape_of(parameter)):
            _write(Stored.of(value), parameter)
        elif value.numel() or not is_partitioned(parameter):
            errors.append(f"{key} is {tuple(value.shape)} there and {shape} in the model.")
        else:
            errors.append(f"{key} is empty: under ZeRO-3, use accelerator.get_state_dict(model).")
        state[key] = parameter  # which torch then copies onto itself


def _fragment(parameter: Any, flat: Tensor) -> Piece:
    if (mapping := parameter._hp_mapping) is None:
        return Piece(shape_of(parameter), flat)
    there, here = mapping.hp_fragment_address, mapping.lp_fragment_address
    return Piece(shape_of(parameter), flat, there.start, here.start, here.numel)


def _converted(value: Any, dtype: torch.dtype) -> Any:
    if not isinstance(value, Shards):
        return value.to(dtype)
    blocks = tuple(shards.Block(block.offset, block.values.to(dtype)) for block in value.blocks)
    return Shards(value.shape, dtype, blocks)


class ZeroModelState(ModelState):
    def __init__(self, module: nn.Module, layout: Layout, dtypes: dict[str, torch.dtype]) -> None:
        """`dtypes` are those of the parameters and buffers before DeepSpeed cast them."""
        super().__init__(module)
        self._layout, self._dtypes = layout, dtypes

    def value(self, name: str, parameter: Tensor) -> Any:
        return _converted(self._layout.exact(parameter), self._dtypes.get(name, parameter.dtype))

    def get(self) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict()
        values = {p: self.value(name, p) for name, p in self.module.named_parameters()}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if name in state:
                state[name] = values[parameter]
        for name, buffer in self.module.named_buffers(remove_duplicate=False):
            if name in state:
                state[name] = state[name].to(self._dtypes.get(name, buffer.dtype))
        return state

    def put(self, saved: dict[str, Any], **options: Any) -> None:
        rest = copy.copy(saved)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if (stored := rest.pop(name, None)) is not None:
                self._layout.write(stored, parameter)
        super().put(rest, strict=False)


class ZeroOptimizerState(OptimizerState):
    def __init__(self, optimizer: Optimizer, layout: Layout, groups: list[Group]) -> None:
        super().__init__(optimizer)
        self._masters, self._swapped, self.groups = layout.masters, layout.swapped, groups
        self.parameters = [parameter for _, parameters in groups for parameter in parameters]

    def shapes(self) -> list[list[Index]]:
        return [list(map(shape_of, parameters)) for _, parameters in self.groups]

    def get(self) -> dict[str, Any]:
        state = {}
        for number, parameter in enumerate(self.parameters):
            piece = self._masters.get(parameter)
            if piece and (moments := self.optimizer.state.get(piece.flat)):
                state[number] = {
                    key: piece.of(self._swapped.values(value))
                    if getattr(value, "ndim", 0)
                    else copy.deepcopy(value)
                    for key, value in moments.items()
                }
        numbers = iter(range(len(self.parameters)))
        groups = [
            {**options, "params": [next(numbers) for _ in parameters]}
            for options, parameters in self.groups
        ]
        return {"state": state, "param_groups": groups}

    def put(self, saved: dict[str, Any]) -> None:
        for (options, _), group in zip(self.groups, saved["param_groups"], strict=True):
            options.update({key: value for key, value in group.items() if key != "params"})
        by_flat: dict[Tensor, list[tuple[Piece, dict[str, Any]]]] = defaultdict(list)
        for number, parameter in zip(parameter_numbers(saved), self.parameters, strict=True):
            if (piece := self._masters.get(parameter)) and saved["state"].get(number):
                by_flat[piece.flat].append((piece, saved["state"][number]))
        self.optimizer.state.clear()
        self._swapped.forget_moments()
        for flat, parts in by_flat.items():
            with self._swapped.in_memory(flat):
                self._put_moments(flat, parts)

    def _put_moments(self, flat: Tensor, parts: list[tuple[Piece, dict[str, Any]]]) -> None:
        # A scalar's moments would look like its count of steps.
        widest, example = max(parts, key=lambda part: len(part[0].shape))
        for key, value in example.items():
            if not isinstance(value, Stored):
                self.optimizer.state[flat][key] = value
            elif key == "step" or value.shape != widest.shape:
                self.optimizer.state[flat][key] = value.read()
            else:
                moment = self.optimizer.state[flat][key] = torch.zeros_like(flat)
                for piece, moments in parts:
                    moments[key].fill(piece.of(moment))
