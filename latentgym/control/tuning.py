"""Chooses how fast loads are estimated: as fast as the loop's margin and the noise in the action allow."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from latentgym.control.design import Regulator, make_design
from latentgym.control.loops import compute_loop_responses, measure_sensitivity_peak
from latentgym.control.problem import ControlProblem
from latentgym.statespace.load_filter import design_load_filter

ADAPTATIONS = np.geomspace(0.003, 0.5, 32)  # per sample
FREQUENCY_COUNT = 100
MAX_PEAK = 1.3  # of the balanced sensitivity: a gain margin of 2.25, and a phase margin of 42 degrees
MAX_PEAK_RATIO = 1.2  # to the peak at the slowest rate, for a plant that does not allow `MAX_PEAK`
MAX_NOISE_SHARE = 0.1  # of an input's standard deviation in the training data
MAX_NOISE_RATIO = 1.3  # to the noise at the slowest rate, where that already exceeds this share


class _Measures(NamedTuple):
    """The sensitivity's peak, and the largest noise in an action relative to what is allowed."""

    peak: float
    noise: float


def choose_adaptation(problem: ControlProblem, regulator: Regulator) -> float:
    """Return the highest of `ADAPTATIONS` that keeps the margin and the noise, by bisection."""
    slowest = _measure_loop(problem, regulator, ADAPTATIONS[0])
    max_peak = max(MAX_PEAK, MAX_PEAK_RATIO * slowest.peak)
    max_noise = max(1.0, MAX_NOISE_RATIO * slowest.noise)

    def is_too_fast(adaptation: float) -> bool:
        measures = _measure_loop(problem, regulator, adaptation)
        return measures.peak > max_peak or measures.noise > max_noise

    return float(ADAPTATIONS[bisect_left(ADAPTATIONS, True, lo=1, key=is_too_fast) - 1])


def _measure_loop(problem: ControlProblem, regulator: Regulator, adaptation: float) -> _Measures:
    model = problem.model
    manipulated = problem.manipulated
    design = make_design(problem, regulator, design_load_filter(model, manipulated, adaptation))
    responses = compute_loop_responses(design, FREQUENCY_COUNT)
    # In units of equal cost, the peak does not depend on the units of the inputs.
    costs = np.sqrt(regulator.hessian.diagonal())
    peak = measure_sensitivity_peak(responses.to_input_error * costs[:, None] / costs)
    spectra = np.sum(np.abs(responses.to_sensor_error @ model.noise_root) ** 2, axis=2)
    noise = np.sqrt(np.trapezoid(spectra, responses.omega, axis=0) / np.pi)
    input_std = model.input_std[manipulated]
    allowed_noise = MAX_NOISE_SHARE * np.where(input_std > 0, input_std, np.inf)
    return _Measures(peak, float(np.max(noise / allowed_noise)))
