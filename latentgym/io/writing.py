"""Writes tables and trajectories."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from latentgym.core.files import PathLike, write_atomically
from latentgym.data.trajectory import Trajectory


def _as_text(value: object) -> object:
    """Keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_csv(frame: pd.DataFrame, path: PathLike | None) -> None:
    """Numbers at full precision, and all text as text. None stands for standard output."""
    safe = frame.apply(lambda column: column if column.dtype.kind in "fiub" else column.map(_as_text))
    with nullcontext(sys.stdout) if path is None else write_atomically(path) as target:
        safe.rename(columns=_as_text).to_csv(target, index=False, lineterminator="\n")


def write_signals(frame: pd.DataFrame, path: PathLike) -> None:
    """`write_csv` for a long frame of floats, which Arrow formats ten times as fast as pandas."""
    rows = pa.table([pa.array(column) for _, column in frame.items()], names=list(frame))
    with write_atomically(path) as temporary:
        write_csv(frame[:0], temporary)  # Arrow would quote every name
        with temporary.open("ab") as file:
            pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(include_header=False, null_string="NaN"))


def make_signal_frame(dt: float | None, *blocks: tuple[Iterable[str], np.ndarray]) -> pd.DataFrame:
    """Named signals side by side, after a time column if there is a sample time."""
    frame = pd.concat([pd.DataFrame(values, columns=list(names)) for names, values in blocks], axis=1)
    if dt is not None:
        frame.insert(0, "time", np.round(np.arange(len(frame)) * dt, 12 - int(np.log10(dt))), allow_duplicates=True)
    return frame


def write_trajectory(run: Trajectory, path: PathLike) -> None:
    """As .npz or .csv; `lg.read` gives back the same `u`, `y` and `dt`."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npz":
        run.save(path)
    elif suffix == ".csv":
        write_signals(make_signal_frame(run.dt, (run.input_names, run.u), (run.output_names, run.y)), path)
    else:
        raise ValueError(f"Cannot write {path}: the name must end in .npz or .csv.")
