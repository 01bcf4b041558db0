"""Finds a table's time columns, and converts them to seconds."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentgym.core.validation import Array
from latentgym.data.channels import normalize_name
from latentgym.data.time_units import TIME_UNITS
from latentgym.io.layout import STAMP
from latentgym.io.table import Table, split_unit
from latentgym.io.timestamps import (
    DAY,
    Instants,
    convert_datetimes,
    parse_compact,
    parse_dated,
    parse_time_of_day,
    unwrap_clock,
)

_SPELLINGS = {
    "ns": "ns nsec nanosecond",
    "us": "us μs usec μsec micro microsecond",
    "ms": "ms msec milli millisec millisecond",
    "s": "s sec second",
    "min": "min minute",
    "h": "h hr hour",
    "d": "d day",
}
_UNITS = {
    word + plural: unit
    for unit, words in _SPELLINGS.items()
    for word in words.split()
    for plural in ("", "s")[: 1 + (len(word) > 1)]
}
_SECONDS = {word: TIME_UNITS[unit] for word, unit in _UNITS.items()}
_TIME_NAME = re.compile(
    r"(?:elapsed|unix|epoch|utc|local)?(?:time(?:stamp)?|datetime|date|elapsed|epoch|zeit|temps)|t(?:out)?"
)
_NO_UNIT = frozenset({"", "utc", "gmt", "local", "unix", "epoch", "posix"})
_EPOCH_RANGE = (6e8, 4e9)  # seconds since 1970 for the years 1989 to 2096
_DAY_NUMBER_RANGES = ((2e4, 8e4), (6.9e5, 7.7e5), (2.4e6, 2.5e6))  # Excel, MATLAB, Julian


class Clock(NamedTuple):
    """A time column. Where `doubt` gives a reason, `seconds` is in an unknown unit."""

    position: int
    start: float
    seconds: Array
    doubt: str = ""
    is_counter: bool = False  # it shows dropped rows, and says nothing about the sample time
    unit: str | None = None  # a key of `TIME_UNITS`, if the column names one


def parse_time_name(name: str) -> str | None:
    """Return the unit ("" for none) if `name` is that of a time column, and else None."""
    stem, unit = split_unit(name)
    stem = re.sub(r"\.\d+$", "", normalize_name(stem))  # pandas numbers repeated names
    if _TIME_NAME.fullmatch(stem):
        return unit
    if stem in _SECONDS and len(stem) > 3 and stem.endswith("s"):
        return stem
    suffixes = (word for word in (*_SECONDS, *_NO_UNIT) if word and stem.endswith(word))
    # "ts" and "td" are more often a temperature than a time in seconds or days.
    is_separated = bool(re.search(r"\w[\s_/,]+\w", name)) or len(stem) > 2
    return next(
        (word for word in suffixes if is_separated and _TIME_NAME.fullmatch(stem[: -len(word)].rstrip("/,-"))), None
    )


def find_clock_positions(table: Table, channels: Sequence[int]) -> list[int] | None:
    """Return the time column of each channel, by name, unit or content; None if the table has none."""
    free = [position for position in range(len(table.names)) if position not in channels]
    found = [
        position for position in free if _is_time_column(table, position) or _get_owner(table, position) in channels
    ]
    if not found:
        return None
    # Adjacent columns describe one clock, such as Date, Time and Elapsed. Separated ones belong to their neighbours.
    groups = [group.tolist() for group in np.split(found, np.flatnonzero(np.diff(found) > 1) + 1)]
    leaders = [min(group, key=lambda position: _rank_time_column(table, position)) for group in groups]
    leaders = [each for each in leaders if not _is_short(table, each)] or leaders
    if leaders[0] < min(channels) and _get_owner(table, leaders[0]) != leaders[0] - 1:
        return [max(each for each in leaders if each < channel) for channel in channels]
    return [min((each for each in leaders if each > channel), default=leaders[-1]) for channel in channels]


def guess_clock(table: Table, channels: Sequence[int], has_sample_time: bool) -> Clock | None:
    """Return an evenly stepping index or first column as a clock. Given a sample time, only whole numbers count."""
    for position in table.counter_positions:
        column = table.column(position)
        if position in channels or column.dtype.kind not in "fiu" or len(column) < 3:
            continue
        values = column.to_numpy(dtype=float, na_value=np.nan)
        gaps, is_index = np.diff(values), position == table.index_position
        if is_index and (gaps > 0).all() and not (values % 1).any():
            return Clock(position, 0.0, values - values[0], is_counter=True)
        step = np.median(gaps)
        if step and np.mean(gaps / step > 0) > 0.9 and np.mean(np.abs(gaps / step - 1) < 0.1) > 0.5:
            is_whole = not (values % 1).any()
            if is_whole or not has_sample_time:
                is_counter = has_sample_time or bool(_get_unit(table, position)) or (is_whole and abs(step) == 1)
                return (
                    Clock(position, 0.0, values - values[0], is_counter=True)
                    if is_counter
                    else read_clock(table, position)
                )
    return None


def read_clock(table: Table, position: int) -> Clock:
    """Return the column at `position` as a clock; NaN where a cell is empty."""
    column, unit, doubt = table.column(position), _get_unit(table, position), ""
    if column.dtype.kind in "mM":
        instants = convert_datetimes(column)
    elif _holds_stamps(column):
        instants, doubt = _read_stamps(table, position, unit)
    else:
        instants, doubt = _read_numbers(table, position, unit)
    return Clock(position, instants.start, instants.seconds, doubt, unit=_UNITS.get(unit))


def _read_stamps(table: Table, position: int, unit: str) -> tuple[Instants, str]:
    text = _join_date_and_time(table, position)
    first = text.dropna().iloc[0]
    if not re.match(r"(?:\d+ days?,? )?\d+:", first):
        try:
            return parse_dated(text), ""
        except ValueError as error:
            raise ValueError(f"{table.locate(0, position)}: {error}.") from None
    is_pair, unit = bool(re.fullmatch(r"\d+:\d\d(?:[.,]\d+)?", first)), unit or normalize_name(table.names[position])
    starts_with_minutes = is_pair and (bool(re.search(r"m\w*:?ss|m\w*:s", unit)) or first[-3] != ":")
    seconds = parse_time_of_day(text, starts_with_minutes)
    doubt = ""
    if is_pair and not starts_with_minutes and not re.search(r"h\w*:?mm|h\w*:m", unit):
        doubt = f"{first} may be hours and minutes, or minutes and seconds"
    period = 3600.0 if starts_with_minutes else 60 * 3600.0 if doubt and np.nanmax(seconds) >= DAY else DAY
    return Instants(unwrap_clock(seconds, period)), doubt


def _read_numbers(table: Table, position: int, unit: str) -> tuple[Instants, str]:
    values = table.parse_numbers(position, allow_status=False).values
    known, instants, scale, doubt = values[~np.isnan(values)], Instants(values), _SECONDS.get(unit, 1.0), ""
    if unit not in _SECONDS and len(known) > 1:
        if len(known) == len(values) and (compact := parse_compact(values)):
            return compact, ""
        gaps = np.abs(np.diff(known))
        step = float(np.median(gaps))
        if step < 40 < gaps.max() and not (known % 1).any() and (known % 100 < 60).all() and np.ptp(known) > 100:
            raise ValueError(
                f"{table.locate(0, position)}: the time seems to be written as hhmm or hhmmss. Write it with "
                "colons, or pass time=False (--no-time) and dt (--dt)."
            )
        epoch_scales = [each for each in (1.0, 1e-3, 1e-6, 1e-9) if _EPOCH_RANGE[0] < known[0] * each < _EPOCH_RANGE[1]]
        is_round = abs(float(f"{step:.2g}") - step) <= 1e-4 * step
        is_day_number = any(low < known[0] < high for low, high in _DAY_NUMBER_RANGES) and step < 1 and not is_round
        if unit not in _NO_UNIT:
            doubt = f"its unit, {unit!r}, is unknown"
        elif epoch_scales:
            scale = epoch_scales[0]
        elif is_day_number or "date" in normalize_name(table.names[position]):
            doubt = f"{known[0]:.12g} may be a day number or seconds"
    column = table.column(position)
    if column.dtype.kind == "i" and len(known) == len(values):  # nanoseconds since 1970 exceed a float's digits
        instants.seconds = (column - column.iloc[0]).to_numpy(dtype=float)
    return Instants(instants.seconds * scale, instants.start * scale), doubt


def _get_unit(table: Table, position: int) -> str:
    name = table.names[position]
    below = table.units[position].strip("()[] ") if position < len(table.units) else ""
    return normalize_name(parse_time_name(name) or split_unit(name)[1] or below).removeprefix("in").rstrip(".")


def _holds_stamps(column: pd.Series) -> bool:
    if column.dtype.kind in "mMfiub":
        return column.dtype.kind in "mM"
    present = column.notna().to_numpy()
    return bool(present.any() and STAMP.fullmatch(str(column.iloc[int(present.argmax())]).strip()))


def _is_short(table: Table, position: int) -> bool:
    """Whether the name, such as T or Tout, may as well be that of a temperature."""
    stem = normalize_name(split_unit(table.names[position])[0])
    return stem in ("t", "tout", "tmin", "ts", "th", "td") and not _holds_stamps(table.column(position))


def _get_owner(table: Table, position: int) -> int | None:
    """Return the neighbouring channel that a column such as "Q1 Time" is named after."""
    name = normalize_name(table.names[position])
    for other in (position + 1, position - 1):
        stem = normalize_name(split_unit(table.names[other])[0]) if 0 <= other < len(table.names) else ""
        if stem and stem in name and parse_time_name(name.replace(stem, "", 1).strip(".:-")) is not None:
            return other
    return None


def _is_time_column(table: Table, position: int) -> bool:
    column, unit = table.column(position), _get_unit(table, position)
    if _is_short(table, position):
        if column.dtype.kind not in "fiu" or (unit and unit not in _SECONDS):
            return False
        gaps = np.diff(column.dropna().to_numpy(dtype=float))
        return bool(len(gaps) > 1 and max(np.mean(gaps > 0), np.mean(gaps < 0)) > 0.9)
    is_named = parse_time_name(table.names[position]) is not None
    return is_named or _holds_stamps(column) or (unit in _SECONDS and position in table.counter_positions)


def _rank_time_column(table: Table, position: int) -> tuple[bool, bool]:
    """Prefer a number with a time's name, which is finer than a timestamp, unless its unit is in doubt."""
    if _holds_stamps(table.column(position)):
        return False, True
    is_settled = _get_unit(table, position) in _SECONDS or "date" not in normalize_name(table.names[position])
    return _is_short(table, position) or not is_settled, False


def _join_date_and_time(table: Table, position: int) -> pd.Series:
    """Return the timestamps as text, joined with a neighbour if one column has the date and one the time of day."""

    def get_text(index: int) -> pd.Series:
        return table.column(index).astype(str).str.strip()

    for left in (position, position - 1):
        if 0 <= left < len(table.names) - 1 and all(_holds_stamps(table.column(each)) for each in (left, left + 1)):
            for date, clock in ((left, left + 1), (left + 1, left)):
                dates = get_text(date).str.removesuffix(" 00:00:00")
                if ":" not in str(dates.iloc[0]) and re.match(r"\d+:", str(table.column(clock).iloc[0]).strip()):
                    return dates + " " + get_text(clock)
    return get_text(position)
