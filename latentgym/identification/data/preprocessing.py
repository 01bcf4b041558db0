"""Stacks the runs, removes sentinel values, holds inputs, standardises, and drops redundant channels."""

from collections.abc import Collection
from statistics import median_high
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, replace_zero_scales, solve_least_squares
from latentgym.core.recursion import iterate_chunks
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask, require_value_count
from latentgym.data.trajectory import Trajectory
from latentgym.identification.data.dataset import MIN_SHARED_WEIGHT, ChannelTransform, Dataset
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
    """The result of `preprocess_data`.

    Attributes:
        dataset: the standardised, independent channels.
        transform: relates them to the user's.
        sentinels: (N, user outputs) the samples that were set to missing, or None if there are none.
        isolated_inputs: (N, user inputs), or None if there are none. Only the outputs can tell glitches from pulses.
        has_input_sentinels: whether some of those look like error codes.
        extreme_outputs: the indices of the user's outputs whose extreme values are remote or repeated.
    """

    dataset: Dataset
    transform: ChannelTransform
    sentinels: Mask | None
    isolated_inputs: Mask | None
    has_input_sentinels: bool
    extreme_outputs: list[int]


class _ChannelSelection(NamedTuple):
    """All d standardised channels are `weights @ (the kept ones) + shifts`."""

    kept: Indices
    weights: Array
    shifts: Array
    notes: list[str]


def preprocess_data(
    runs: list[Trajectory], *, remove_sentinels: bool = False, collinear_inputs: Collection[str] = ()
) -> PreprocessedData:
    """Return the dataset of `runs`.

    Args:
        runs: with the same channels.
        remove_sentinels: whether error codes in the outputs count as missing, and isolated inputs are reported.
        collinear_inputs: the names of inputs to leave out, like exact copies of other inputs.

    Raises:
        ValueError: if a channel has no samples, every output is constant, or the data are past the limit on values.
    """
    input_names, output_names = runs[0].input_names, runs[0].output_names
    names = input_names + output_names
    p = len(input_names)
    signals, run_starts = _stack_runs(runs)
    statistics = _compute_statistics(signals, names)

    extreme_channels = _find_extreme_channels(statistics) if remove_sentinels else []
    extreme_outputs = [channel - p for channel in extreme_channels if channel >= p]
    sentinels = _remove_sentinels(signals[:, p:], extreme_outputs)
    extreme_inputs = [channel for channel in extreme_channels if channel < p]
    isolated_inputs, has_input_sentinels = _find_isolated_inputs(signals[:, :p], extreme_inputs)
    has_input_gaps = (statistics.observed_count[:p] < len(signals)).any()
    is_held = _hold_inputs(signals, p, run_starts) if has_input_gaps else np.zeros(p, dtype=bool)
    if sentinels is not None or is_held.any():
        statistics = _compute_statistics(signals, names)

    dataset, scale = _make_dataset(signals, run_starts, names, statistics, is_held)
    kept, weights, shifts, notes = _select_channels(dataset, scale > 0, collinear_inputs)
    if not len(kept) or kept[-1] < p:
        dataset.require_windows(2, 2 * len(names) + 4)
        raise ValueError("Every output is constant, so there is nothing to learn.")
    if len(kept) < len(names):
        dataset = dataset.select_channels(kept[kept < p], kept[kept >= p] - p)
    notes += [f"Input {names[channel]!r} is held between its samples." for channel in np.flatnonzero(is_held)]
    sample_times = [run.dt for run in runs if run.dt is not None]
    transform = ChannelTransform(
        input_names=input_names,
        output_names=output_names,
        dt=median_high(sample_times) if sample_times else None,
        mean=statistics.mean + shifts * scale,
        scale=scale,
        kept=kept,
        to_user=weights * scale[:, None],
        notes=tuple(notes),
        time_unit=runs[0].time_unit,
    )
    return PreprocessedData(dataset, transform, sentinels, isolated_inputs, has_input_sentinels, extreme_outputs)


def _stack_runs(runs: list[Trajectory]) -> tuple[Array, Indices]:
    """Return the signals (N, p + m) of all runs, and the first row of each."""
    lengths = np.array([len(run) for run in runs])
    p = runs[0].u.shape[1]
    shape = (int(lengths.sum()), p + runs[0].y.shape[1])
    require_value_count(shape[0] * shape[1], "The data set")
    signals = np.empty(shape)
    np.concatenate([run.u for run in runs], out=signals[:, :p])
    np.concatenate([run.y for run in runs], out=signals[:, p:])
    return signals, np.cumsum(lengths) - lengths


def _compute_statistics(signals: Array, names: tuple[str, ...]) -> ChannelStatistics:
    table = np.empty((len(ChannelStatistics._fields), len(names)))
    _accumulate_statistics(signals, table)
    statistics = ChannelStatistics(*table)
    if not statistics.observed_count.all():
        name = names[int(statistics.observed_count.argmin())]
        raise ValueError(f"Channel {name!r} has no samples at all; leave it out.")
    return statistics


@compile_kernel
def _accumulate_statistics(signals: Array, table: Array) -> None:
    """Fill the rows of `table` with the fields of `ChannelStatistics`."""
    for channel in range(signals.shape[1]):
        count = 0
        minimum, maximum = np.inf, -np.inf
        total = 0.0
        weight = 1 / len(signals)  # scaling first keeps sums of huge values finite
        for t in range(len(signals)):
            value = signals[t, channel]
            if not np.isnan(value):
                count += 1
                total += weight * value
                minimum = value if value < minimum else minimum
                maximum = value if value > maximum else maximum
        mean = minimum if minimum == maximum else total / (weight * count)

        weight = 1 / (maximum - minimum) if maximum > minimum else 1.0
        squares = step_squares = 0.0
        step_count = change_count = extreme_count = 0
        previous = np.nan
        for t in range(len(signals)):
            value = signals[t, channel]
            if not np.isnan(value):
                deviation = weight * (value - mean)
                squares += deviation * deviation
                if not minimum < value < maximum:
                    extreme_count += 1
                if not np.isnan(previous):
                    step = weight * (value - previous)
                    step_squares += step * step
                    step_count += 1
                    if value != previous:
                        change_count += 1
            previous = value

        table[0, channel] = count
        table[1, channel] = minimum
        table[2, channel] = maximum
        table[3, channel] = mean
        table[4, channel] = np.sqrt(squares / count) / weight
        has_steps = squares > 0 and step_count > 0
        table[5, channel] = 1 - step_squares * count / (2 * squares * step_count) if has_steps else 0.0
        table[6, channel] = step_count
        table[7, channel] = change_count
        table[8, channel] = extreme_count


def _find_extreme_channels(statistics: ChannelStatistics) -> list[int]:
    """Return the channels whose extreme values are remote or repeated, so that they may be isolated."""
    distance = np.maximum(statistics.maximum - statistics.mean, statistics.mean - statistics.minimum)
    is_extreme = (distance > MAX_GAUSSIAN_SCORE * statistics.std) | (statistics.extreme_count > 2)
    return [int(channel) for channel in np.flatnonzero(is_extreme)]


def _remove_sentinels(outputs: Array, channels: list[int]) -> Mask | None:
    """Set the error codes in those `channels` of `outputs` (N, m) to NaN, and return where; None if nowhere."""
    if not channels:
        return None
    sentinels = np.zeros(outputs.shape, dtype=bool)
    for channel in channels:
        sentinels[:, channel] = find_isolated_values(outputs[:, channel], certain_only=True)
    outputs[sentinels] = np.nan
    return sentinels if sentinels.any() else None


def _find_isolated_inputs(u: Array, channels: list[int]) -> tuple[Mask | None, bool]:
    """Return the isolated values (N, p) in those `channels`, or None, and whether any looks like an error code."""
    is_isolated = np.zeros(u.shape, dtype=bool)
    has_sentinels = False
    for channel in channels:
        is_isolated[:, channel] = find_isolated_values(u[:, channel], certain_only=False)
        if is_isolated[:, channel].any():
            has_sentinels |= bool(find_isolated_values(u[:, channel], certain_only=True).any())
    return (is_isolated if is_isolated.any() else None), has_sentinels


def _hold_inputs(signals: Array, p: int, run_starts: Indices) -> Mask:
    """Forward-fill, in place, the inputs that are logged on change or at a slower rate, and return which."""
    has_output = ~np.isnan(signals[:, p:]).all(axis=1)
    restarts = np.zeros(len(signals), dtype=bool)
    restarts[run_starts] = True
    is_held = np.array([_is_held(signals[:, channel], has_output) for channel in range(p)])
    for channel in np.flatnonzero(is_held):
        values, ages = find_last_observed(signals[:, [channel]], restarts)
        signals[:, [channel]] = np.where(np.isinf(ages), np.nan, values)
    return is_held


def _is_held(signal: Array, has_output: Mask) -> bool:
    """Return whether the gaps of an input (N,) mean that it kept its value."""
    is_missing = np.isnan(signal)
    if not is_missing.any():
        return False
    missing_share = is_missing[has_output].mean() if has_output.any() else 0.0
    if missing_share > MIN_HELD_MISSING_SHARE:
        return True
    # A switch whose successive values always differ is logged on change, however often it switches.
    observed = signal[~is_missing]
    if missing_share > 0.05 and np.diff(observed).all() and len(np.unique(observed)) < len(observed) / 20:
        return True
    # An input at a slower rate has evenly spaced samples.
    spacings = np.diff(np.flatnonzero(~is_missing))
    return len(spacings) > 0 and bool(np.mean(spacings == max(np.median(spacings), 2)) > 0.9)


def _make_dataset(
    signals: Array, run_starts: Indices, names: tuple[str, ...], statistics: ChannelStatistics, is_held: Mask
) -> tuple[Dataset, Array]:
    """Standardise `signals` in place. Return their dataset, and their scales (d,), which are 0 for a constant."""
    p = len(is_held)
    minimum, maximum = statistics.minimum, statistics.maximum
    exceeds_rounding = maximum - minimum > 4e-16 * np.maximum(-minimum, maximum)
    scale = np.where(exceeds_rounding, statistics.std, 0.0)
    _standardize(signals, statistics.mean, 1 / np.where(scale > 0, scale, np.inf))
    varying_outputs = p + np.flatnonzero(scale[p:] > 0)
    step_count = float(statistics.step_count[varying_outputs].sum())
    change_count = float(statistics.change_count[varying_outputs].sum())
    dataset = Dataset(
        signals=signals,
        p=p,
        run_starts=run_starts,
        names=names,
        origin=-statistics.mean / replace_zero_scales(scale),
        spans_zero=np.maximum(minimum, -maximum) <= scale / 2,
        input_correlation=np.where(is_held, 1.0, statistics.correlation[:p].clip(0, 1 - 1e-9)),
        change_counts=statistics.change_count.astype(np.int64),
        redundancy=max(step_count / max(change_count, 1), 1.0),
    )
    return dataset, scale


@compile_kernel
def _standardize(signals: Array, mean: Array, inverse_scale: Array) -> None:
    for t in range(len(signals)):
        for channel in range(len(mean)):
            signals[t, channel] = (signals[t, channel] - mean[channel]) * inverse_scale[channel]


def _select_channels(dataset: Dataset, is_varying: Mask, collinear_inputs: Collection[str]) -> _ChannelSelection:
    """Keep each varying channel that is no combination of earlier ones of its kind, nor in `collinear_inputs`."""
    p, d = dataset.p, len(is_varying)
    if is_varying.all() and not collinear_inputs and _are_clearly_independent(dataset):
        return _ChannelSelection(np.arange(d), np.eye(d), np.zeros(d), [])

    R = _compute_sample_factor(dataset)
    count = dataset.count_windows(1)
    rounding = 1e-14 * np.sqrt(count) * np.hypot(1, dataset.origin)
    kept: list[int] = []
    weights = np.zeros((d, d))
    shifts = np.zeros(d)
    notes = []
    for channel, name in enumerate(dataset.names):
        is_input = channel < p
        if not is_varying[channel]:
            notes.append(f"{'Input' if is_input else 'Output'} {name!r} is constant, so it is left out of the fit.")
            continue
        peers = [other for other in kept if (other < p) == is_input]
        regressors = R[:, [0, *(1 + other for other in peers)]]
        coefficients, residual = solve_least_squares(regressors, R[:, 1 + channel])
        tolerance = rounding[channel] + np.abs(coefficients[1:]) @ rounding[peers]
        is_exact = bool(peers and count > 2 * d and np.linalg.norm(residual) < tolerance)
        if is_exact or (is_input and name in collinear_inputs):
            weights[channel, peers] = coefficients[1:]
            shifts[channel] = coefficients[0]  # channels with different gaps have different means
            notes.append(_describe_dependence(dataset, channel, weights[channel], is_exact))
        else:
            weights[channel, channel] = 1.0
            kept.append(channel)
    return _ChannelSelection(np.array(kept, dtype=np.int64), weights[:, kept], shifts, notes)


def _are_clearly_independent(dataset: Dataset) -> bool:
    """Return whether a subsample already shows that no channel is a combination of the others."""
    starts = dataset.find_window_starts(1, REDUNDANCY_SCREEN_ROWS + 2 * dataset.signals.shape[1])
    rows = np.concatenate((np.ones((len(starts), 1)), dataset.signals.take(starts, axis=0)), axis=1)
    pivots = np.abs(compute_triangular_factor(rows).diagonal())
    return bool(pivots.min() > REDUNDANCY_SCREEN_TOLERANCE * np.sqrt(len(rows)))


def _compute_sample_factor(dataset: Dataset) -> Array:
    """Return R of the rows (1, u[t], y[t]) that are complete."""
    d = dataset.signals.shape[1]
    R = np.zeros((1 + d, 1 + d))
    for chunk in iterate_chunks(len(dataset), d):
        rows = dataset.signals[chunk]
        complete = rows[~np.isnan(rows).any(axis=1)]
        R = compute_triangular_factor(np.vstack([R, np.column_stack([np.ones(len(complete)), complete])]))
    return R


def _describe_dependence(dataset: Dataset, channel: int, weights: Array, is_exact: bool) -> str:
    """Return the note on a channel that is left out, because it is `weights` (d,) times the others."""
    sources = np.flatnonzero(np.abs(weights) > (1e-9 if is_exact else MIN_SHARED_WEIGHT))
    source_names = ", ".join(repr(dataset.names[source]) for source in sources)
    relation = "only repeats" if is_exact else "is nearly collinear with"
    note = f"{dataset.names[channel]!r} {relation} {source_names}, so it is left out of the fit."
    if channel < dataset.p:
        return f"Input {note} The data cannot determine their separate effects."
    return f"Output {note}"
