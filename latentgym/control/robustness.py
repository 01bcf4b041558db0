"""Checks a design on the plants that the data allow, and detunes it until nearly all of their loops are stable."""

from typing import NamedTuple

import numpy as np

from latentgym.control.design import Design, design_regulator, make_design
from latentgym.control.loops import compute_growth_rates
from latentgym.control.plants import Plants
from latentgym.control.problem import ControlProblem
from latentgym.statespace.load_filter import design_load_filter

MIN_STABLE_SHARE = 0.95
MIN_HARMFUL_GROWTH = 2e-4  # per sample; slower growth is reported, but is not worth a costlier design
INPUT_SCALES = (1.0, 4.0, 0.25, 16.0, 256.0, 1 / 16, 4096.0, 1e6)  # the factors on the input weight that are tried
SLOWDOWNS = (1.0, 2.0, 4.0)  # of the load estimate, which are tried first


class Detuning(NamedTuple):
    """The factor on the input weight, and the divisor of the rate at which loads are estimated."""

    input_scale: float
    slowdown: float


class CheckedDesign(NamedTuple):
    """A design with the outcome of its check.

    Attributes:
        design: the law.
        stability_probability: the share of the sampled loops that are stable; NaN if there are none.
        is_safe: whether that share suffices.
        growth: the mean rate at which the sampled loops diverge.
    """

    design: Design
    stability_probability: float = np.nan
    is_safe: bool = True
    growth: float = 0.0


def list_detunings(problem: ControlProblem) -> list[Detuning]:
    """Return the detunings in the order in which they are tried. The first leaves the design as it is."""
    slowdowns = SLOWDOWNS if problem.has_setpoint else SLOWDOWNS[:1]
    detunings = [Detuning(1.0, slowdown) for slowdown in slowdowns]
    return detunings + [Detuning(scale, slowdowns[-1] * max(scale, 1) ** 0.25) for scale in INPUT_SCALES[1:]]


def make_detuned_design(problem: ControlProblem, adaptation: float | None, detuning: Detuning) -> Design:
    """Return the design of `problem` under `detuning`. `adaptation` is None if there is no set point."""
    regulator = design_regulator(problem, detuning.input_scale)
    if adaptation is None:
        return make_design(problem, regulator)
    load_filter = design_load_filter(problem.model, problem.manipulated, adaptation / detuning.slowdown)
    return make_design(problem, regulator, load_filter)


def check_design(design: Design, plants: list[Plants]) -> CheckedDesign:
    """Return `design` with the outcome of its loops around `plants`. Without plants it counts as safe."""
    if not plants:
        return CheckedDesign(design)
    rates = compute_growth_rates(design, plants)
    max_harmless_rate = MIN_HARMFUL_GROWTH if design.regulator.input_scale == 1 else 0.0
    is_safe = bool(np.mean(rates < max_harmless_rate) >= MIN_STABLE_SHARE)
    return CheckedDesign(design, float(np.mean(rates < 0)), is_safe, float(rates.clip(0).mean()))


def choose_design(
    problem: ControlProblem, plants: list[Plants], adaptation: float | None, is_provisional: bool
) -> CheckedDesign:
    """Return the first safe design of `list_detunings`, or else the one without a factor on the input weight.

    A provisional design has to last only until a better model comes, so it is else the one that diverges slowest.
    """
    designs = []
    for detuning in list_detunings(problem):
        designs.append(check_design(make_detuned_design(problem, adaptation, detuning), plants))
        if designs[-1].is_safe:
            return designs[-1]
    if is_provisional:
        return min(designs, key=lambda each: each.growth)
    unscaled = [each for each in designs if each.design.regulator.input_scale == 1]
    return max(unscaled, key=lambda each: each.stability_probability)
