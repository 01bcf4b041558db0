"""Named arrays, in .mat and .npz files, as a table."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import scipy.io

from latentgym.core.archive import HEADER, count_values, decode_archive, open_arrays, report_corruption
from latentgym.core.files import report_unreadable
from latentgym.core.validation import require_value_count
from latentgym.data.channels import make_default_names, normalize_name
from latentgym.data.trajectory import Trajectory
from latentgym.io.options import ReadOptions
from latentgym.io.table import Table
from latentgym.io.time_names import may_name_time
from latentgym.persistence.schema import from_record

type NamePath = tuple[str, ...]

SAMPLE_TIME_NAMES = ("dt", "DT", "Ts", "ts", "TS")  # but dT is a difference of temperatures


def read_npz(path: Path, options: ReadOptions) -> Table | Trajectory:
    """Return the plain arrays of an .npz file, or the Trajectory that it was saved from."""
    with open_arrays(path) as bundle:
        if HEADER in list(bundle):
            if not isinstance(content := decode_archive(bundle, path, from_record), Trajectory):
                raise ValueError(f"{path} holds a saved model, not data; open it with lg.load.")
            return content
        with report_corruption(path):
            sizes = {name: count_values(bundle, name) for name in bundle}
        needed = _select_variables(sizes, str(path), options)
        with report_corruption(path):
            variables = {name: bundle[name] for name in needed}
    return _tabulate_arrays(variables, str(path), options)


def read_mat(path: Path, options: ReadOptions) -> Table:
    """Return the arrays of a .mat file, up to version 7."""
    with report_unreadable(path, ".mat"), path.open("rb") as file:
        version = scipy.io.matlab.matfile_version(path)[0]
        if version == 2:
            raise ValueError("it is in the v7.3 format; in MATLAB, save it with '-v7'.")
        sizes: dict[str, int] = {}
        for part in [each for _, each in scipy.io.matlab.varmats_from_mat(file)] if version else [file]:
            with suppress(TypeError):  # a MATLAB object, such as a string or a table, has no shape
                sizes |= {name: math.prod(shape) for name, shape, _ in scipy.io.whosmat(part)}
        needed = _select_variables(sizes, "it", options)
        variables = scipy.io.loadmat(path, variable_names=needed, simplify_cells=True)
    return _tabulate_arrays(variables, str(path), options)


def _select_variables(sizes: dict[str, int], source: str, options: ReadOptions) -> list[str]:
    """Return the expected variables, with possible times, scalars and structs; all if one is not found."""
    keys = [normalize_name(key) for key in options.expected_names]
    matches = [[name for name in sizes if key.startswith(normalize_name(name))] for key in keys]
    needed = list(sizes)
    if options.outputs is not None and matches and all(matches):
        needed = [name for name in sizes if sizes[name] == 1 or may_name_time(name) or any(name in m for m in matches)]
    require_value_count(sum(sizes[name] for name in needed), source)
    return needed


def _tabulate_arrays(variables: Mapping[str, Any], source: str, options: ReadOptions) -> Table:
    """Return the arrays that belong with the expected ones as columns; those of `y` (T, 2) are y1 and y2.

    Fields of structs go by dotted names, or by any unique ending of one.
    """
    arrays = dict(_flatten(variables, ()))
    signals = [path for path, value in arrays.items() if value.size > 1]
    if not signals:
        raise ValueError(f"{source} holds no arrays of numbers.")
    found = [_resolve_name(key, signals, source) for key in options.expected_names]
    requested = dict(each for each in found if each)
    is_resolved = bool(found) and all(found)
    if is_resolved:  # a time or a sample time holds for its own struct and those within it
        scopes = {path[:depth] for path in requested for depth in range(len(path))}
        arrays = {path: value for path, value in arrays.items() if path[:-1] in scopes}
    is_time = {path: may_name_time(path[-1]) or requested.get(path, "") == options.time for path in arrays}
    times = [value for path, value in arrays.items() if is_time[path] and value.size == max(value.shape, default=0)]
    shapes = {name: arrays[path].shape for path, name in requested.items()}
    length = _find_length(shapes or {path[-1]: arrays[path].shape for path in signals}, times, source, bool(shapes))

    table = Table(source, pd.DataFrame(), [], counter_positions=())
    sample_times = [path for path in arrays if arrays[path].size == 1 and path[-1] in SAMPLE_TIME_NAMES]
    if sample_times and (dt := float(arrays[max(sample_times, key=len)].item())) > 0:  # MATLAB's -1 is unspecified
        table.dt = dt
    paths = [path for path in arrays if path in signals and length in arrays[path].shape]
    if len({path[:-1] for path in requested}) > 1:  # each struct's clock comes before its channels
        paths.sort(key=lambda path: (path[:-1], not is_time[path]))
    columns: list[np.ndarray] = []
    for path in paths:
        is_unique = sum(other[-1] == path[-1] for other in arrays) == 1
        is_short = (is_resolved and is_time[path]) or (is_unique and not found)
        name = requested.get(path, path[-1] if is_short else ".".join(path))
        block = np.atleast_2d(arrays[path].T if len(arrays[path]) == length else arrays[path])
        table.groups[name] = list(range(len(columns), len(columns) + len(block)))
        table.names += make_default_names(name, len(block)) if len(block) > 1 else [name]
        columns += list(block)
    table.frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    return table


def _find_length(shapes: dict[str, tuple[int, ...]], times: list[np.ndarray], source: str, is_strict: bool) -> int:
    """Return the number of samples: that of a time vector, or else the longest axis. `is_strict` checks all shapes."""
    longest = max(max(shape) for shape in shapes.values())
    lengths = [each.size for each in times if all(each.size in shape for shape in shapes.values())]
    if lengths or longest in [each.size for each in times] and not is_strict:
        return max(lengths or [longest])
    for name, shape in shapes.items():
        if longest in shape and shape[0] not in (1, longest):
            raise ValueError(f"{source}: {name!r} has shape {shape}, but without a time vector, time is axis 0.")
        if longest not in shape and is_strict:
            raise ValueError(f"{source}: the arrays have different lengths: {shapes}.")
    return longest


def _flatten(node: Any, path: NamePath) -> Iterator[tuple[NamePath, np.ndarray]]:
    if isinstance(node, list):  # an array of structs, numbered from 1 as in MATLAB
        node = {str(index): item for index, item in enumerate(node, 1)}
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _flatten(child, (*path, name))
    elif (value := np.asarray(node)).dtype.kind in "fiubmM" and value.ndim <= 2:
        yield path, value


def _resolve_name(key: str, paths: list[NamePath], source: str) -> tuple[NamePath, str] | None:
    """Return the array that `key` names, whole or as a numbered column, with the name to give it."""
    for name in (key.strip(), key.strip().rstrip("0123456789")):
        for form in (str, normalize_name):
            found = [path for path in paths if f".{form('.'.join(path))}".endswith(f".{form(name)}")]
            found = [path for path in found if form(".".join(path)) == form(name)] or found
            if len(found) > 1:
                raise ValueError(f"{source}: {key!r} is ambiguous; use one of {['.'.join(path) for path in found]}.")
            if found:
                return found[0], name
    return None
