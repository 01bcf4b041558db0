"""Opens each kind of source as a `Table`."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet
lazy import scipy.io

from latentgym.core.archive import HEADER, decode_archive, open_arrays, report_corruption
from latentgym.core.files import validate_input_path
from latentgym.core.limits import MAX_VALUES
from latentgym.core.runtime import import_optional
from latentgym.data.channels import normalize_name, select_channels
from latentgym.data.trajectory import Trajectory
from latentgym.io.arrays import tabulate_arrays
from latentgym.io.table import Table, make_position_names, split_unit
from latentgym.io.text import read_cells, read_text_file
from latentgym.persistence.schema import from_record


def open_source(
    source: Any, expected: Sequence[str], decimal: str | None, sheet: str | int | None
) -> Table | Trajectory:
    if sheet is not None and (isinstance(source, pd.DataFrame) or not str(source).lower().endswith((".xlsx", ".xlsm"))):
        raise ValueError("sheet applies only to a workbook (.xlsx).")
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "The DataFrame", 0, decimal)
    if not isinstance(source, str | Path) and not hasattr(source, "__fspath__"):
        raise ValueError(f"Expected a file's path or a DataFrame, not {type(source).__name__}.")
    path = validate_input_path(source)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _read_npz(path, expected)
    if suffix in (".xls", ".ods", ".npy", ".json"):
        raise ValueError(f"Cannot read {suffix} files; save {path.name} as CSV, xlsx, Parquet, .npz or .mat.")
    reader = {
        ".mat": _read_mat,
        ".parquet": _read_parquet,
        ".pq": _read_parquet,
        ".xlsx": _read_xlsx,
        ".xlsm": _read_xlsx,
    }
    if suffix not in reader:
        return read_text_file(path, expected, decimal)
    try:
        content = reader[suffix](path)
    except ImportError:
        raise
    except Exception as error:  # each engine has its own errors for a damaged file
        raise ValueError(f"Cannot read {path} as a {suffix} file: {error}") from None
    if suffix == ".mat":
        return tabulate_arrays(content, str(path), expected)
    if reader[suffix] is _read_xlsx:
        return read_cells(_choose_sheet(content, path, expected, sheet), str(path), expected, decimal)
    return _from_frame(content, str(path), 1, decimal)


def from_trajectory(run: Trajectory, source: str) -> Table:
    names = [*run.input_names, *run.output_names]
    return Table(
        source,
        pd.DataFrame(np.hstack([run.u, run.y])),
        names,
        dt=run.dt,
        counter_positions=(),
        strictly_proper=run.strictly_proper,
    )


def _read_npz(path: Path, expected: Sequence[str]) -> Table | Trajectory:
    with open_arrays(path) as bundle:
        if HEADER not in list(bundle):
            with report_corruption(path):
                arrays = dict(bundle)
            return tabulate_arrays(arrays, str(path), expected)
        if not isinstance(content := decode_archive(bundle, path, from_record), Trajectory):
            raise ValueError(f"{path} holds a saved model, not data; open it with lg.load.")
        return content


def _read_mat(path: Path) -> Any:
    try:
        if sum(np.prod(shape, dtype=float) for _, shape, _ in scipy.io.whosmat(path)) > MAX_VALUES:
            raise ValueError(f"it is past the limit of {MAX_VALUES:,} values.")
        return scipy.io.loadmat(path, simplify_cells=True)
    except NotImplementedError:
        raise ValueError("it is in the v7.3 format; in MATLAB, save it with '-v7'.") from None


def _read_parquet(path: Path) -> Any:
    about = pyarrow.parquet.read_metadata(path)
    if about.num_rows * about.num_columns > MAX_VALUES:
        raise ValueError(f"it is past the limit of {MAX_VALUES:,} values.")
    return pd.read_parquet(path)


def _read_xlsx(path: Path) -> Any:
    import_optional("openpyxl", "xlsx")
    with zipfile.ZipFile(path) as bundle:
        if sum(entry.file_size for entry in bundle.infolist()) > MAX_VALUES:
            raise ValueError("it unpacks to more than 1 GB; export it as CSV.")
    return pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)


def _choose_sheet(
    sheets: Mapping[str, pd.DataFrame], path: Path, expected: Sequence[str], sheet: str | int | None
) -> pd.DataFrame:
    """Return the given sheet; or else the only one with a table of numbers and the expected names."""
    if sheet is not None:
        key = int(sheet) if isinstance(sheet, str) and sheet.isdecimal() and sheet not in sheets else sheet
        return list(sheets.values())[int(select_channels(key, list(sheets), "sheet").argmax())]

    def has_names(cells: pd.DataFrame) -> bool:
        present = {normalize_name(split_unit(str(cell))[0]) for cell in cells.head(200).to_numpy().ravel()}
        return all(normalize_name(split_unit(name)[0]) in present for name in expected)

    tables = {
        name: cells
        for name, cells in sheets.items()
        if cells.tail(50).apply(pd.to_numeric, errors="coerce").notna().any(axis=1).sum() >= min(5, len(cells) - 1) > 0
    }
    tables = {name: cells for name, cells in tables.items() if has_names(cells)} or tables
    if len(tables) > 1:
        raise ValueError(f"{path} has numbers on several sheets, {list(tables)}; choose one with sheet (--sheet).")
    return next(iter((tables or sheets).values()))


def _from_frame(frame: pd.DataFrame, source: str, first_row: int, decimal: str | None) -> Table:
    names = [str(name).strip() for name in frame.columns]
    if frame.columns.equals(pd.RangeIndex(len(names))):
        names = make_position_names(len(names))
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    frame = frame.set_axis(range(len(names)), axis=1).set_axis(pd.RangeIndex(first_row, first_row + len(frame)))
    table = Table(source, frame, names, decimal=decimal or ".")
    # The index may be the clock, or may show that rows were dropped.
    if index.nlevels > 1 or index.name or not index.equals(pd.RangeIndex(len(frame))) or index.dtype.kind == "f":
        table.index_position, table.counter_positions = len(names), (0, len(names))
        for level in map(index.get_level_values, range(index.nlevels)):
            table.frame[len(names)] = level.array
            names.append(str(level.name or ("time" if level.dtype.kind in "mMf" else "index")))
    return table
