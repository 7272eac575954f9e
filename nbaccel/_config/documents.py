"""Parses the bytes of a YAML or JSON file into plain data, within fixed limits."""

import json
import math
from collections.abc import Iterable
from typing import Any

import charset_normalizer
import yaml

from nbaccel._config.values import Invalid, is_blank, shown

MAX_DEPTH = 10
MAX_VALUES = 2_000

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."
_TOO_MANY = f"it holds more than {MAX_VALUES} values."
_NOT_TEXT = "it is not a text file, or its encoding cannot be decoded. Save it as UTF-8."

# Settings are too short to tell code pages apart: left to guess, the library reads a Western path
# as Polish or Chinese. Latin-1 takes any byte, so a comment may be in any code page.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]

# Word processors and web pages put these in place of the plain characters.
_LOOKALIKES = str.maketrans("\u00a0\u2018\u2019\u201c\u201d", " ''\"\"", "\u200b\ufeff")
# YAML forbids these control characters even in a comment, where another code page leaves them.
_CONTROLS = dict.fromkeys(range(0x80, 0xA0), "\N{REPLACEMENT CHARACTER}")


def parse(data: bytes) -> dict[Any, Any]:
    """The file's mapping. YAML's scalars stay text, so that `no` and `010` are not converted."""
    text = _decode(data)
    try:
        # YAML is nearly a superset of JSON, but forbids its tabs.
        document = json.loads(text, object_pairs_hook=_mapping)
    except RecursionError:
        raise Invalid(_TOO_DEEP) from None
    except ValueError:
        document = _yaml(text)
    _check_size(document)
    if is_blank(document):
        return {}
    if not isinstance(document, dict):
        raise Invalid(f"expected lines of `key: value`, but found {shown(document)}.")
    return document


def _decode(data: bytes) -> str:
    # With no sample to score and no limit on its score, the first encoding that fits is the best.
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise Invalid(_NOT_TEXT)
    return str(match)


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for key, value in pairs:
        if key in result:
            # Aliases can make values that take for ever to compare.
            _check_size([result[key], value])
            if result[key] != value:
                raise Invalid(f"{shown(key)} is given twice, with different values.")
        result[key] = value
    return result


class _Loader(yaml.BaseLoader):
    """Builds only text, lists and mappings, whatever tags the file has."""

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            # PyYAML hands the digits of an escape or a directive to `chr` and `int` unchecked.
            problem = "an escape or a number is out of range"
            raise Invalid(f"line {self.line + 1}: not valid YAML or JSON ({problem}).") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = self.construct_pairs(node, deep=True)
        if not all(isinstance(key, str) for key, _ in pairs):
            raise Invalid(f"line {node.start_mark.line + 1}: a key is not a plain name.")
        own = _mapping(pairs)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            if not isinstance(base, dict):
                raise Invalid(f"line {node.start_mark.line + 1}: `<<` needs a mapping.")
            own = base | own
        return own


def _yaml(text: str) -> Any:
    lines = text.translate(_LOOKALIKES | _CONTROLS).splitlines()
    text = "\n".join(line.expandtabs(4) for line in lines)
    try:
        # Building recurses, so the limits are checked on the flat stream of events first.
        depth = 0
        for count, event in enumerate(yaml.parse(text, Loader=_Loader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > 2 * MAX_VALUES:
                raise Invalid(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        documents = [found for found in yaml.load_all(text, Loader=_Loader) if found]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Invalid(f"{line}not valid YAML or JSON ({error.problem}).") from None
    except yaml.YAMLError:
        raise Invalid(_NOT_TEXT) from None
    if len(documents) > 1:
        raise Invalid("it holds several YAML documents. Keep one.")
    return documents[0] if documents else None


def _check_size(document: Any) -> None:
    """Apply the limits to the document with its aliases expanded."""
    pending, count = [(document, 1)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list):
            count += len(value)
            if depth > MAX_DEPTH or count > MAX_VALUES:
                raise Invalid(_TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
            children = value.values() if isinstance(value, dict) else value
            pending.extend((child, depth + 1) for child in children)
