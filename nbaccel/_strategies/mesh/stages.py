"""Says which stage of a pipeline keeps each part of a model. It changes nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn

from nbaccel._bigmodel.weights import Weight, is_fused
from nbaccel._strategies.fsdp import blocks
from nbaccel._strategies.sharding import has_statistics
from nbaccel.errors import ConfigError


@dataclass(frozen=True)
class Unit:
    """A module that one stage runs."""

    name: str
    module: nn.Module
    stage: int
    is_block: bool


class Split:
    """The blocks, and the layers around them that have matrices or statistics.

    The rest, such as a final norm, is small. Every stage keeps it, wherever it is used.
    """

    def __init__(
        self,
        model: nn.Module,
        class_names: Sequence[str],
        stages: int,
        points: Sequence[str] | None,
        shared: Sequence[str],
    ) -> None:
        names = {name for name, _ in model.named_modules()}
        if unknown := [name for name in shared if name not in names]:
            raise ConfigError(f"pp_shared_modules has {unknown[0]!r}, and the model does not.")
        repeated = {
            m for m in blocks.repeated(model, class_names) if any(True for _ in m.parameters())
        }
        # Beside real blocks, a first and a last linear layer are not two more.
        repeated = {module for module in repeated if list(module.children())} or repeated
        repeated.update(model.get_submodule(name) for name in points or () if name in names)
        found = list(_units(model, "", repeated - {model}, shared, set()))
        in_order = [name for name, _, is_block in found if is_block]
        starts = _starts(type(model).__name__, in_order, stages, points)
        self.units: list[Unit] = []
        stage = 0
        blocks_left = len(in_order)
        for name, module, is_block in found:
            stage, blocks_left = stage + (name in starts), blocks_left - is_block
            # Wherever it is declared, an embedding is not applied to what the last block gives.
            is_input = isinstance(module, nn.Embedding) and not (blocks_left or is_block)
            self.units.append(Unit(name, module, 0 if is_input else stage, is_block))
        self._all = tuple(range(stages))
        self._stages: dict[nn.Module, set[int]] = {}
        for unit in self.units:
            for module in unit.module.modules():
                self._stages.setdefault(module, set()).add(unit.stage)
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    raise ConfigError(f"{unit.name} has extra state, which a pipeline cannot save.")

    def stages_of(self, weight: Weight) -> tuple[int, ...]:
        """Several for a tied weight, and all for one outside the units."""
        each = (self._stages.get(slot.module, self._all) for slot in weight.slots)
        return tuple(sorted(set(itertools.chain(*each))))

    def elsewhere(self, stage: int) -> set[nn.Module]:
        """The modules that this stage never runs."""
        return {module for module, stages in self._stages.items() if stage not in stages}


def _units(
    module: nn.Module,
    path: str,
    repeated: set[nn.Module],
    shared: Sequence[str],
    seen: set[nn.Module],
) -> Iterator[tuple[str, nn.Module, bool]]:
    if path in shared or module in seen:
        return
    seen.add(module)
    own = module.parameters(recurse=is_fused(module))
    is_called = path and not isinstance(module, nn.ParameterList | nn.ParameterDict)
    is_layer = is_called and (has_statistics(module) or any(p.ndim > 1 for p in own))
    if module in repeated or (is_layer and repeated.isdisjoint(module.modules())):
        seen.update(module.modules())
        yield path, module, module in repeated
        return
    for name, child in module.named_children():
        yield from _units(child, f"{path}.{name}".lstrip("."), repeated, shared, seen)


def _starts(kind: str, names: list[str], stages: int, points: Sequence[str] | None) -> list[str]:
    """The blocks at which the stages after the first begin."""
    if points is not None:
        if len(points) != stages - 1 or list(points) != [n for n in names if n in points]:
            raise ConfigError(
                f"With pp_size={stages}, pp_split_points must name {stages - 1} block(s), in "
                f"order, and it is {list(points)}. The blocks are {', '.join(names) or 'none'}."
            )
        return list(points)
    if len(names) < stages:
        raise ConfigError(
            f"pp_size={stages} needs a block for each stage, and this {kind} has {len(names)}. "
            f"pp_size can be at most {max(len(names), 1)}, unless pp_split_points names the "
            "modules that begin the stages."
        )
    # The earlier stages get the odd ones: the last has the head and the loss too.
    each, odd = divmod(len(names), stages)
    return [names[stage * each + min(stage, odd)] for stage in range(1, stages)]
