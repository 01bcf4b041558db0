"""Opens each kind of source as a `Table`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet

from latentgym.core.files import report_unreadable, validate_input_path
from latentgym.core.validation import require_value_count
from latentgym.data.trajectory import Trajectory
from latentgym.io.arrays import read_mat, read_npz
from latentgym.io.options import ReadOptions
from latentgym.io.table import Table, make_position_names
from latentgym.io.text import read_text_file
from latentgym.io.workbook import read_workbook


def open_source(source: Any, options: ReadOptions) -> Table | Trajectory:
    """Return the table in a file or a DataFrame, or the Trajectory that a file was saved from."""
    if isinstance(source, pd.DataFrame):
        options.refuse(("sheet", "header_row", "delimiter", "encoding"), "the source is a DataFrame")
        return _convert_frame(source, "The DataFrame", 0, options)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"Expected a file's path or a DataFrame, not {type(source).__name__}.")
    path = validate_input_path(source)
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".npy", ".json"):
        raise ValueError(f"Cannot read {suffix} files; save {path.name} as CSV, xlsx, Parquet, .npz or .mat.")
    if suffix in (".xlsx", ".xlsm"):
        options.refuse(("delimiter", "encoding"), f"{path} is not text")
        return read_workbook(path, options)
    options.refuse(("sheet",), f"{path} is not a workbook (.xlsx)")
    if reader := {".npz": read_npz, ".mat": read_mat, ".parquet": _read_parquet, ".pq": _read_parquet}.get(suffix):
        options.refuse(("header_row", "delimiter", "encoding"), f"{path} is not text")
        return reader(path, options)
    return read_text_file(path, options)


def convert_trajectory(run: Trajectory, source: str) -> Table:
    """Return a saved run as a table, from which channels can be selected."""
    frame = pd.DataFrame(np.hstack([run.u, run.y]))
    names = [*run.input_names, *run.output_names]
    return Table(
        source,
        frame,
        names,
        dt=run.dt,
        counter_positions=(),
        strictly_proper=run.strictly_proper,
        time_unit=run.time_unit,
    )


def _read_parquet(path: Path, options: ReadOptions) -> Table:
    with report_unreadable(path, "Parquet"):
        metadata = pyarrow.parquet.read_metadata(path)
        require_value_count(metadata.num_rows * metadata.num_columns, "it")
        frame = pd.read_parquet(path)
    return _convert_frame(frame, str(path), 1, options)


def _convert_frame(frame: pd.DataFrame, source: str, first_row: int, options: ReadOptions) -> Table:
    names = [str(name).strip() for name in frame.columns]
    if frame.columns.equals(pd.RangeIndex(len(names))):
        names = make_position_names(len(names))
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    frame = frame.set_axis(range(len(names)), axis=1).set_axis(pd.RangeIndex(first_row, first_row + len(frame)))
    table = Table(source, frame, names, decimal=options.decimal or ".")
    # The index may be the clock, or may show that rows were dropped.
    if index.nlevels > 1 or index.name or not index.equals(pd.RangeIndex(len(frame))) or index.dtype.kind == "f":
        table.index_position = len(names)
        table.counter_positions = (0, len(names))
        for level in map(index.get_level_values, range(index.nlevels)):
            table.frame[len(names)] = level.array
            names.append(str(level.name or "index"))
    return table
