"""Notices when a rank's optimizer is left pointing at a model that has been replaced."""

import gc
from collections import Counter
from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from nbaccel._worker.rank import Rank


class Pairings:
    def __init__(self, rank: Rank) -> None:
        self._namespace = rank.namespace
        self._models: WeakKeyDictionary[Optimizer, set[str]] = WeakKeyDictionary()
        """The names of the models that each optimizer was last seen to train."""

    def review(self, about_to_go: Collection[str] = ()) -> list[str]:
        """A warning for each pair that has come apart since the last review."""
        variables = list(self._namespace.items())
        optimizers = {name: v for name, v in variables if issubclass(type(v), Optimizer)}
        models = {
            name: {id(each): each for each in value.parameters()}
            for name, value in variables
            if optimizers and issubclass(type(value), Module) and name != "_"
        }
        warnings = []
        for name, optimizer in optimizers.items():
            if name in about_to_go or name == "_":
                continue
            trained = {id(p): p for group in optimizer.param_groups for p in group["params"]}
            now = {model for model, own in models.items() if own.keys() & trained.keys()}
            replaced = (self._models.get(optimizer, set()) - now) & models.keys()
            if optimizer not in self._models and not now:
                replaced = _successors(list(trained.values()), models)
            self._models[optimizer] = now
            warnings += [
                f"`{model}` has been replaced, but the ranks' `{name}` still points at the "
                f"old one, and will not train it. Build and prepare a new `{name}`."
                for model in sorted(replaced)
            ]
        return warnings


def _successors(trained: list[Tensor], models: Mapping[str, Mapping[int, Tensor]]) -> set[str]:
    """For an optimizer whose model was replaced in the kernel, the models of that model's shape."""
    alike = {name for name, own in models.items() if _shapes(trained) <= _shapes(own.values())}
    if not (trained and alike):
        return set()
    # A layer or a variable holds a parameter under a name. An optimizer does not.
    tables = (each for each in gc.get_referrers(trained[0]) if isinstance(each, dict))
    is_named = any(v is trained[0] and type(k) is str for t in tables for k, v in t.items())
    return set() if is_named else alike


def _shapes(parameters: Collection[Tensor]) -> Counter[object]:
    return Counter(None if is_lazy(each) else each.shape for each in parameters)
