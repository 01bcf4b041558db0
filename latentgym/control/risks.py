"""Describes why a loop may be unstable on the real plant."""

from collections.abc import Iterator

import numpy as np

from latentgym.control.output_limits import LimitDesign
from latentgym.control.problem import ControlProblem
from latentgym.control.robustness import MIN_STABLE_SHARE, CheckedDesign
from latentgym.core.validation import Array, Mask
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.kalman import Kalman
from latentgym.estimators.verdict import find_ambiguous_dead_time
from latentgym.identification import MAX_PARAMETERS, exceeds_parameter_limit
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.responses import compute_frequency_response
from latentgym.statespace.uncertainty import ModelUncertainty

MAX_SILENT_SCALE = 100.0  # a larger factor on the input weight gives another controller than was asked for


def list_design_risks(checked: CheckedDesign, uncertainty: ModelUncertainty | None) -> Iterator[str]:
    """Yield a message if the design failed its check, or passed it only with a far heavier input weight."""
    if uncertainty is None:
        return
    problem = checked.design.problem
    input_scale = checked.design.regulator.input_scale
    if checked.stability_probability < MIN_STABLE_SHARE:
        finding = f"The loop is stable on only {checked.stability_probability:.0%} of"
    elif input_scale > MAX_SILENT_SCALE:
        finding = f"Only with {input_scale:g} times the input weight is the loop stable on"
    else:
        return
    yield f"{finding} the models that the data allow. {_describe_missing_excitation(problem, uncertainty)}"


def list_limit_risks(limits: LimitDesign, limited_outputs: Mask, is_law_safe: bool) -> Iterator[str]:
    """Yield a message for output limits that cannot act, and for those that alone make the loop unsafe."""
    problem = limits.design.problem
    has_rest_effect = limits.predictions.rest_outputs[:, : -problem.layout.size].any(axis=1)
    is_unreachable = limited_outputs & (limits.reach == 0) & ~has_rest_effect
    if is_unreachable.any():
        names = np.array(problem.model.output_names)[is_unreachable].tolist()
        yield f"output_limit cannot be enforced on {names}: the data show no effect of the action on them."
    if is_law_safe and not limits.is_safe:
        yield (
            f"While an output limit is active, the loop is stable on only {limits.stability_probability:.0%} of the "
            "models that the data allow. Record longer, or lower adaptation."
        )


def list_model_risks(estimator: object, model: InnovationModel, uncertainty: ModelUncertainty | None) -> Iterator[str]:
    """Yield a message for each weakness of the model that the check on sampled plants cannot see."""
    is_learned = isinstance(estimator, ModelEstimator) and not isinstance(estimator, Kalman)
    if is_learned and uncertainty is None and exceeds_parameter_limit(model.core.order, *model.core.D.shape[::-1]):
        yield (
            f"The model has over {MAX_PARAMETERS:,} parameters, too many for an uncertainty, so the loop's stability "
            "is unchecked. Lightly damped modes that the model lacks may make it unstable."
        )
    if uncertainty and set(uncertainty.unidentified_inputs) & set(uncertainty.checks.feedback_inputs):
        yield (
            "An input only followed the outputs in the training data, so the model may describe the old controller, "
            "and this loop may be unstable. Add an independent signal to that input."
        )
    if uncertainty and (ambiguity := find_ambiguous_dead_time(model, uncertainty)):
        yield f"{ambiguity.evidence} The loop may then be unstable. {ambiguity.advice}"
    # The fit gives the joint effect of collinear inputs to the first of them, and none to the others.
    is_dropped = (model.input_std > 0) & ~model.B.any(axis=0) & ~model.D.any(axis=0)
    if is_dropped.any():
        yield (
            f"{np.array(model.input_names)[is_dropped].tolist()} only moved together with other inputs in the "
            "training data, so moving those alone may make the loop unstable. Excite each input independently."
        )


def find_setpoint_risk(problem: ControlProblem, setpoint: Array | None) -> str | None:
    """Return a message if no input holds the weighted outputs near `setpoint` (m,)."""
    if setpoint is None:
        return None
    model = problem.model
    weight = problem.weights.output
    deviation = setpoint - model.y_offset
    outputs = problem.target[-len(model.C) :]
    reached = outputs[:, problem.layout.setpoint] @ deviation + outputs[:, -1]
    error = reached - deviation
    if not error @ weight @ error > 0.01 * (deviation @ weight @ deviation) > 0:
        return None
    return (
        f"The inputs cannot hold this set point; the nearest is {reached + model.y_offset}. Give zero output_weight to "
        "outputs that may go free."
    )


def _describe_missing_excitation(problem: ControlProblem, uncertainty: ModelUncertainty) -> str:
    model = problem.model
    omega = np.geomspace(1e-3, 3, 25) / (model.dt or 1)
    response = compute_frequency_response(model, uncertainty, omega)
    errors = np.linalg.norm(response.magnitude_std, axis=1)
    # An error matters where it is large beside the response, unless both are negligible.
    shares = errors / np.hypot(np.linalg.norm(response.mean, axis=1), 0.1 * np.median(np.abs(response.mean)) + 1e-300)
    index, channel = np.unravel_index(np.argmax(np.where(problem.manipulated, shares, 0.0)), shares.shape)
    return (
        f"The least known response is that to {model.input_names[channel]!r} near {omega[index]:.2g} "
        f"rad/{'s' if model.dt else 'sample'}: record longer, with more excitation there."
    )
