"""Notices when a rank's optimizer is left pointing at a model that has been replaced."""

from collections.abc import Collection
from weakref import WeakKeyDictionary

from torch.nn import Module
from torch.optim import Optimizer

from nbaccel._launch.rank import Rank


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
            name: set(map(id, value.parameters()))
            for name, value in variables
            if optimizers and issubclass(type(value), Module) and name != "_"
        }
        warnings = []
        for name, optimizer in optimizers.items():
            if name in about_to_go or name == "_":
                continue
            trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
            now = {model for model, parameters in models.items() if parameters & trained}
            replaced = (self._models.get(optimizer, set()) - now) & models.keys()
            self._models[optimizer] = now
            warnings += [
                f"`{model}` has been replaced, but the ranks' `{name}` still points at the "
                f"old one, and will not train it. Build and prepare a new `{name}`."
                for model in sorted(replaced)
            ]
        return warnings
