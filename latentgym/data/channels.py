"""Channel names, and selection by name or index."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from latentgym.core.validation import Array, Mask


def make_default_names(prefix: str, count: int) -> tuple[str, ...]:
    """Return `count` names such as u1, u2, ... for the `prefix` "u"."""
    return tuple(f"{prefix}{index + 1}" for index in range(count))


def normalize_name(name: str) -> str:
    """Return a channel name without letter case, spaces or underscores."""
    return "".join(name.casefold().replace("_", " ").split())


def as_channel_names(given: Sequence[str] | None, prefix: str, count: int, source: Any = None) -> tuple[str, ...]:
    """Return `count` distinct names: those given, those of the pandas object `source`, or the defaults."""
    if given is None:
        given = list(getattr(source, "columns", [getattr(source, "name", None)]))
        if not all(isinstance(name, str) for name in given):
            return make_default_names(prefix, count)
    names = (given,) if isinstance(given, str) else tuple(str(name) for name in given)
    if len(set(names)) != len(names) or len(names) != count:
        raise ValueError(f"{prefix} needs {count} distinct channel name(s), but got {list(names)}.")
    return names


def select_channels(keys: Any, names: Sequence[str], argument: str) -> Mask:
    """Return a mask over `names` from one name or 0-based index, or from several."""
    mask = np.zeros(len(names), dtype=bool)
    normalized = [normalize_name(name) for name in names]
    for key in [keys] if np.ndim(keys) == 0 else keys:
        if isinstance(key, str) and normalize_name(key) in normalized:
            mask[names.index(key) if key in names else normalized.index(normalize_name(key))] = True
        elif isinstance(key, Integral) and not isinstance(key, bool) and 0 <= int(key) < len(names):
            mask[int(key)] = True
        else:
            raise ValueError(f"{argument} has {key!r}, which is not a name or 0-based index of {list(names)}.")
    return mask


def reorder_channels(signal: Array, names: Sequence[str], expected: Sequence[str], kind: str) -> Array:
    """Return `signal` with its columns in the order of `expected`; by position if no name is shared."""
    if len(names) != len(expected):
        raise ValueError(f"Expected {len(expected)} {kind}(s), {list(expected)}, but the data have {list(names)}.")
    if set(names) != set(expected):
        names = [normalize_name(name) for name in names]
        expected = [normalize_name(name) for name in expected]
    if all(name == other or name not in expected for name, other in zip(names, expected, strict=True)):
        return signal
    if set(names) != set(expected):
        raise ValueError(f"The {kind}s {list(names)} do not match the expected {list(expected)}.")
    return np.ascontiguousarray(signal[:, [names.index(name) for name in expected]])
