"""Chooses the modules whose weights FSDP gathers and frees together."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import nn

from nbaccel._bigmodel.weights import is_fused, unsplittable
from nbaccel._strategies.fsdp.plugin import Wrapping
from nbaccel.errors import ConfigError

_CONTAINERS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict

Policy = Callable[..., bool]
"""FSDP1's form: `policy(module=, recurse=, nonwrapped_numel=)`."""


def choose(model: nn.Module, wrapping: Wrapping) -> list[nn.Module]:
    """The blocks of `model`, inner ones first. Whatever is in none of them belongs to the root."""
    if wrapping.policy == "NO_WRAP":
        return []
    if wrapping.policy == "SIZE_BASED_WRAP":
        least = wrapping.min_parameters
        found = _by_policy(model, lambda nonwrapped_numel, **_: nonwrapped_numel >= least)
    elif not isinstance(wrapping.policy, str):
        found = _by_policy(model, wrapping.policy)
    else:
        found = repeated(model, wrapping.class_names)
    return separable(model, found)


def repeated(model: nn.Module, class_names: Sequence[str]) -> list[nn.Module]:
    """The modules of those classes. By default, of the model's own choice, or else its stacks'."""
    if class_names:
        _require_classes(model, class_names)
    found = _of_classes(model, class_names or unsplittable(model))
    return found or list(_repeated(model))


def separable(model: nn.Module, modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those of `modules` that are called, and have parameters that nothing outside them holds."""
    wanted, holders = set(modules), _holders(model)
    return [
        module
        for module in _inner_first(model)
        if module in wanted
        and module is not model
        and not isinstance(module, _CONTAINERS)
        and (own := _holders(module))
        and all(holders[parameter] == count for parameter, count in own.items())
    ]


def whole_parameters(
    model: nn.Module, ignored: Iterable[nn.Module] | re.Pattern[str]
) -> list[nn.Parameter]:
    """The parameters that are not sharded: the ignored ones, and scalars, which cannot be."""
    if isinstance(ignored, re.Pattern):
        pattern = ignored
        ignored = [module for name, module in model.named_modules() if pattern.fullmatch(name)]
        if not ignored:
            raise ConfigError(f"ignored_modules={pattern.pattern!r} matches no module's name.")
    named = {parameter for module in ignored for parameter in module.parameters()}
    return [p for p in model.parameters() if p in named or p.ndim == 0]


def _holders(model: nn.Module) -> Counter[nn.Parameter]:
    return Counter(p for module in model.modules() for p in module.parameters(recurse=False))


def _inner_first(model: nn.Module) -> list[nn.Module]:
    def walk(module: nn.Module) -> Iterator[nn.Module]:
        for child in _called_children(module):
            yield from walk(child)
        yield module

    return list(dict.fromkeys(walk(model)))


def _called_children(module: nn.Module) -> list[nn.Module]:
    return [] if is_fused(module) else list(module.children())


def _of_classes(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in names]


def _require_classes(model: nn.Module, names: Iterable[str]) -> None:
    present = {type(module).__name__ for module in model.modules() if _holders(module)}
    if missing := [name for name in names if name not in present]:
        raise ConfigError(
            f"FSDP is to wrap each {missing[0]}, but the model has none. "
            f"Its classes are {', '.join(sorted(present))}."
        )


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have siblings of their own class, in a list or a sequence."""
    children = _called_children(module)
    kinds = Counter(map(type, children))
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in children:
        # A list of embeddings is often read rather than called.
        is_block = not isinstance(child, _CONTAINERS | nn.Embedding)
        if is_stack and is_block and kinds[type(child)] > 1:
            yield child
        else:
            yield from _repeated(child)


def _by_policy(model: nn.Module, policy: Policy) -> list[nn.Module]:
    found: list[nn.Module] = []

    def visit(module: nn.Module) -> int:
        """How many of `module`'s parameters are now in blocks."""
        size = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(map(visit, _called_children(module)))
        is_block = policy(module=module, recurse=False, nonwrapped_numel=size - taken)
        if isinstance(module, _CONTAINERS) or not is_block:
            return taken
        found.append(module)
        return size

    if not callable(policy):
        raise ConfigError(
            f"auto_wrap_policy is a {type(policy).__name__}. Give a policy's name, or a function "
            "of (module, recurse, nonwrapped_numel)."
        )
    visit(model)
    return found
