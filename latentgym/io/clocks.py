"""Converts a table's time columns to seconds. A unit is never guessed."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentgym.core.validation import Array
from latentgym.data.channels import normalize_name
from latentgym.data.time_units import TIME_UNITS
from latentgym.io.options import TIME_OPTIONS, ReadOptions
from latentgym.io.table import Table, simplify_name
from latentgym.io.time_columns import (
    find_counter_position,
    find_time_positions,
    get_first_cell,
    holds_stamps,
    list_stated_units,
)
from latentgym.io.time_names import QUANTITY, SECONDS_BY_CONVENTION, UNKNOWN_UNIT, parse_unit
from latentgym.io.timestamps import Instants, convert_datetimes, parse_compact, parse_stamps, parse_with_format

MAX_SECONDS = 4e9  # since 1970, this is the year 2096
DAY_NUMBER_RANGES = ((2e4, 8e4), (6.9e5, 7.7e5), (2.4e6, 2.5e6))  # Excel, MATLAB, Julian
MAX_DRIFT = 0.01  # of the duration, between two time columns that agree
STATE_UNIT = "State time_unit (--time-unit)"


class Clock(NamedTuple):
    """A time column.

    Attributes:
        position: of the column.
        instants: its times. They are in an unknown unit if there is an `ambiguity`, or if it `is_counter`.
        unit: a key of `TIME_UNITS`, if it holds numbers in a known unit.
        ambiguity: why the unit is not settled, and the remedy.
        is_counter: it shows dropped rows, and says nothing about the sample time.
    """

    position: int
    instants: Instants
    unit: str | None = None
    ambiguity: str = ""
    is_counter: bool = False


def find_clocks(table: Table, channels: Sequence[int], options: ReadOptions) -> list[Clock]:
    """Return a clock for each of the columns `channels`, or none at all."""
    positions: list[int] = []
    others: list[int] = []
    if options.time is None:
        positions, others = find_time_positions(table, channels, options)
        if not positions and (counter := find_counter_position(table, channels)) is not None:
            return [_read_counter(table, counter, options)] * len(channels)
    elif options.time is not False:
        positions = [table.find_columns(options.time)[0][0]] * len(channels)
    if not positions:
        options.refuse(TIME_OPTIONS, f"{table.source} has no time column in use; name one with time (--time)")
    clocks = {position: _read_clock(table, position, options) for position in set(positions)}
    if len(clocks) == 1:
        clock = clocks[positions[0]]
        for position in others:
            clock = _choose_finer_clock(table, clock, position, options)
        return [clock] * len(channels)
    return [clocks[position] for position in positions]


def _read_counter(table: Table, position: int, options: ReadOptions) -> Clock:
    """Return a column that only its even steps suggest as a time. It may as well number the rows."""
    clock = _read_clock(table, position, options)
    if not clock.ambiguity:
        return clock
    steps = np.abs(np.diff(clock.instants.seconds))
    is_whole = not (steps % 1).any()
    if is_whole and (position == table.index_position or steps.min() <= 1 == np.median(steps)):
        return clock._replace(ambiguity="", is_counter=True)
    if table.names[position] not in (f"col{position}", str(position), "index") or options.resample:
        return clock
    if options.dt is None and table.dt is None:
        warnings.warn(
            f"{table.source}: column {position} steps like a time, but has no name, so the sample time is unknown. "
            f"{STATE_UNIT}.",
            stacklevel=5,
        )
    return clock._replace(ambiguity="", is_counter=True)


def _choose_finer_clock(table: Table, clock: Clock, position: int, options: ReadOptions) -> Clock:
    """Return `clock` or the column at `position`, whichever has more distinct times. They must agree in every row."""
    try:
        other = _read_clock(table, position, options)
    except ValueError:  # a column that is not needed may be malformed, or may not suit the options
        return clock
    if clock.ambiguity or other.ambiguity:
        return clock
    times = [np.unique(each.instants.seconds[~np.isnan(each.instants.seconds)]) for each in (clock, other)]
    resolution = max(np.diff(each).min(initial=np.inf) for each in times)
    differences = clock.instants.seconds - other.instants.seconds
    if np.nanmax(differences) - np.nanmin(differences) > 2 * resolution + MAX_DRIFT * np.ptp(times[0]):
        raise ValueError(
            f"{table.source}: the time columns {table.names[clock.position]!r} and {table.names[position]!r} disagree. "
            "Name the right one with time (--time)."
        )
    return other if len(times[1]) > len(times[0]) else clock


def _read_clock(table: Table, position: int, options: ReadOptions) -> Clock:
    column, location = table.column(position), f"{table.source}, column {table.names[position]!r}"
    if column.dtype.kind in "mM":
        options.refuse(("time_unit", "time_format"), f"{location} holds {column.dtype} values")
        clock = Clock(position, convert_datetimes(column))
    elif options.time_format is not None or holds_stamps(column):
        options.refuse(("time_unit",), f"{location} holds timestamps")
        text = _join_date_and_time(table, position)
        if options.time_format is None:
            instants, ambiguity = parse_stamps(text, " ".join(table.list_labels(position)))
        else:
            instants, ambiguity = parse_with_format(text, options.time_format), ""
        if (is_unread := np.isnan(instants.seconds) & text.notna().to_numpy()).any():
            row = int(is_unread.argmax())
            expected = options.time_format or "a time"
            raise ValueError(
                f"{table.locate(row, position)}: cannot read {text.iloc[row][:40]!r} as {expected}. "
                "State time_format (--time-format), such as '%d.%m.%Y %H:%M:%S.%f', or delete a row that is no sample."
            )
        clock = Clock(position, instants, ambiguity=ambiguity)
    else:
        clock = _read_numbers(table, position, options.time_unit)
    if not clock.instants.is_local:
        options.refuse(("timezone",), f"{location} does not hold local dates and times")
    return clock


def _read_numbers(table: Table, position: int, given_unit: str | None) -> Clock:
    column = table.column(position)
    units = list_stated_units(table, position)
    scales: Array | float = 1.0
    if QUANTITY.fullmatch(get_first_cell(column)):  # the unit may change from cell to cell
        parts = column.astype(str).str.strip().str.extract(QUANTITY)
        seconds_by_word = {word: TIME_UNITS[parse_unit(word) or "s"] for word in parts[1].dropna().unique()}
        scales = parts[1].map(seconds_by_word).to_numpy(dtype=float) / seconds_by_word[parts[1].dropna().iloc[0]]
        column = parts[0].fillna(column)
    values = table.parse_numbers(position, allow_status=False, cells=column).values * scales
    known = values[~np.isnan(values)]

    ambiguity = ""
    if given_unit is not None:
        if (unit := parse_unit(given_unit)) is None:
            raise ValueError(f"time_unit must be one of {list(TIME_UNITS)}, not {given_unit!r}.")
    elif len(units) == 1 and UNKNOWN_UNIT not in units:
        unit = units.pop()
    elif len(known) == len(values) and (compact := parse_compact(column)):
        return Clock(position, compact)
    else:
        ambiguity = _find_ambiguity(table, position, units, known)
        unit = None if ambiguity else "s"
    if column.dtype.kind == "i" and len(known) == len(values):  # nanoseconds since 1970 exceed a float's digits
        elapsed = (column - column.iloc[0]).to_numpy(dtype=float)
    else:
        elapsed = values - known[:1].sum()
    scale = TIME_UNITS[unit or "s"]
    return Clock(
        position, Instants(elapsed * scale, known[:1].sum() * scale), unit, ambiguity and f"{ambiguity}. {STATE_UNIT}"
    )


def _find_ambiguity(table: Table, position: int, units: set[str], values: Array) -> str:
    """Return why the `values` of a column without one clear unit may not be seconds; "" if they are."""
    steps = np.abs(np.diff(values))
    step = float(np.median(steps)) if len(steps) else 0.0
    if (
        step < 40 < steps.max(initial=0)
        and not (values % 1).any()
        and (values % 100 < 60).all()
        and np.ptp(values) > 100
    ):
        raise ValueError(
            f"{table.locate(0, position)}: the time seems to be written as hhmm or hhmmss. State time_format "
            "(--time-format), such as '%H%M%S', or else time_unit (--time-unit)."
        )
    if len(units) > 1:
        return f"it has several units, {sorted(units)}"
    name, *labels = table.list_labels(position)
    if units or labels or normalize_name(name) not in SECONDS_BY_CONVENTION:
        return "it has no known unit"
    if np.abs(values).max(initial=0) > MAX_SECONDS:
        return f"{np.abs(values).max():.12g} is too large for seconds"
    is_round = abs(float(f"{step:.2g}") - step) <= 1e-4 * step
    if step < 1 and not is_round and any(low < values[0] < high for low, high in DAY_NUMBER_RANGES):
        return f"{values[0]:.12g} may be a day number or seconds"
    return ""


def _join_date_and_time(table: Table, position: int) -> pd.Series:
    """Return the timestamps as text, joined with another column if one has the date and one the time of day."""

    def get_text(index: int) -> pd.Series:
        return table.column(index).astype(str).str.strip()

    def holds_dates(index: int) -> bool:
        is_dated = holds_stamps(table.column(index)) or simplify_name(table.names[index]) in ("date", "datum")
        return is_dated and ":" not in get_first_cell(table.column(index)).removesuffix(" 00:00:00")

    for other in sorted(range(len(table.names)), key=lambda index: abs(index - position))[1:5]:
        for date, clock in ((position, other), (other, position)):
            if re.match(r"\d+:", get_first_cell(table.column(clock))) and holds_dates(date):
                return get_text(date).str.removesuffix(" 00:00:00") + " " + get_text(clock)
    return get_text(position)
