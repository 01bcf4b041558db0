"""`lg.read`. The parsers, and pandas with them, load only when it is called."""

from typing import Any, overload

lazy import pandas as pd

from latentgym.core.files import PathLike
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.io.options import ReadOptions
lazy from latentgym.io.assembly import read_run


@overload
def read(source: PathLike | pd.DataFrame, *arguments: Any, **options: Any) -> Trajectory: ...
@overload
def read(source: list[Any] | tuple[Any, ...], *arguments: Any, **options: Any) -> list[Trajectory]: ...
def read(
    source: Any,
    inputs: Any = None,
    outputs: Any = None,
    time: Any = None,
    *,
    dt: float | None = None,
    decimal: str | None = None,
    resample: bool = False,
    sheet: str | int | None = None,
    time_unit: str | None = None,
    time_format: str | None = None,
    timezone: str | None = None,
    header_row: int | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Trajectory | list[Trajectory]:
    """Read a log file or a DataFrame. Every option that is left out is inferred from it.

    Args:
        source: delimited or aligned text (also compressed), xlsx, Parquet, .npz, .mat, or a pandas DataFrame; or a
            list of them.
        inputs: column names, tags or 0-based positions. Names match whatever their case, spaces or trailing unit.
        outputs: likewise. Both may be left out for columns named u1, u2, ... and y1, y2, ...
        time: the column of times or timestamps; False ignores it. Dropped rows become gaps (NaN).
        dt: the sample time in seconds, in place of the one in the file; with `resample`, that of the new grid.
        decimal: "." or ",".
        resample: put irregular, mixed-rate or long-format data on one grid. Row t has each output's latest sample
            in (t - dt, t], or NaN, and each input's held value; a faster output is averaged over that interval,
            and a faster input over [t, t + dt).
        sheet: the name or 0-based index of a workbook's sheet.
        time_unit: of a time column of numbers: "ns", "us", "ms", "s", "min", "h" or "d".
        time_format: of timestamps, in the codes of `strptime`, such as "%d.%m.%Y %H:%M:%S".
        timezone: of timestamps without an offset, such as "Europe/Berlin".
        header_row: the row with the column names, counted from 1 as in an editor; 0 if there is none.
        delimiter: one character, "tab", or "space" for any run of white space.
        encoding: of a text file, such as "shift_jis".

    Returns:
        A Trajectory; for a list of sources, a list with one run each.

    Raises:
        ValueError: if the source is malformed, past a limit, or ambiguous. The message names the cause and, if there
            is one, the option that settles it.
    """
    options = ReadOptions(**{name: value for name, value in locals().items() if name != "source"})
    return read_runs(source, options) if isinstance(source, list | tuple) else read_run(source, options)


def read_runs(sources: Any, options: ReadOptions) -> list[Trajectory]:
    """Return a run per source, all with the same channels."""
    return as_runs([read_run(source, options) for source in sources])
