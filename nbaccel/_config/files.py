"""Finds, reads and saves the config file."""

import copy
import errno
import functools
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from nbaccel._config import dialect, schema
from nbaccel._config.settings import Settings
from nbaccel._config.values import Invalid
from nbaccel.errors import ConfigError

VARIABLE = "NBACCEL_CONFIG_FILE"
MAX_BYTES = 64 * 1024

PathLike = str | os.PathLike[str]


def location(path: PathLike | None = None) -> Path:
    """`path`, else the file that the environment names, else the user's own."""
    if chosen := path or os.environ.get(VARIABLE):
        return Path(os.path.expanduser(chosen))
    home = os.environ.get("XDG_CONFIG_HOME", "")
    # The XDG specification says to ignore a relative path.
    folder = home if os.path.isabs(home) else os.path.expanduser("~/.config")
    return Path(folder, "nbaccel", "config.yaml")


def load(path: PathLike | None = None) -> dict[str, Any]:
    """The settings in the file. Only the user's own file, which nobody named, may be absent."""
    file = location(path)
    try:
        with open(file, "rb") as stream:
            settings = copy.deepcopy(_read(stream.read(MAX_BYTES + 1)))
    except OSError as error:
        # os.path.exists is also false under a home folder that this user cannot enter.
        if not (path or os.environ.get(VARIABLE) or os.path.exists(file)):
            return {}
        raise ConfigError(f"{file}: cannot read this config file: {error.strerror}.") from None
    except Invalid as problem:
        raise ConfigError(f"{file}: {problem}") from None
    _find_beside(file, settings.get("deepspeed_config", {}))
    return settings


@functools.lru_cache(maxsize=4)
def _read(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise Invalid(f"it is larger than {MAX_BYTES // 1024} KiB.")
    if not data:
        return {}
    # Here, so that a rank, which has no file to read, does not wait for YAML to load.
    from nbaccel._config import documents

    return dialect.translate(documents.parse(data))


def _find_beside(file: Path, deepspeed: dict[str, Any]) -> None:
    """Accelerate looks for DeepSpeed's JSON in the working folder; also look beside the config."""
    name = deepspeed.get("deepspeed_config_file")
    if name and not os.path.exists(name) and os.path.exists(file.parent / name):
        deepspeed["deepspeed_config_file"] = os.path.abspath(file.parent / name)


def save(settings: Settings, path: PathLike | None = None) -> Path:
    """Write what differs from the defaults. A reader sees the old file or the new, never part."""
    chosen = schema.clean(settings.chosen())
    if chosen.get("gpu_ids"):
        chosen["gpu_ids"] = list(chosen["gpu_ids"])
    file = location(path)
    if file.suffix.lower() == ".json":
        text = json.dumps(chosen, indent=2) + "\n"
    else:
        import yaml

        text = "# nbaccel's settings. `nbaccel env` shows those in force.\n"
        text += yaml.safe_dump(chosen, sort_keys=False) if chosen else ""
    try:
        write_atomically(file, text)
    except OSError as error:
        raise ConfigError(f"{file}: cannot save this config file: {error.strerror}.") from None
    return file


def write_atomically(path: Path, text: str) -> None:
    """Replace the file that `path` is or links to, keeping its permissions."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "x", encoding="utf-8") as stream:
            if path.exists():
                shutil.copymode(path, draft)
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
