"""From a table to a Trajectory."""

import logging
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from latentgym.core.limits import MAX_CHANNELS
from latentgym.core.validation import Array, Indices, require_value_count
from latentgym.data.time_units import choose_time_unit
from latentgym.data.trajectory import Trajectory
from latentgym.io.clocks import Clock, find_clocks
from latentgym.io.daylight_saving import convert_local_times
from latentgym.io.grid import IrregularTimeError, fit_grid
from latentgym.io.options import ReadOptions, list_keys
from latentgym.io.resampling import Series, choose_sample_time, sample_input, sample_output
from latentgym.io.sources import convert_trajectory, open_source
from latentgym.io.table import Numbers, Table
from latentgym.io.tags import find_tag_rows, require_single_tag
from latentgym.io.timestamps import Instants

_LOGGER = logging.getLogger("latentgym")
_RESAMPLE = "Pass resample=True (--resample) with dt (--dt)"
_YEAR = 365 * 86400.0  # a clock that starts later holds dates
MAX_SAMPLE_TIME_ERROR = 0.02  # relative, between a scalar sample time and a time column that agree


@dataclass(frozen=True)
class _Channel:
    name: str
    position: int
    rows: Any = None  # in long format, the mask of this tag's rows


def read_run(source: Any, options: ReadOptions) -> Trajectory:
    """Return the run in one file or DataFrame; see `lg.read`."""
    keys = [list_keys(options.inputs), list_keys(options.outputs)]
    if len(keys[0]) + len(keys[1]) > MAX_CHANNELS:
        raise ValueError(f"{len(keys[0]) + len(keys[1])} columns are past the limit of {MAX_CHANNELS} channels.")
    table = open_source(source, options)
    if isinstance(table, Trajectory):
        if options == ReadOptions():
            return _report_run(table, str(source), "the file")
        if options.outputs is None:
            keys = [list(table.input_names) if options.inputs is None else keys[0], list(table.output_names)]
        table = convert_trajectory(table, str(source))
    if not keys[1]:
        keys = [keys[0] or _find_conventional(table, "u"), _find_conventional(table, "y")]
        if not keys[1]:
            raise ValueError(f"Say which columns of {table.source} are the outputs (--outputs). {table.list_columns()}")
    if not len(table.frame):
        raise ValueError(f"{table.source} holds no rows of numbers.")

    inputs, outputs = _find_channels(table, keys, options)
    channels = [channel for channel in inputs + outputs if channel.position >= 0]
    require_value_count(len(table.frame) * len({channel.position for channel in channels}), table.source)
    clocks = find_clocks(table, [channel.position for channel in channels], options)
    numbers = {position: table.parse_numbers(position) for position in {channel.position for channel in channels}}
    _report_statuses(table, list(numbers.values()))
    input_count = len(inputs)
    dt: float | None
    if options.resample:
        signals, dt, origin = _resample(table, channels, clocks, numbers, input_count, options)
    else:
        signals, dt, origin = _place_rows(table, [numbers[each.position].values for each in channels], clocks, options)
    y, is_present = signals[:, input_count:], [channel.position >= 0 for channel in outputs]
    if not all(is_present):
        y = np.full((len(signals), len(outputs)), np.nan)
        y[:, is_present] = signals[:, input_count:]
    input_names, output_names = ([channel.name for channel in group] for group in (inputs, outputs))
    time_unit = _get_time_unit(clocks, dt) if clocks else table.time_unit
    run = Trajectory(
        signals[:, :input_count],
        y,
        None,
        dt,
        input_names=input_names,
        output_names=output_names,
        strictly_proper=table.strictly_proper,
        time_unit=time_unit,
    )
    return _report_run(run, table.source, origin)


def _get_time_unit(clocks: list[Clock], dt: float | None) -> str:
    """Return the unit that the time column names. Timestamps name none, so there the sample time decides."""
    if clocks[0].unit:
        return clocks[0].unit
    return choose_time_unit(dt) if clocks[0].instants.start > _YEAR else "s"


def _find_channels(table: Table, keys: list[list[Any]], options: ReadOptions) -> list[list[_Channel]]:
    """Return the inputs and the outputs. An absent output has position -1."""
    if tags := find_tag_rows(table, [*keys[0], *keys[1]], len(keys[0]) if options.allow_absent_outputs else None):
        if not options.resample:
            raise ValueError(f"{table.source} is in long format, with a row per tag and time. {_RESAMPLE}.")
        position, rows = tags
        return [[_Channel(key, position, rows[key]) for key in group] for group in keys]
    found: list[list[_Channel]] = [[], []]
    for is_output, group in enumerate(keys):
        for key in group:
            if is_output and options.allow_absent_outputs and not table.match_name(key):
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


def _order_rows(table: Table, clock: Clock, rows: Indices, timezone: str | None) -> tuple[Indices, Array]:
    """Return `rows` oldest first, and their seconds. A log may be reversed, but not shuffled."""
    seconds, start, is_local = clock.instants
    times = seconds[rows]
    if np.count_nonzero(times[1:] < times[:-1]) > np.count_nonzero(times[1:] > times[:-1]):
        rows, times = rows[::-1], times[::-1]

    def locate(index: int) -> str:
        return table.locate(rows[index], clock.position)

    if np.isnan(times).any():
        raise ValueError(f"{locate(int(np.isnan(times).argmax()))}: the time is missing.")
    if is_local:
        times = convert_local_times(times, start, timezone, locate)
    if (is_backward := np.diff(times) < 0).any():
        raise ValueError(
            f"{locate(int(is_backward.argmax()) + 1)}: time runs backwards. Sort the rows, or split separate runs into "
            "separate files."
        )
    return rows, times


def _require_one_clock(table: Table, clocks: list[Clock]) -> None:
    first = clocks[0].instants
    for other in {each.position: each for each in clocks[1:] if each is not clocks[0]}.values():
        if other.instants.start != first.start or not np.array_equal(other.instants.seconds, first.seconds, True):
            raise ValueError(
                f"{table.source} has a time column per channel, {table.names[clocks[0].position]!r} and "
                f"{table.names[other.position]!r}, and they differ. {_RESAMPLE}, or name the one that holds for all "
                "with time (--time)."
            )


def _place_rows(
    table: Table, columns: list[Array], clocks: list[Clock], options: ReadOptions
) -> tuple[Array, float | None, str]:
    """Return the signals on the log's own grid, the sample time, and where that came from."""
    dt, origin = (table.dt, "the file") if options.dt is None else (options.dt, "dt")
    signals = np.stack(columns).T  # column by column is quicker to write
    if not clocks:
        if (skips := np.flatnonzero(np.diff(table.frame.index) > 1)).size:
            warnings.warn(
                f"{table.source}: empty rows, as after row {table.frame.index[skips[0]]}, were skipped. If they are "
                "missing samples, write NaN in them or add a time column.",
                stacklevel=4,
            )
        return signals, dt, origin
    _require_one_clock(table, clocks)
    clock, name = clocks[0], table.names[clocks[0].position]
    if len(signals) < 2:
        raise ValueError(f"{table.source} has a single row of data.")
    if clock.ambiguity and clock.instants.is_local:
        raise ValueError(f"{table.source}, column {name!r}: {clock.ambiguity}.")
    if clock.ambiguity and dt is None:
        raise ValueError(f"{table.source}, column {name!r}: {clock.ambiguity}, or the sample time with dt (--dt).")
    rows, times = _order_rows(table, clock, np.arange(len(signals)), options.timezone)
    if rows[0]:
        signals = signals[::-1]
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
    if options.dt is None and not clock.is_counter and not clock.ambiguity:
        if dt is None or options.time is not None:
            dt, origin = grid.step, f"column {name!r}"
        elif abs(grid.step / dt - 1) > MAX_SAMPLE_TIME_ERROR:
            raise ValueError(
                f"{table.source} states a sample time of {dt:.6g} s, but {name!r} steps by {grid.step:.6g} s. Give "
                "the right one with dt (--dt)."
            )
    length = int(grid.samples[-1]) + 1
    if length == len(signals) == len(grid.rows):
        return signals, dt, origin
    require_value_count(length * len(columns), table.source)
    placed = np.full((length, len(columns)), np.nan)
    placed[grid.samples] = signals[grid.rows]
    return placed, dt, origin


def _resample(
    table: Table,
    channels: list[_Channel],
    clocks: list[Clock],
    numbers: dict[int, Numbers],
    input_count: int,
    options: ReadOptions,
) -> tuple[Array, float, str]:
    """Return the signals on a new grid, its sample time, and where that came from."""
    if (not clocks or clocks[0].is_counter) and table.dt is not None:
        clocks = [Clock(0, Instants(np.arange(len(table.frame)) * table.dt))] * len(channels)
    if not clocks or clocks[0].is_counter:
        raise ValueError(f"resample needs the times of {table.source}; name their column with time (--time).")
    series: list[Series] = []
    for channel, clock in zip(channels, clocks, strict=True):
        if clock.ambiguity:
            raise ValueError(f"{table.source}, column {table.names[clock.position]!r}: {clock.ambiguity}.")
        values, is_status, _ = numbers[channel.position]
        is_logged = (~np.isnan(values) | is_status) & (True if channel.rows is None else channel.rows)
        rows, times = _order_rows(table, clock, np.flatnonzero(is_logged), options.timezone)
        series.append(Series(times + (clock.instants.start - clocks[0].instants.start), values[rows]))
    leading = [each for each in series[input_count:] if len(each.times)] or [each for each in series if len(each.times)]
    if not leading:
        raise ValueError(f"{table.source} holds no samples of these channels.")
    origin = "resampling to dt" if options.dt else "resampling to the fastest output's step"
    dt = options.dt or choose_sample_time(leading)
    start, end = min(each.times[0] for each in leading), max(each.times[-1] for each in leading)
    length = int((end - start) / dt + 1e-6) + 1
    if length > max(100 * len(table.frame), 1_000_000):
        raise ValueError(
            f"dt = {dt:g} s turns the {len(table.frame):,} rows of {table.source} into {length:,}; raise dt."
        )
    require_value_count(length * len(series), table.source)
    samplers = [sample_input] * input_count + [sample_output] * (len(series) - input_count)
    columns = [sample(each, start, dt, length) for sample, each in zip(samplers, series, strict=True)]
    return np.column_stack(columns), dt, origin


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


def _find_conventional(table: Table, letter: str) -> list[str]:
    """Return the columns named u, u1, u2, ..., as `latentgym collect` writes them."""
    return [name for name in table.names if re.fullmatch(rf"{letter}\d*", name)]
