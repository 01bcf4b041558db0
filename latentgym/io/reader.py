"""`lg.read`. The parsers, and pandas with them, load only when it is called."""

from typing import Any, overload

lazy import pandas as pd

from latentgym.core.files import PathLike
from latentgym.core.validation import as_choice, as_optional_flag, as_positive
from latentgym.data.trajectory import Trajectory, as_runs
lazy from latentgym.io.assembly import ReadRequest, read_run


@overload
def read(source: PathLike | pd.DataFrame, *arguments: Any, **options: Any) -> Trajectory: ...
@overload
def read(source: list[Any] | tuple[Any, ...], *arguments: Any, **options: Any) -> list[Trajectory]: ...
def read(
    source: Any,
    inputs: Any = None,
    outputs: Any = None,
    time: Any = None,
    dt: float | None = None,
    decimal: str | None = None,
    resample: bool = False,
    sheet: str | int | None = None,
) -> Trajectory | list[Trajectory]:
    """Return a Trajectory from a log file or a DataFrame; from a list of them, a list with one run each.

    Args:
        source: delimited or aligned text (also compressed), xlsx, Parquet, .npz, .mat, or a pandas DataFrame.
        inputs, outputs: column names, tags or 0-based positions. Names match whatever their case, spaces or
            trailing unit. Both may be left out for columns named u1, u2, ... and y1, y2, ...
        time: the column of times or timestamps. It is found if left out; False ignores it.
            Dropped rows become gaps (NaN), and irregular time is an error.
        dt: the sample time in seconds, in place of the one in the file; with `resample`, that of the new grid.
        decimal: "." or ",", where the file leaves it unclear.
        resample: put irregular, mixed-rate or long-format data on one grid. Row t has each output's latest sample
            in (t - dt, t], or NaN, and each input's held value; a faster output is averaged over that interval,
            and a faster input over [t, t + dt).
        sheet: the name or 0-based index of a workbook's sheet.
    """
    runs = read_runs(
        source if isinstance(source, list | tuple) else [source], inputs, outputs, time, dt, decimal, resample, sheet
    )
    return runs if isinstance(source, list | tuple) else runs[0]


def read_runs(sources: Any, *arguments: Any, **options: Any) -> list[Trajectory]:
    """Return a run per source, for the fields of a `ReadRequest`."""
    request = ReadRequest(*arguments, **options)
    if request.decimal is not None:
        as_choice(request.decimal, "decimal mark", (".", ","))
    if request.dt is not None:
        as_positive(request.dt, "dt")
    if as_optional_flag(request.resample, "resample") and request.time is False:
        raise ValueError("resample needs the time column, which time=False (--no-time) ignores.")
    return as_runs([read_run(source, request) for source in sources])
