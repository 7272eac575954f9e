"""Decides each setting from the sources that name it."""

import json
import os
from dataclasses import asdict
from typing import Any, get_args

from nbaccel._config.settings import MixedPrecision, Settings
from nbaccel.errors import ConfigError

_LAUNCHED = "NBACCEL_LAUNCH_SETTINGS"


def resolve(**arguments: Any) -> Settings:
    """The settings in force, where each of `arguments` that is not `None` wins."""
    values = json.loads(os.environ.get(_LAUNCHED, "{}"))
    values.update({key: value for key, value in arguments.items() if value is not None})
    settings = Settings(**values)
    if settings.mixed_precision not in get_args(MixedPrecision):
        raise ConfigError(f"mixed_precision={settings.mixed_precision!r} is not known.")
    return settings


def for_ranks(settings: Settings) -> dict[str, str]:
    """The environment that makes `resolve()` in a rank give `settings`."""
    return {_LAUNCHED: json.dumps(asdict(settings))}
