"""From a table to a Trajectory."""

import logging
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentgym.core.limits import MAX_CHANNELS, MAX_VALUES
from latentgym.core.validation import Array
from latentgym.data.time_units import choose_time_unit
from latentgym.data.trajectory import Trajectory
from latentgym.io.clocks import Clock, find_clock_positions, guess_clock, read_clock
from latentgym.io.grid import IrregularTimeError, fit_grid
from latentgym.io.resampling import Series, choose_sample_time, sample_input, sample_output
from latentgym.io.sources import from_trajectory, open_source
from latentgym.io.table import Numbers, Table
from latentgym.io.tags import find_tag_rows, require_single_tag

_LOGGER = logging.getLogger("latentgym")
_RESAMPLE = "Pass resample=True (--resample) with dt (--dt)"
_HOUR = 3600.0
_YEAR = 365 * 24 * _HOUR  # a clock that starts later holds dates


@dataclass(frozen=True)
class ReadRequest:
    """The arguments of `lg.read`."""

    inputs: Any = None
    outputs: Any = None
    time: Any = None
    dt: float | None = None
    decimal: str | None = None
    resample: bool = False
    sheet: str | int | None = None
    allow_absent_outputs: bool = False  # an output without a column is missing throughout


@dataclass(frozen=True)
class _Channel:
    name: str
    position: int
    rows: Any = None  # in long format, the mask of this tag's rows


def read_run(source: Any, request: ReadRequest) -> Trajectory:
    keys = [_as_list(request.inputs), _as_list(request.outputs)]
    if len(keys[0]) + len(keys[1]) > MAX_CHANNELS:
        raise ValueError(f"{len(keys[0]) + len(keys[1])} columns are past the limit of {MAX_CHANNELS} channels.")
    expected = [key for key in (*keys[0], *keys[1], request.time) if isinstance(key, str)]
    table = open_source(source, expected, request.decimal, request.sheet)
    if isinstance(table, Trajectory):
        if request == ReadRequest():
            return _report_run(table, str(source), "the file")
        if request.outputs is None:
            keys = [list(table.input_names) if request.inputs is None else keys[0], list(table.output_names)]
        table = from_trajectory(table, str(source))
    if not keys[1]:
        keys = [keys[0] or _find_conventional(table, "u"), _find_conventional(table, "y")]
        if not keys[1]:
            raise ValueError(f"Say which columns of {table.source} are the outputs (--outputs). {table.list_columns()}")
    if not len(table.frame):
        raise ValueError(f"{table.source} holds no rows of numbers.")

    inputs, outputs = _find_channels(table, keys, request)
    channels = [channel for channel in inputs + outputs if channel.position >= 0]
    clocks = _find_clocks(table, channels, request)
    numbers = {position: table.parse_numbers(position) for position in {channel.position for channel in channels}}
    _report_statuses(table, list(numbers.values()))
    input_count = len(inputs)
    dt: float | None
    if request.resample:
        signals, dt, origin = _resample(table, channels, clocks, numbers, input_count, request.dt)
    else:
        signals, dt, origin = _place_rows(
            table, [numbers[each.position].values for each in channels], clocks, request.dt
        )
    y, is_present = signals[:, input_count:], [channel.position >= 0 for channel in outputs]
    if not all(is_present):
        y = np.full((len(signals), len(outputs)), np.nan)
        y[:, is_present] = signals[:, input_count:]
    input_names, output_names = ([channel.name for channel in group] for group in (inputs, outputs))
    time_unit = _get_time_unit(clocks, dt)
    run = Trajectory(signals[:, :input_count], y, None, dt, input_names, output_names, table.strictly_proper, time_unit)
    return _report_run(run, table.source, origin)


def _get_time_unit(clocks: list[Clock], dt: float | None) -> str:
    """Return the unit that the time column names. Timestamps name none, so there the sample time decides."""
    if clocks and clocks[0].unit:
        return clocks[0].unit
    return choose_time_unit(dt) if clocks and clocks[0].start > _YEAR else "s"


def _find_channels(table: Table, keys: list[list[Any]], request: ReadRequest) -> list[list[_Channel]]:
    """Return the inputs and the outputs. An absent output has position -1."""
    if tags := find_tag_rows(table, [*keys[0], *keys[1]], len(keys[0]) if request.allow_absent_outputs else None):
        if not request.resample:
            raise ValueError(f"{table.source} is in long format, with a row per tag and time. {_RESAMPLE}.")
        position, rows = tags
        return [[_Channel(key, position, rows[key]) for key in group] for group in keys]
    found: list[list[_Channel]] = [[], []]
    for is_output, group in enumerate(keys):
        for key in group:
            if is_output and request.allow_absent_outputs and not table.match_name(key):
                found[1].append(_Channel(key, -1))
            else:
                found[is_output] += [_Channel(name, position) for position, name in table.find_columns(key)]
    used = [channel.position for group in found for channel in group if channel.position >= 0]
    if not used:
        raise ValueError(f"{table.source} has none of the columns {keys[1]}. {table.list_columns()}")
    if repeated := [position for position in used if used.count(position) > 1]:
        raise ValueError(f"Column {table.names[repeated[0]]!r} is asked for twice; each can be only one channel.")
    if len(used) == 1:
        require_single_tag(table, used[0])
    return found


def _find_clocks(table: Table, channels: list[_Channel], request: ReadRequest) -> list[Clock]:
    """Return a clock for each channel, or none at all."""
    used = [channel.position for channel in channels]
    if request.time is False:
        return []
    if request.time is not None:
        positions: list[int] | None = [table.find_columns(request.time)[0][0]] * len(used)
    else:
        positions = find_clock_positions(table, used)
    if positions is None:
        has_sample_time = table.dt is not None or (request.dt is not None and not request.resample)
        return [clock] * len(used) if (clock := guess_clock(table, used, has_sample_time)) else []
    clocks = {position: read_clock(table, position) for position in set(positions)}
    return [clocks[position] for position in positions]


def _order_rows(table: Table, clock: Clock, rows: np.ndarray) -> np.ndarray:
    """Return `rows` oldest first. Only a log that is wholly reversed is reordered."""
    seconds = clock.seconds[rows]
    if (is_missing := np.isnan(seconds)).any():
        raise ValueError(
            f"{table.locate(rows[is_missing.argmax()], clock.position)}: the time is missing or cannot be read."
        )
    gaps = np.diff(seconds)
    if not (gaps < 0).any():
        return rows
    if (gaps <= 0).all():
        return rows[::-1]
    first = int((gaps < 0).argmax())
    remedy = "Sort the rows, or split separate runs into separate files."
    if abs(gaps[first] + _HOUR - np.median(gaps)) <= np.median(gaps) and clock.start > _HOUR:
        remedy = (
            "It steps back by an hour, as at the end of daylight saving time: export the log in UTC or with offsets."
        )
    raise ValueError(f"{table.locate(rows[first + 1], clock.position)}: time runs backwards. {remedy}")


def _place_rows(
    table: Table, columns: list[Array], clocks: list[Clock], dt: float | None
) -> tuple[Array, float | None, str]:
    """Return the signals on the log's own grid, the sample time, and where that came from."""
    dt, origin = (dt, "dt") if dt is not None else (table.dt, "the file")
    signals = np.stack(columns).T  # column by column is quicker to write
    if not clocks:
        return signals, dt, origin
    clock, name = clocks[0], table.names[clocks[0].position]
    for other in {each.position: each for each in clocks if each is not clock}.values():
        if other.start != clock.start or not np.array_equal(other.seconds, clock.seconds, equal_nan=True):
            raise ValueError(
                f"{table.source} has a time column per channel, {name!r} and {table.names[other.position]!r}, and "
                f"they differ. {_RESAMPLE}, or name the one that holds for all with time (--time)."
            )
    if len(signals) < 2:
        raise ValueError(f"{table.source} has a single row of data.")
    if clock.doubt and dt is None:
        raise ValueError(f"{table.source}, column {name!r}: {clock.doubt}. Give the sample time with dt (--dt).")
    rows = _order_rows(table, clock, np.arange(len(signals)))
    if rows[0]:
        signals = signals[::-1]
    times = clock.seconds[rows]
    repeats = np.flatnonzero(times[1:] == times[:-1])
    try:
        grid = fit_grid(times, not np.array_equal(signals[repeats], signals[repeats + 1], equal_nan=True))
    except IrregularTimeError as error:
        raise ValueError(
            f"{table.locate(rows[error.row], clock.position)}: {error} {_RESAMPLE}, or time=False (--no-time) if the "
            "rows really are evenly spaced."
        ) from None
    if grid.misplaced_count:
        dropped_count = len(times) - len(grid.rows)
        warnings.warn(
            f"{table.source}: {grid.misplaced_count} rows are late or repeated. {dropped_count} of them were dropped, "
            "and the rest placed at the nearest sample.",
            stacklevel=5,
        )
    _report_skipped_hour(table, clock, times, grid.step)
    if dt is None and not clock.is_counter:
        dt, origin = grid.step, f"column {name!r}"
    length = int(grid.samples[-1]) + 1
    if length == len(signals) == len(grid.rows):
        return signals, dt, origin
    _require_size(table, length, len(columns))
    placed = np.full((length, len(columns)), np.nan)
    placed[grid.samples] = signals[grid.rows]
    return placed, dt, origin


def _report_skipped_hour(table: Table, clock: Clock, times: Array, step: float) -> None:
    """Local time skips an hour when daylight saving time begins, which no test can tell from an outage of an hour."""
    if clock.start < _YEAR or not (len(times) - 1) * step < times[-1] - _HOUR / 2:
        return
    hours = (clock.start + times[1:][np.abs(np.diff(times) - step - _HOUR) < step / 2]) % (24 * _HOUR) / _HOUR
    if ((hours >= 1) & (hours < 5) & (hours % 1 * _HOUR <= step)).any():
        warnings.warn(
            f"{table.source}: the time skips exactly an hour at night, which was read as a gap. If daylight saving "
            "time began there, export the log in UTC or with offsets, or pass time=False (--no-time) and dt (--dt).",
            stacklevel=6,
        )


def _resample(
    table: Table,
    channels: list[_Channel],
    clocks: list[Clock],
    numbers: dict[int, Numbers],
    input_count: int,
    dt: float | None,
) -> tuple[Array, float, str]:
    if (not clocks or clocks[0].is_counter) and table.dt is not None:
        clocks = [Clock(0, 0.0, np.arange(len(table.frame)) * table.dt)] * len(channels)
    if not clocks or clocks[0].is_counter:
        raise ValueError(f"resample needs the times of {table.source}; name their column with time (--time).")
    series: list[Series] = []
    last_clock, last_logged = clocks[0], np.zeros(0, dtype=bool)  # channels mostly share their times
    for channel, clock in zip(channels, clocks, strict=True):
        if clock.doubt:
            raise ValueError(
                f"{table.source}, column {table.names[clock.position]!r}: {clock.doubt}. To resample, put the unit "
                "in its name, as in 'Time (min)' or 'Time (mm:ss)'."
            )
        values, is_status, _ = numbers[channel.position]
        is_logged = (~np.isnan(values) | is_status) & (True if channel.rows is None else channel.rows)
        if not series or clock is not last_clock or not np.array_equal(is_logged, last_logged):
            rows = _order_rows(table, clock, np.flatnonzero(is_logged))
            times, last_clock, last_logged = clock.seconds[rows] + (clock.start - clocks[0].start), clock, is_logged
        series.append(Series(times, values[rows]))
    leading = [each for each in series[input_count:] if len(each.times)] or [each for each in series if len(each.times)]
    if not leading:
        raise ValueError(f"{table.source} holds no samples of these channels.")
    origin = "resampling to dt" if dt is not None else "resampling to the fastest output's step"
    dt = choose_sample_time(leading) if dt is None else dt
    start, end = min(each.times[0] for each in leading), max(each.times[-1] for each in leading)
    length = int((end - start) / dt + 1e-6) + 1
    if length > max(100 * len(table.frame), 1_000_000):
        raise ValueError(
            f"dt = {dt:g} s turns the {len(table.frame):,} rows of {table.source} into {length:,}; raise dt."
        )
    _require_size(table, length, len(series))
    samplers = [sample_input] * input_count + [sample_output] * (len(series) - input_count)
    columns = [sample(each, start, dt, length) for sample, each in zip(samplers, series, strict=True)]
    return np.column_stack(columns), dt, origin


def _require_size(table: Table, length: int, channel_count: int) -> None:
    if length * channel_count > MAX_VALUES:
        raise ValueError(f"{table.source} is past the limit of {MAX_VALUES:,} values (rows x channels).")


def _report_statuses(table: Table, columns: list[Numbers]) -> None:
    if counts := sum((column.status_counts for column in columns), Counter[str]()):
        listed = ", ".join(f"{text[:40]!r} ({count:,})" for text, count in counts.most_common(20))
        warnings.warn(f"{table.source}: status text was read as missing samples: {listed}.", stacklevel=5)


def _report_run(run: Trajectory, source: str, origin: str) -> Trajectory:
    if _LOGGER.isEnabledFor(logging.INFO):
        shares = np.concatenate([np.isnan(run.u).mean(axis=0), np.isnan(run.y).mean(axis=0)])
        names = (*run.input_names, *run.output_names)
        missing = ", ".join(f"{name} {100 * share:.3g}%" for name, share in zip(names, shares, strict=True))
        timing = "no sample time" if run.dt is None else f"sample time {run.dt:.6g} s (from {origin})"
        _LOGGER.info("%s: %s rows, %s; missing: %s", source, f"{len(run):,}", timing, missing)
    return run


def _as_list(keys: Any) -> list[Any]:
    return [] if keys is None else [keys] if isinstance(keys, str) or np.ndim(keys) == 0 else list(keys)


def _find_conventional(table: Table, letter: str) -> list[str]:
    """Return the columns named u, u1, u2, ..., as `latentgym collect` writes them."""
    return [name for name in table.names if re.fullmatch(rf"{letter}\d*", name)]
