"""Parses the bytes of a YAML or JSON file into plain data, within fixed limits."""

import codecs
import json
from collections.abc import Iterable
from typing import Any

import yaml

from nbaccel._config.values import Invalid, is_blank, shown

MAX_DEPTH = 10
MAX_VALUES = 2_000

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep."
_TOO_MANY = f"it holds more than {MAX_VALUES} values."

# Word processors and web pages put these in place of the plain characters.
_LOOKALIKES = str.maketrans("\u00a0\u2018\u2019\u201c\u201d", " ''\"\"", "\u200b\ufeff")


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
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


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
    lines = text.translate(_LOOKALIKES).splitlines()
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
        raise Invalid("it is not a text file.") from None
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
