"""Lightning's `Trainer` and `Fabric`, which in a rank join the ranks that are already running."""

import copyreg
import functools
import os
import re
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from nbaccel._libraries.refusal import refuse_for_several
from nbaccel._runtime import events, topology
from nbaccel._tracking.hub import Trackers
from nbaccel.errors import ConfigError

_STARTS_PROCESSES = re.compile("^ddp_(notebook|fork|spawn)", re.IGNORECASE)

_charts: WeakKeyDictionary[Any, "_ChartLogger"] = WeakKeyDictionary()
_perhaps_alone_by_mistake: WeakSet[Any] = WeakSet()


def reduce(value: Any, kinds: set[str], ranks: int | None) -> Any:
    if kinds & {"Trainer", "Fabric"}:
        refuse_for_several(value, ranks, "create it. The model and the data can be sent")
    if "LightningDataModule" in kinds and vars(value).get("trainer") is not None:
        # A LightningModule leaves its trainer behind by itself.
        state = getattr(value, "__getstate__", lambda: vars(value))()
        return vars(copyreg)["__newobj__"], (type(value),), {**state, "trainer": None}
    return None


def patch(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".trainer.trainer").removesuffix(".fabric")
    # Its default would delete WORLD_SIZE after `fit`, or take a SLURM job's tasks for the ranks.
    environments = import_module(f"{package}.plugins.environments")
    environments.TorchElasticEnvironment.detect = staticmethod(lambda: True)
    if module.__name__.endswith(".fabric"):
        _join_the_ranks(module.Fabric)
        _chart_fabric(module.Fabric)
    else:
        _join_the_ranks(module.Trainer)
        _chart_trainer(import_module(f"{package}.trainer.connectors.logger_connector"))
        _mention_separate_copies(module.Trainer)


def _join_the_ranks(kind: Any) -> None:
    plain = kind.__init__

    @functools.wraps(plain)
    def __init__(self: Any, *args: Any, **given: Any) -> None:
        plain(self, *args, **_for_these_ranks(given))
        me, strategy = topology.current(), self.strategy
        if not hasattr(strategy, "cluster_environment"):
            if me.world_size > 1 and given.get("strategy", "auto") == "auto":
                _perhaps_alone_by_mistake.add(self)
        elif len(strategy.parallel_devices) != me.local_world_size:
            raise ConfigError(
                f"Lightning was given devices={given.get('devices')!r}, but {me.local_world_size} "
                "ranks run on this machine. Leave `devices` out, and choose with `num_processes`."
            )
        elif getattr(strategy.launcher, "_start_method", None):
            raise ConfigError(
                f"This {type(strategy).__name__} would start processes of its own, but the ranks "
                "are already running. Leave its `start_method` out."
            )

    kind.__init__ = __init__


def _for_these_ranks(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` arguments, where what was left to Lightning is what nbaccel has chosen."""
    me, chosen, strategy = topology.current(), dict(given), given.get("strategy", "auto")
    if isinstance(strategy, str):
        chosen["strategy"] = _STARTS_PROCESSES.sub("ddp", strategy)
    elif not hasattr(strategy, "cluster_environment") or strategy.parallel_devices:
        return chosen  # It has its devices.
    if given.get("devices", "auto") in ("auto", -1, "-1") and strategy != "single_device":
        chosen["devices"] = me.local_world_size
    if chosen.get("devices") != 1 or me.local_world_size == 1:
        chosen.setdefault("num_nodes", me.world_size // me.local_world_size)
    is_named = given.get("accelerator", "auto") != "auto" or getattr(strategy, "accelerator", None)
    if not is_named and os.environ.get("ACCELERATE_USE_CPU") == "true":  # set for CPU ranks
        chosen["accelerator"] = "cpu"
    return chosen


def _mention_separate_copies(kind: Any) -> None:
    plain = kind.fit

    @functools.wraps(plain)
    def fit(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in _perhaps_alone_by_mistake:
            note = (
                "With one device, each rank's Lightning Trainer trains its own copy of the model "
                "on all of the data. Leave `devices` out to train one model on all ranks. If "
                "separate copies are meant, pass strategy=SingleDeviceStrategy(device)."
            )
            events.emit(events.Note(note))
        return plain(self, *args, **kwargs)

    kind.fit = fit


class _ChartLogger:
    def __init__(self) -> None:
        self._trackers = Trackers(None, None, re.compile("epoch"))

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._trackers.log(metrics, step, None)

    def save(self) -> None:
        pass


def _logger_of(owner: Any) -> _ChartLogger:
    return _charts.get(owner) or _charts.setdefault(owner, _ChartLogger())


def _chart_trainer(module: ModuleType) -> None:
    """Ours is a logger only while values are handed out: the first one decides where files go."""
    connector = vars(module)["_LoggerConnector"]
    plain = connector.log_metrics

    @functools.wraps(plain)
    def log_metrics(self: Any, *args: Any, **kwargs: Any) -> None:
        own = self.trainer.loggers
        self.trainer.loggers = [*own, _logger_of(self.trainer)]
        try:
            plain(self, *args, **kwargs)
        finally:
            self.trainer.loggers = own

    connector.log_metrics = log_metrics


def _chart_fabric(kind: Any) -> None:
    plain = kind.log_dict

    @functools.wraps(plain)
    def log_dict(self: Any, metrics: Mapping[str, Any], step: int | None = None) -> None:
        plain(self, metrics, step)
        _logger_of(self).log_metrics(metrics, step)

    kind.log_dict = log_dict
