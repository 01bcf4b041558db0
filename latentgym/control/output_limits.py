"""Decides how output limits act: through which predictions, and how stiffly.

An active limit is a feedback law of its own, with a high gain. It can be unstable where the unconstrained loop is not
(Zafiriou, 1990), so its loops are checked on the plants that the data allow, and it is softened until they are stable.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from latentgym.control.design import Design, make_design
from latentgym.control.plants import make_plants, sample_plants
from latentgym.control.predictions import Predictions, predict_loop
from latentgym.control.projection import Rows, make_rows, select_rows
from latentgym.control.robustness import CheckedDesign, check_design
from latentgym.control.specification import Specification
from latentgym.core.validation import Array, Mask
from latentgym.statespace.load_filter import design_load_filter
from latentgym.statespace.responses import compute_step_response

SOFTNESSES = (1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # the violation that costs as much as a move, over its effect
MIN_Z_SCORE = 3.0  # by which a step response must differ from zero, for a limit to act through it
MIN_RESPONSE_SHARE = 1e-9  # of a pair's largest response; less is rounding
SETTLING_SAMPLES = 200  # past the predictions, at which a response stands for the steady one


class LimitDesign(NamedTuple):
    """The predictions on which an MPC keeps its limits.

    Attributes:
        design: whose loop is predicted. Under output limits it has a set point, so that it estimates loads.
        predictions: of that loop. Effects of the moves that the data do not determine are zero.
        softness: of the output limits along the horizon.
        stability_probability: the least share of stable loops under an active limit; NaN if there is no such limit.
        is_safe: whether that share suffices.
    """

    design: Design
    predictions: Predictions
    softness: float = SOFTNESSES[0]
    stability_probability: float = np.nan
    is_safe: bool = True

    @property
    def reach(self) -> Array:
        """(m,) the largest effect of unit moves on each output; zero for an output that no move is known to affect."""
        size = self.design.problem.layout.size
        return np.asarray(np.linalg.norm(self.predictions.outputs[..., :-size], axis=2).max(axis=0))

    def make_output_rows(self, lower: Array, upper: Array) -> tuple[Rows, Rows]:
        """Return the rows that bound the deviations of each output, along the horizon and at rest."""
        predictions = self.predictions
        size = self.design.problem.layout.size
        reach = self.reach
        rest_reach = np.maximum(reach, np.linalg.norm(predictions.rest_outputs[:, :-size], axis=1))
        return (
            make_rows(predictions.outputs, size, (lower, upper), self.softness * reach),
            make_rows(predictions.rest_outputs[None], size, (lower, upper), SOFTNESSES[0] * rest_reach),
        )


def find_usable_rows(rows: Rows) -> Mask:
    """Return which rows have a finite bound, and a move that affects them."""
    return np.asarray((np.isfinite(rows.lower) | np.isfinite(rows.upper)) & rows.from_moves.any(axis=1))


def design_limits(specification: Specification, design: Design, horizon: int, limited_outputs: Mask) -> LimitDesign:
    """Return the stiffest safe way in which to keep the `limited_outputs` (m,) within bounds, or else the safest."""
    length = horizon + 1 + int(design.problem.model.taps.lags.max())
    if not limited_outputs.any():
        return LimitDesign(design, predict_loop(design, horizon, length))
    if design.load_filter is None:
        design = _add_load_filter(specification, design)
    predictions = _remove_undetermined_effects(specification, design, predict_loop(design, horizon, length))
    problem = design.problem
    plants = sample_plants(problem, specification.model, specification.uncertainty)
    plants = plants or [make_plants(problem, problem.model)[0]]

    results = []
    for softness in SOFTNESSES:
        result = LimitDesign(design, predictions, softness)
        checks = [check_design(each, plants) for each in _list_active_designs(result, limited_outputs)]
        if not checks:
            return result
        results.append(_record_checks(result, checks))
        if results[-1].is_safe:
            return results[-1]
    return max(results, key=lambda each: each.stability_probability)


def _record_checks(result: LimitDesign, checks: list[CheckedDesign]) -> LimitDesign:
    probability = min(each.stability_probability for each in checks)
    return result._replace(stability_probability=probability, is_safe=all(each.is_safe for each in checks))


def _add_load_filter(specification: Specification, design: Design) -> Design:
    """Return the design for a set point at the operating point. Predictions without loads make a limited loop cycle."""
    problem = replace(design.problem, has_setpoint=True)
    load_filter = design_load_filter(problem.model, problem.manipulated, specification.resolve_adaptation(problem))
    return make_design(problem, design.regulator, load_filter)


def _remove_undetermined_effects(specification: Specification, design: Design, predictions: Predictions) -> Predictions:
    """Return `predictions` in which a move affects an output only from its first significant step response on."""
    length = len(predictions.outputs)
    p = len(design.action)
    is_significant = _find_significant_responses(specification, length + SETTLING_SAMPLES)
    has_begun = np.logical_or.accumulate(is_significant, axis=0)
    outputs = predictions.outputs.copy()
    rest_outputs = predictions.rest_outputs.copy()
    horizon = (outputs.shape[2] - design.problem.layout.size) // p
    for move in range(horizon):
        outputs[move:, :, move * p : (move + 1) * p] *= has_begun[: length - move, :, None]
    rest_outputs[:, :p] *= is_significant[-1, :, None]
    return predictions._replace(outputs=outputs, rest_outputs=rest_outputs)


def _find_significant_responses(specification: Specification, steps: int) -> Mask:
    """Return (steps, m): whether the step response to some manipulated input is known to differ from zero."""
    model = specification.model
    uncertainty = specification.uncertainty
    with np.errstate(all="ignore"):  # an unstable response may overflow, and is then significant
        size = np.nan_to_num(np.abs(np.cumsum(model.impulse_response(steps), axis=0)), nan=np.inf)
        floor = MIN_RESPONSE_SHARE * size[:-SETTLING_SAMPLES].max(axis=0)
        if uncertainty is not None:
            floor = np.maximum(floor, MIN_Z_SCORE * compute_step_response(model, uncertainty, steps).std)
    return np.asarray((~(size <= floor))[..., specification.manipulated].any(axis=2))


def _list_active_designs(limits: LimitDesign, limited_outputs: Mask) -> list[Design]:
    """Return the laws under each limit, at its earliest sample and at all, and under all limits at once."""
    m = len(limited_outputs)
    rows, rest_rows = limits.make_output_rows(np.where(limited_outputs, 0.0, -np.inf), np.full(m, np.inf))
    indices = np.flatnonzero(find_usable_rows(rows))
    rest_indices = np.flatnonzero(find_usable_rows(rest_rows))
    outputs = np.union1d(indices % m, rest_indices)
    active_sets = [(indices, rest_indices)] if len(outputs) > 1 else []
    for output in outputs:
        own = indices[indices % m == output]
        own_rest = rest_indices[rest_indices == output]
        active_sets += [(own[:1], own_rest), (own, own_rest)]
    return [
        _make_active_design(limits, select_rows(rows, active), select_rows(rest_rows, active_at_rest))
        for active, active_at_rest in active_sets
    ]


def _make_active_design(limits: LimitDesign, rows: Rows, rest_rows: Rows) -> Design:
    design = limits.design
    to_departure = limits.predictions.to_departure
    action = design.action + to_departure @ rows.compute_active_law()[: len(to_departure)]
    offset = to_departure @ rest_rows.compute_active_law()
    return design._replace(action=action + action[:, design.problem.layout.offset] @ offset)
