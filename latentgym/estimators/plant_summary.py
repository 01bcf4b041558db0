"""The plant in an engineer's terms: for each pair its gain, dead time and dominant modes, in the log's time unit."""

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
    """The text about one input and one output. A part that does not apply is empty."""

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
    model, verdict = estimator.model_, estimator.compute_verdict()
    uncertainty = estimator.uncertainty_ or make_exact_uncertainty(model)
    gain = compute_dc_gain(model, uncertainty)
    dead_time = estimate_dead_time(estimator, uncertainty)
    step_response = compute_settled_response(model, uncertainty)
    modes = find_dominant_modes(
        model, uncertainty, gain, MAX_SETTLING_STEPS if step_response is None else len(step_response)
    )
    undershoot = (
        np.zeros(model.D.shape) if step_response is None else measure_undershoot(model, uncertainty, step_response)
    )
    step_sizes = uncertainty.checks.step_sizes or np.full(len(model.input_names), np.nan)
    pairs = []
    for i, j in list(np.ndindex(model.D.shape))[:MAX_LISTED_PAIRS]:
        dynamics = [_describe_mode(mode, model.time_axis) for mode in modes[i][j]]
        if undershoot[i, j] and abs(gain.mean[i, j]) > MARGINAL_SCORE * gain.std[i, j]:
            dynamics.append(_describe_inverse_response(model, gain, i, j, undershoot.item(i, j)))
        pairs.append(
            PairDescription(
                f"{model.input_names[j]} to {model.output_names[i]}",
                _describe_gain(model, gain, i, j, step_sizes[j])
                if verdict.is_gain_determined[i, j]
                else "gain not determined",
                _describe_dead_time(dead_time.mean.item(i, j), dead_time.std.item(i, j), model.time_axis),
                tuple(dynamics),
            )
        )
    return PlantDescription(pairs, model.D.size - len(pairs), _tabulate_relative_gains(estimator, verdict), verdict)


def summarize_plant(estimator: ModelEstimator) -> list[str]:
    """Return the lines of a summary about the plant: one for each pair, the relative gains, and then the verdict."""
    plant = describe_plant(estimator)
    lines = []
    if plant.pairs:
        lines.append("Plant, with 95% intervals:" if estimator.uncertainty_ else "Plant:")
    for pair in plant.pairs:
        lines.append(f"  {pair.name}: {'; '.join(filter(None, (pair.gain, pair.dead_time, *pair.dynamics)))}")
    if plant.omitted_count:
        lines.append(f"  ... and {plant.omitted_count} more; see compute_dc_gain().")
    if plant.relative_gains:
        lines.append("Relative gain array (pair each output with an input near 1, and with no negative one):")
        widths = [max(map(len, column)) for column in zip(*plant.relative_gains, strict=True)]
        lines += ["  " + "  ".join(map(str.rjust, row, widths, strict=True)) for row in plant.relative_gains]
    return [*lines, str(plant.verdict)]


def format_interval(mean: float, std: float) -> str:
    """Return "mean ± half the 95% interval", with no digit of the mean beyond the second of that half."""
    if not 0 < std < np.inf:
        return f"{mean:.4g}"
    half_width = INTERVAL_SCORE * std
    digits = np.floor(np.log10(abs(mean) or half_width)) - np.floor(np.log10(half_width)) + 2
    rounded_mean = float(f"{mean:.{int(np.clip(digits, 1, MAX_DIGITS))}g}")
    return f"{rounded_mean:.6g} ± {float(f'{half_width:.2g}'):.6g}"


def _describe_gain(model: InnovationModel, gain: DcGain, i: int, j: int, step_size: float) -> str:
    """Return the gain. With a two-level input no nonlinearity can show, so the gain is stated for that amplitude."""
    mean, std, axis = gain.mean[i, j], gain.std[i, j], model.time_axis
    if not mean:
        return f"no path (gain {format_interval(0.0, std)})" if std else "no path"
    if gain.is_slope[i, j]:
        seconds = (model.dt or 1.0) / axis.rate_step
        text = f"integrating, slope {format_interval(mean * seconds, std * seconds)} per {axis.rate_unit}"
    else:
        text = f"gain {format_interval(mean, std)}"
    return text if np.isnan(step_size) else f"{text} for steps of {float(f'{step_size:.3g}'):g}"


def _describe_dead_time(mean: float, std: float, axis: TimeAxis) -> str:
    """Return the dead time with its 95% interval, unless that interval includes zero."""
    if not mean > INTERVAL_SCORE * std:
        return ""
    return f"dead time {format_interval(mean * axis.step, std * axis.step)} {axis.unit}"


def _describe_mode(mode: Mode, axis: TimeAxis) -> str:
    rate = np.log(mode.pole)  # per sample
    if abs(rate.imag) > MIN_OSCILLATION * abs(rate.real):
        frequency = f"frequency {abs(rate) / axis.rate_step:.3g} rad/{axis.rate_unit}"
        return f"{'UNSTABLE, ' * mode.is_unstable}{frequency}, damping {-rate.real / abs(rate):.2g}"
    if mode.is_unstable:
        return f"UNSTABLE, growing e-fold in {axis.step / rate.real:.4g} {axis.unit}"
    if rate.real > -MIN_DECAY:
        return "may not settle"
    return f"time constant {-axis.step / rate.real:.4g} {axis.unit}"


def _describe_inverse_response(model: InnovationModel, gain: DcGain, i: int, j: int, undershoot: float) -> str:
    text = "inverse response" if gain.is_slope[i, j] else f"inverse response of {undershoot / abs(gain.mean[i, j]):.0%}"
    zeros = compute_zeros(model, i, j)
    slowest_zero = zeros.real[(zeros.imag == 0) & (zeros.real > 1)].min(initial=np.inf)
    if np.isinf(slowest_zero):
        return text
    axis = model.time_axis
    return f"{text}, from a zero at +{np.log(slowest_zero) / axis.rate_step:.3g} rad/{axis.rate_unit}"


def _tabulate_relative_gains(estimator: ModelEstimator, verdict: Verdict) -> list[list[str]]:
    model = estimator.model_
    m, p = model.D.shape
    if (
        m != p
        or not 1 < m * p <= MAX_LISTED_PAIRS
        or not verdict.is_gain_determined.all()
        or not estimator.uncertainty_
    ):
        return []
    try:
        means, deviations = estimator.compute_relative_gain_array()
    except ValueError:  # the gains are singular
        return []

    def format_cell(mean: float, std: float) -> str:
        return format_interval(mean, std) if std < MAX_RELATIVE_GAIN_STD * max(abs(mean), 1) else "not determined"

    cells = [map(format_cell, *row, strict=True) for row in zip(means, deviations, strict=True)]
    return [["", *model.input_names], *([name, *row] for name, row in zip(model.output_names, cells, strict=True))]
