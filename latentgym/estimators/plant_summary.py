"""The plant in an engineer's terms: for each pair its gain, dead time and dominant modes, in the log's time unit."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from latentgym.data.time_units import TimeAxis
from latentgym.estimators.analysis import ModelEstimator, estimate_dead_time
from latentgym.estimators.verdict import Verdict
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.pair_dynamics import Mode, compute_zeros, find_dominant_modes, measure_undershoot
from latentgym.statespace.responses import (
    INTERVAL_SCORE,
    MARGINAL_SCORE,
    MAX_SETTLING_STEPS,
    MIN_DECAY,
    DcGain,
    compute_dc_gain,
    compute_settled_response,
)
from latentgym.statespace.uncertainty import make_exact_uncertainty

MAX_LISTED_PAIRS = 36
MIN_OSCILLATION = 0.2  # a complex pair whose frequency is a smaller share of its decay rate is shown as a lag
MAX_DIGITS = 6
MAX_RELATIVE_GAIN_STD = 0.25  # of each entry, or of 1 if that is larger


class PairDescription(NamedTuple):
    """The text about one input and one output. A part that does not apply is empty.

    Attributes:
        name: "input to output".
        gain: the steady-state gain or slope, with its interval.
        dead_time: the dead time, with its interval.
        dynamics: each dominant mode, and then any inverse response.
    """

    name: str
    gain: str
    dead_time: str
    dynamics: tuple[str, ...]


class PlantDescription(NamedTuple):
    """What summaries and reports say about the plant.

    Attributes:
        pairs: the first `MAX_LISTED_PAIRS`.
        omitted_count: the number of further pairs.
        relative_gains: rows of text, with the channels' names in the first row and column; empty unless the plant is
            square, with several inputs and determined gains.
        verdict: on the whole model.
    """

    pairs: list[PairDescription]
    omitted_count: int
    relative_gains: list[list[str]]
    verdict: Verdict


def describe_plant(estimator: ModelEstimator) -> PlantDescription:
    """Return the description of a fitted estimator's `model_`."""
    verdict = estimator.compute_verdict()
    pairs = _describe_pairs(estimator, verdict)
    omitted_count = estimator.model_.D.size - len(pairs)
    return PlantDescription(pairs, omitted_count, _tabulate_relative_gains(estimator, verdict), verdict)


def _describe_pairs(estimator: ModelEstimator, verdict: Verdict) -> list[PairDescription]:
    """Return the descriptions of the first `MAX_LISTED_PAIRS` pairs, by output and then by input."""
    model = estimator.model_
    axis = model.time_axis
    uncertainty = estimator.uncertainty_ or make_exact_uncertainty(model)
    gain = compute_dc_gain(model, uncertainty)
    dead_time = estimate_dead_time(estimator, uncertainty)
    step_response = compute_settled_response(model, uncertainty)
    if step_response is None:
        settling_steps = MAX_SETTLING_STEPS
        undershoot = np.zeros(model.D.shape)
    else:
        settling_steps = len(step_response)
        undershoot = measure_undershoot(model, uncertainty, step_response)
    modes = find_dominant_modes(model, uncertainty, gain, settling_steps)
    step_sizes = uncertainty.checks.step_sizes or np.full(len(model.input_names), np.nan)

    pairs = []
    for i, j in islice(np.ndindex(model.D.shape), MAX_LISTED_PAIRS):
        name = f"{model.input_names[j]} to {model.output_names[i]}"
        gain_text = "gain not determined"
        if verdict.is_gain_determined[i, j]:
            gain_text = _describe_gain(model, gain, i, j, step_sizes[j])
        dead_time_text = _describe_dead_time(dead_time.mean.item(i, j), dead_time.std.item(i, j), axis)
        dynamics = [_describe_mode(mode, axis) for mode in modes[i][j]]
        is_gain_significant = abs(gain.mean[i, j]) > MARGINAL_SCORE * gain.std[i, j]
        if undershoot[i, j] and is_gain_significant:
            dynamics.append(_describe_inverse_response(model, gain, i, j, undershoot.item(i, j)))
        pairs.append(PairDescription(name, gain_text, dead_time_text, tuple(dynamics)))
    return pairs


def summarize_plant(estimator: ModelEstimator) -> list[str]:
    """Return the lines of a summary about the plant: one for each pair, the relative gains, and then the verdict."""
    plant = describe_plant(estimator)
    lines = []
    if plant.pairs:
        lines.append("Plant, with 95% intervals:" if estimator.uncertainty_ else "Plant:")
    for pair in plant.pairs:
        parts = [part for part in (pair.gain, pair.dead_time, *pair.dynamics) if part]
        lines.append(f"  {pair.name}: {'; '.join(parts)}")
    if plant.omitted_count:
        lines.append(f"  ... and {plant.omitted_count} more; see compute_dc_gain().")
    if plant.relative_gains:
        lines.append("Relative gain array (pair each output with an input near 1, and with no negative one):")
        widths = [max(map(len, column)) for column in zip(*plant.relative_gains, strict=True)]
        for row in plant.relative_gains:
            cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
            lines.append("  " + "  ".join(cells))
    return [*lines, str(plant.verdict)]


def format_interval(mean: float, std: float) -> str:
    """Return "mean ± half-width" of the 95% interval, both rounded at the second digit of the half-width."""
    if not 0 < std < np.inf:
        return f"{mean:.4g}"
    half_width = INTERVAL_SCORE * std
    mean_exponent = np.floor(np.log10(abs(mean) or half_width))
    width_exponent = np.floor(np.log10(half_width))
    digit_count = int(np.clip(mean_exponent - width_exponent + 2, 1, MAX_DIGITS))
    return f"{_round_significant(mean, digit_count):.6g} ± {_round_significant(half_width, 2):.6g}"


def _round_significant(value: float, digit_count: int) -> float:
    """Return `value` rounded to `digit_count` significant digits."""
    return float(f"{value:.{digit_count}g}")


def _describe_gain(model: InnovationModel, gain: DcGain, i: int, j: int, step_size: float) -> str:
    """Return the gain from input `j` to output `i`.

    A two-level input cannot reveal a nonlinearity, so its gain is stated for its `step_size`, which is otherwise NaN.
    """
    mean = gain.mean[i, j]
    std = gain.std[i, j]
    if mean == 0:
        return f"no path (gain {format_interval(0.0, std)})" if std else "no path"
    if gain.is_slope[i, j]:
        axis = model.time_axis
        seconds_per_unit = (model.dt or 1.0) / axis.rate_step
        slope = format_interval(mean * seconds_per_unit, std * seconds_per_unit)
        text = f"integrating, slope {slope} per {axis.rate_unit}"
    else:
        text = f"gain {format_interval(mean, std)}"
    if np.isnan(step_size):
        return text
    return f"{text} for steps of {_round_significant(step_size, 3):g}"


def _describe_dead_time(mean: float, std: float, axis: TimeAxis) -> str:
    """Return the dead time with its 95% interval, unless that interval includes zero."""
    if not mean > INTERVAL_SCORE * std:
        return ""
    return f"dead time {format_interval(mean * axis.step, std * axis.step)} {axis.unit}"


def _describe_mode(mode: Mode, axis: TimeAxis) -> str:
    """Return the frequency and damping of an oscillating mode, else its time constant."""
    rate = np.log(mode.pole)  # per sample
    if abs(rate.imag) > MIN_OSCILLATION * abs(rate.real):
        frequency = f"frequency {abs(rate) / axis.rate_step:.3g} rad/{axis.rate_unit}"
        text = f"{frequency}, damping {-rate.real / abs(rate):.2g}"
        return f"UNSTABLE, {text}" if mode.is_unstable else text
    if mode.is_unstable:
        return f"UNSTABLE, growing e-fold in {axis.step / rate.real:.4g} {axis.unit}"
    if rate.real > -MIN_DECAY:
        return "may not settle"
    return f"time constant {-axis.step / rate.real:.4g} {axis.unit}"


def _describe_inverse_response(model: InnovationModel, gain: DcGain, i: int, j: int, undershoot: float) -> str:
    """Return the `undershoot` from input `j` to output `i` as a share of the gain, and the zero that causes it."""
    text = "inverse response"
    if not gain.is_slope[i, j]:
        text += f" of {undershoot / abs(gain.mean[i, j]):.0%}"
    zeros = compute_zeros(model, i, j)
    is_real_unstable = (zeros.imag == 0) & (zeros.real > 1)
    slowest_zero = zeros.real[is_real_unstable].min(initial=np.inf)
    if np.isinf(slowest_zero):
        return text
    axis = model.time_axis
    return f"{text}, from a zero at +{np.log(slowest_zero) / axis.rate_step:.3g} rad/{axis.rate_unit}"


def _tabulate_relative_gains(estimator: ModelEstimator, verdict: Verdict) -> list[list[str]]:
    """Return `PlantDescription.relative_gains`."""
    model = estimator.model_
    m, p = model.D.shape
    has_listable_shape = m == p and 1 < m * p <= MAX_LISTED_PAIRS
    if not (has_listable_shape and verdict.is_gain_determined.all() and estimator.uncertainty_):
        return []
    try:
        means, deviations = estimator.compute_relative_gain_array()
    except ValueError:  # the gains are singular
        return []
    rows = [["", *model.input_names]]
    for name, row_means, row_deviations in zip(model.output_names, means, deviations, strict=True):
        rows.append([name, *map(_format_relative_gain, row_means, row_deviations, strict=True)])
    return rows


def _format_relative_gain(mean: float, std: float) -> str:
    """Return an entry of the relative gain array with its interval, unless that interval is too wide."""
    is_determined = std < MAX_RELATIVE_GAIN_STD * max(abs(mean), 1)
    return format_interval(mean, std) if is_determined else "not determined"
