"""Makes, in one copy of a value, the changes that `fingerprints` has found in another."""

from collections import deque
from contextlib import suppress
from typing import Any

from nbaccel._serialization import fingerprints
from nbaccel._serialization.fingerprints import Action, Fingerprint, Path, Step, is_a


def spell(name: str, path: Path) -> str:
    """The Python expression for the part of variable `name` at `path`, as far as there is one."""
    for way, key in path:
        if way not in ("attr", "field", "item", "index"):
            break
        name += f".{key}" if way in ("attr", "field") else f"[{key!r}]"
    return name


def look_up(value: Any, path: Path) -> Any:
    for way, key in path:
        match way:
            case "attr":
                value = vars(value)[key]
            case "field":
                value = getattr(value, key)
            case "cell":
                value = _cell(value, key).cell_contents
            case "data":
                value = value.detach()
            case "tail":
                value = list(value[key:])
            case "order":
                value = list(value)
            case _ if isinstance(value, dict) and key not in value:  # a `defaultdict` would add it
                raise KeyError(key)
            case _:
                value = value[key]
    return value


def apply(root: Any, path: Path, action: Action, value: Any) -> None:
    """Raises if `root` has no such place. `path` is not empty."""
    owner, step = look_up(root, path[:-1]), path[-1]
    if action == "remove":
        _remove(owner, step)
    elif action == "set" or not _refill_part(owner, step, value):
        _set(owner, step, value)


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _set(owner: Any, step: Step, value: Any) -> None:
    way, key = step
    match way:
        case "attr" if not isinstance(owner, type):
            vars(owner)[key] = value
        case "attr" | "field":
            setattr(owner, key, value)
        case "cell":
            _cell(owner, key).cell_contents = value
        case "data":
            owner.data = value.to(owner.device)
        case "tail":
            owner[key:] = value
        case "order":
            for each in dict.fromkeys([*filter(owner.__contains__, value), *owner]):
                owner[each] = owner.pop(each)
        case _:
            owner[key] = value


def _remove(owner: Any, step: Step) -> None:
    way, key = step
    with suppress(KeyError, AttributeError):
        match way:
            case "attr" if isinstance(owner, type):
                delattr(owner, key)
            case "attr":
                del vars(owner)[key]
            case "cell":
                del _cell(owner, key).cell_contents
            case _:
                del owner[key]


def _refill_part(owner: Any, step: Step, value: Any) -> bool:
    if is_a(owner, "pandas", "DataFrame"):
        return False
    try:
        return refill(look_up(owner, (step,)), value)
    except LookupError:
        return False


def refill(old: Any, new: Any) -> bool:
    """Give `old` the contents of `new`, so that whatever refers to it follows. It may refuse."""
    kind = type(old)
    if fingerprints.is_layer(old):
        old.__class__ = type(new)  # a lazy or a parametrized layer changes its class
        return refill(vars(old), vars(new))
    if old is new or kind is not type(new):
        return old is new
    if isinstance(old, list | bytearray):
        old[:] = new
    elif isinstance(old, dict | set | deque):
        old.clear()
        old.extend(new) if isinstance(old, deque) else old.update(new)
    elif is_a(old, "numpy", "ndarray") or is_a(old, "torch", "Tensor"):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        try:
            (old if is_a(old, "numpy", "ndarray") else old.data)[...] = new
        except (TypeError, ValueError, RuntimeError):  # sparse, read-only or expanded
            return False
    elif is_a(old, "torch", "Generator"):
        old.set_state(new.get_state())
    elif is_a(old, "numpy.random", "Generator"):
        old.bit_generator.state = new.bit_generator.state
    elif fingerprints.has_own_state(kind) and hasattr(old, "__setstate__"):
        old.__setstate__(new.__getstate__())
    else:
        return fingerprints.is_plain(old) and refill(vars(old), vars(new))
    return True


def touches(before: Fingerprint | None, now: Fingerprint | None, path: Path) -> bool:
    """Whether the part at `path` is not what it was."""
    if before is None or now is None:
        return before is not now
    if not path or before.parts is None or now.parts is None or before.digest != now.digest:
        return any(fingerprints.differences(before, now, by_identity=False))
    way, key = path[0]
    if way == "order":
        return False
    if way == "tail":
        steps = [s for s in {**before.parts, **now.parts} if s[0] == "index" and s[1] >= key]
        is_resized = len(before.parts) != len(now.parts)
        return is_resized or any(touches(before.parts.get(s), now.parts.get(s), ()) for s in steps)
    return touches(before.parts.get(path[0]), now.parts.get(path[0]), path[1:])


def graft(before: Fingerprint, now: Fingerprint, path: Path) -> Fingerprint:
    """`before`, but with the part at `path` as it is `now`."""
    if not path or before.parts is None or now.parts is None:
        return now
    parts, step = dict(before.parts), path[0]
    if step[0] == "order":
        parts = {**{each: parts[each] for each in now.parts if each in parts}, **parts}
    elif step[0] == "tail":
        parts = {s: part for s, part in parts.items() if s[0] != "index" or s[1] < step[1]}
        parts.update({s: p for s, p in now.parts.items() if s[0] == "index" and s[1] >= step[1]})
    elif step not in now.parts:
        parts.pop(step, None)
    else:
        parts[step] = graft(parts.get(step, now.parts[step]), now.parts[step], path[1:])
    return Fingerprint(before.digest, parts, before.identity)
