"""Stage 1: stack the runs, remove sentinel values, hold inputs, standardise, and drop redundant channels."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentgym.core.limits import MAX_VALUES
from latentgym.core.linalg import compute_triangular_factor, replace_zero_scales, solve_least_squares
from latentgym.core.recursion import iterate_chunks
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask
from latentgym.data.trajectory import Trajectory
from latentgym.identification.data.dataset import ChannelTransform, Dataset
from latentgym.identification.data.sentinels import find_isolated_values
from latentgym.statespace.missing_inputs import find_last_observed

MAX_GAUSSIAN_SCORE = 6.0  # standard deviations; a channel within them has no isolated value that is not repeated
MIN_HELD_MISSING_SHARE = 0.4  # an input missing this often beside measured outputs is logged on change, or slowly
REDUNDANCY_SCREEN_ROWS = 256
REDUNDANCY_SCREEN_TOLERANCE = 1e-5  # channels that are this independent on a subsample need no exact test


class ChannelStatistics(NamedTuple):
    """Each entry is (d,), and ignores NaN."""

    observed_count: Array
    minimum: Array
    maximum: Array
    mean: Array
    std: Array
    correlation: Array  # at lag one
    step_count: Array  # of adjacent pairs
    change_count: Array
    extreme_count: Array  # of samples that equal the minimum or the maximum


class PreprocessedData(NamedTuple):
    dataset: Dataset
    transform: ChannelTransform
    sentinel_count: int  # samples that were set to missing
    has_extreme_inputs: bool  # isolated input values remain; only a model can tell glitches from real pulses


def preprocess_data(
    runs: list[Trajectory],
    remove_sentinels: bool = False,
    remove_extreme_inputs: bool = False,
    collinear_inputs: Collection[str] = (),
) -> PreprocessedData:
    """Return the dataset of `runs`. `collinear_inputs` are left out, like exact copies of other inputs."""
    input_names, output_names = runs[0].input_names, runs[0].output_names
    names, p = input_names + output_names, len(input_names)
    signals, run_starts = _stack_runs(runs)
    statistics = _compute_statistics(signals, names)
    sentinel_count, has_extreme_inputs = 0, False
    if remove_sentinels:
        distance = np.maximum(statistics.maximum - statistics.mean, statistics.mean - statistics.minimum)
        suspect = (distance > MAX_GAUSSIAN_SCORE * statistics.std) | (statistics.extreme_count > 2)
        for channel in np.flatnonzero(suspect):
            isolated = find_isolated_values(signals[:, channel], certain_only=bool(channel >= p))
            if channel >= p or remove_extreme_inputs:
                signals[isolated, channel] = np.nan
                sentinel_count += int(isolated.sum())
            else:
                has_extreme_inputs |= bool(isolated.any())
    has_input_gaps = sentinel_count or (statistics.observed_count[:p] < len(signals)).any()
    held = _hold_inputs(signals, p, run_starts) if has_input_gaps else np.zeros(p, dtype=bool)
    if sentinel_count or held.any():
        statistics = _compute_statistics(signals, names)

    minimum, maximum, mean = statistics.minimum, statistics.maximum, statistics.mean.copy()
    scale = np.where(maximum - minimum > 4e-16 * np.maximum(-minimum, maximum), statistics.std, 0.0)
    _standardize(signals, mean, 1 / np.where(scale > 0, scale, np.inf))
    correlation = np.where(held, 1.0, statistics.correlation[:p].clip(0, 1 - 1e-9))
    measured = np.flatnonzero(scale[p:] > 0) + p
    redundancy = statistics.step_count[measured].sum() / max(statistics.change_count[measured].sum(), 1)
    dataset = Dataset(
        signals, p, run_starts, names, -mean / replace_zero_scales(scale), np.maximum(minimum, -maximum) <= scale / 2,
        correlation, statistics.change_count.astype(np.int64), max(float(redundancy), 1.0),
    )  # fmt: skip
    kept, to_user, shifts, notes = _find_independent_channels(dataset, scale > 0, collinear_inputs)
    if not len(kept) or kept[-1] < p:
        dataset.require_windows(2, 2 * len(names) + 4)
        raise ValueError("Every output is constant, so there is nothing to learn.")
    if len(kept) < len(names):
        dataset = _select_channels(dataset, kept)
    notes += [f"Input {names[channel]!r} is held between its samples." for channel in np.flatnonzero(held)]
    times = sorted(run.dt for run in runs if run.dt is not None)
    transform = ChannelTransform(
        input_names, output_names, times[len(times) // 2] if times else None, mean + shifts * scale, scale, kept,
        to_user * scale[:, None], tuple(notes),
    )  # fmt: skip
    return PreprocessedData(dataset, transform, sentinel_count, has_extreme_inputs)


def _stack_runs(runs: list[Trajectory]) -> tuple[Array, Indices]:
    lengths, p = np.array([len(run) for run in runs]), runs[0].u.shape[1]
    shape = int(lengths.sum()), p + runs[0].y.shape[1]
    if shape[0] * shape[1] > MAX_VALUES:
        raise ValueError(f"The data have shape {shape}, past the limit of {MAX_VALUES:,} values (rows x channels).")
    signals = np.empty(shape)
    np.concatenate([run.u for run in runs], out=signals[:, :p])
    np.concatenate([run.y for run in runs], out=signals[:, p:])
    return signals, np.cumsum(lengths) - lengths


def _compute_statistics(signals: Array, names: tuple[str, ...]) -> ChannelStatistics:
    table = np.empty((len(ChannelStatistics._fields), len(names)))
    _accumulate_statistics(signals, table)
    if not table[0].all():
        raise ValueError(f"Channel {names[int(table[0].argmin())]!r} has no samples at all; leave it out.")
    return ChannelStatistics(*table)


@compile_kernel
def _accumulate_statistics(signals: Array, table: Array) -> None:
    for channel in range(signals.shape[1]):
        count, minimum, maximum, mean = 0, np.inf, -np.inf, 0.0
        weight = 1 / len(signals)  # scaling first keeps sums of huge values finite
        for t in range(len(signals)):
            value = signals[t, channel]
            if value == value:
                count += 1
                mean += weight * value
                minimum = value if value < minimum else minimum
                maximum = value if value > maximum else maximum
        mean = minimum if minimum == maximum else mean / (weight * count)
        weight = 1 / (maximum - minimum) if maximum > minimum else 1.0
        squares, step_squares, step_count, change_count, extreme_count, previous = 0.0, 0.0, 0, 0, 0, np.nan
        for t in range(len(signals)):
            value = signals[t, channel]
            if value == value:
                deviation = weight * (value - mean)
                squares += deviation * deviation
                extreme_count += (value == minimum) | (value == maximum)
                if previous == previous:
                    step = weight * (value - previous)
                    step_squares += step * step
                    step_count += 1
                    change_count += value != previous
            previous = value
        table[0, channel], table[1, channel], table[2, channel], table[3, channel] = count, minimum, maximum, mean
        table[4, channel] = np.sqrt(squares / count) / weight
        table[5, channel] = 1 - step_squares * count / (2 * squares * step_count) if squares * step_count else 0.0
        table[6, channel], table[7, channel], table[8, channel] = step_count, change_count, extreme_count


@compile_kernel
def _standardize(signals: Array, mean: Array, inverse_scale: Array) -> None:
    for t in range(len(signals)):
        for channel in range(len(mean)):
            signals[t, channel] = (signals[t, channel] - mean[channel]) * inverse_scale[channel]


def _hold_inputs(signals: Array, p: int, run_starts: Indices) -> Mask:
    """Forward-fill, in place, the inputs that are logged on change or at a slower rate, and return which."""
    measured, held = ~np.isnan(signals[:, p:]).all(axis=1), np.zeros(p, dtype=bool)
    restarts = np.zeros(len(signals), dtype=bool)
    restarts[run_starts] = True
    for channel in range(p):
        missing = np.isnan(signals[:, channel])
        observed = signals[~missing, channel]
        share = np.sum(missing & measured) / max(int(measured.sum()), 1)
        # A switch whose successive values always differ is logged on change, however often it switches.
        on_change = share > 0.05 and (np.diff(observed) != 0).all() and len(np.unique(observed)) < len(observed) / 20
        spacing = np.diff(np.flatnonzero(~missing))
        slower_rate = missing.any() and len(spacing) and np.mean(spacing == max(np.median(spacing), 2)) > 0.9
        if share > MIN_HELD_MISSING_SHARE or on_change or slower_rate:
            values, age = find_last_observed(signals[:, [channel]], restarts)
            signals[:, [channel]], held[channel] = np.where(np.isinf(age), np.nan, values), True
    return held


def _find_independent_channels(
    dataset: Dataset, varying: Mask, collinear_inputs: Collection[str]
) -> tuple[Indices, Array, Array, list[str]]:
    """Return the channels to keep, the map (d, kept) and offsets (d,) that give all from them, and notes."""
    p, d, names = dataset.p, len(varying), dataset.names
    if varying.all() and not collinear_inputs:
        rows = dataset.signals[dataset.find_window_starts(1, REDUNDANCY_SCREEN_ROWS + 2 * d)]
        screen = compute_triangular_factor(np.concatenate((np.ones((len(rows), 1)), rows), axis=1))
        if np.abs(screen.diagonal()).min() > REDUNDANCY_SCREEN_TOLERANCE * np.sqrt(len(rows)):
            return np.arange(d), np.eye(d), np.zeros(d), []
    R, count = np.zeros((1 + d, 1 + d)), dataset.count_windows(1)
    for chunk in iterate_chunks(len(dataset), d):
        rows = dataset.signals[chunk][~np.isnan(dataset.signals[chunk]).any(axis=1)]
        R = compute_triangular_factor(np.vstack([R, np.column_stack([np.ones(len(rows)), rows])]))
    rounding = 1e-14 * np.sqrt(count) * np.hypot(1, dataset.origin)
    kept: list[int] = []
    weights, shifts, notes = np.zeros((d, d)), np.zeros(d), []
    for channel, name in enumerate(names):
        kind = "Input" if channel < p else "Output"
        peers = [other for other in kept if (other < p) == (channel < p)]
        if not varying[channel]:
            notes.append(f"{kind} {name!r} is constant, so it is left out of the fit.")
            continue
        coefficients, residual = solve_least_squares(R[:, [0, *(other + 1 for other in peers)]], R[:, 1 + channel])
        tolerance = rounding[channel] + np.abs(coefficients[1:]) @ rounding[peers]
        exact = peers and count > 2 * d and np.linalg.norm(residual) < tolerance
        if exact or (channel < p and name in collinear_inputs):
            relevant = np.abs(coefficients[1:]) > (1e-9 if exact else 0.02)
            sources = ", ".join(repr(names[other]) for other in np.array(peers)[relevant])
            relation = "only repeats" if exact else "is nearly collinear with"
            consequence = " The data cannot determine their separate effects." * (channel < p)
            notes.append(f"{kind} {name!r} {relation} {sources}, so it is left out of the fit.{consequence}")
            weights[channel, peers], shifts[channel] = coefficients[1:], coefficients[0]  # their gaps may differ
        else:
            weights[channel, channel] = 1.0
            kept.append(channel)
    return np.array(kept, dtype=np.int64), weights[:, kept], shifts, notes


def _select_channels(dataset: Dataset, kept: Indices) -> Dataset:
    inputs = kept[kept < dataset.p]
    return replace(
        dataset,
        signals=np.ascontiguousarray(dataset.signals[:, kept]),
        p=len(inputs),
        names=tuple(dataset.names[channel] for channel in kept),
        origin=dataset.origin[kept],
        spans_zero=dataset.spans_zero[kept],
        input_correlation=dataset.input_correlation[inputs],
        change_counts=dataset.change_counts[kept],
    )
