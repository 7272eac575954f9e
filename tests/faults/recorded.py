"""The JSON form of snapshots that `tests/gpu/record.py` takes on the simulator."""

import dataclasses
import json
import os
from pathlib import Path

from nbaccel._protocol.messages import Snapshot
from nbaccel._runtime.flight_recorder import Channel, Operation
from nbaccel._runtime.sources import Frame

FILE = Path(__file__).with_name("recorded.json")
_CLASSES = {kind.__name__: kind for kind in (Snapshot, Channel, Operation, Frame)}


def encode(value):
    if isinstance(value, Frame):
        value = dataclasses.replace(value, filename=os.path.basename(value.filename))
    if isinstance(value, Snapshot):
        value = dataclasses.replace(value, stack=value.stack[-1:], cells={})
    if dataclasses.is_dataclass(value):
        given = (f for f in dataclasses.fields(value) if getattr(value, f.name) != f.default)
        return {type(value).__name__: {f.name: encode(getattr(value, f.name)) for f in given}}
    if isinstance(value, dict):
        return {"dict": encode(list(value.items()))}
    return list(map(encode, value)) if isinstance(value, list | tuple) else value


def _decode(value):
    if isinstance(value, dict):
        [(kind, content)] = value.items()
        if kind == "dict":
            return dict(_decode(content))
        return _CLASSES[kind](**{name: _decode(each) for name, each in content.items()})
    return tuple(map(_decode, value)) if isinstance(value, list) else value


def load(name):
    return _decode(json.loads(FILE.read_text())[name])
