"""Named arrays, as in .mat and .npz files, as a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentgym.data.channels import make_default_names, normalize_name
from latentgym.io.clocks import parse_time_name
from latentgym.io.table import Table

type NamePath = tuple[str, ...]


def tabulate_arrays(variables: Mapping[str, Any], source: str, expected: Sequence[str]) -> Table:
    """Return the arrays that belong with those named in `expected` as columns; those of `y` (T, 2) are y1 and y2.

    Fields of structs go by dotted names, or by any unique ending of one.
    """
    arrays = dict(_flatten(variables, ()))
    signals = [path for path, value in arrays.items() if value.size > 1]
    if not signals:
        raise ValueError(f"{source} holds no arrays of numbers.")
    requested = {path: name for key in expected for path, name in _resolve_name(key, signals, source)}
    if len(lengths := {max(arrays[path].shape) for path in requested}) > 1:
        raise ValueError(f"{source}: {list(requested.values())} have different lengths, {sorted(lengths)}.")
    length = lengths.pop() if requested else max(max(arrays[path].shape) for path in signals)
    # A time or a sample time holds for its own struct and those within it.
    is_resolved = bool(requested) and len(requested) >= len(set(expected))
    paths = [
        path for path in arrays if not is_resolved or any(other[: len(path) - 1] == path[:-1] for other in requested)
    ]
    if len({path[:-1] for path in requested}) > 1:  # each struct's clock comes before its channels
        paths.sort(key=lambda path: (path[:-1], parse_time_name(path[-1]) is None))
    table = Table(source, pd.DataFrame(), [], counter_positions=())
    columns: list[np.ndarray] = []
    sample_times = [path for path in paths if arrays[path].size == 1 and path[-1].lower() in ("dt", "ts")]
    if sample_times and (dt := float(arrays[max(sample_times, key=len)].item())) > 0:  # MATLAB's -1 is unspecified
        table.dt = dt
    for path in paths:
        value, is_unique = arrays[path], sum(other[-1] == path[-1] for other in paths) == 1
        is_short = (is_resolved and parse_time_name(path[-1]) is not None) or (is_unique and not expected)
        name = requested.get(path, path[-1] if is_short else ".".join(path))
        if value.size > 1 and length in value.shape:
            if value.ndim == 2 and len(value) not in (1, length):
                raise ValueError(f"{source}: {name!r} has shape {value.shape}, but time is axis 0; save it transposed.")
            block = value.reshape(length, -1).T
            table.groups[name] = list(range(len(columns), len(columns) + len(block)))
            table.names += make_default_names(name, len(block)) if len(block) > 1 else [name]
            columns += list(block)
    table.frame = pd.DataFrame(dict(enumerate(columns)))
    return table


def _flatten(node: Any, path: NamePath) -> Iterator[tuple[NamePath, np.ndarray]]:
    if isinstance(node, list):  # an array of structs, numbered from 1 as in MATLAB
        node = {str(index): item for index, item in enumerate(node, 1)}
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _flatten(child, (*path, name))
    elif (value := np.asarray(node)).dtype.kind in "fiubM" and value.ndim <= 2:
        yield path, value


def _resolve_name(key: str, paths: list[NamePath], source: str) -> list[tuple[NamePath, str]]:
    """Return the array that `key` names, whole or as a numbered column, with the name to give it."""
    for name in (key.strip(), key.strip().rstrip("0123456789")):
        for form in (str, normalize_name):
            found = [path for path in paths if f".{form('.'.join(path))}".endswith(f".{form(name)}")]
            found = [path for path in found if form(".".join(path)) == form(name)] or found
            if len(found) > 1:
                raise ValueError(f"{source}: {key!r} is ambiguous; use one of {['.'.join(path) for path in found]}.")
            if found:
                return [(found[0], name)]
    return []
