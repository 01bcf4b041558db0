"""What a controller is asked to do: its validated arguments, and the design that follows from them."""

from dataclasses import dataclass, replace
from typing import Any

from latentgym.control.design import design_regulator
from latentgym.control.plants import sample_plants
from latentgym.control.problem import ControlProblem, Weights, pose_problem
from latentgym.control.robustness import CheckedDesign, choose_design
from latentgym.control.tuning import choose_adaptation
from latentgym.core.validation import Array, Limits, Mask, as_bounds, as_positive, as_symmetric
from latentgym.data.channels import select_channels
from latentgym.estimators.adaptive_tracker import AdaptiveTracker
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.nonlinear.model import NonlinearModel
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.regulator import Cost, as_cost
from latentgym.statespace.uncertainty import ModelUncertainty


@dataclass(frozen=True, eq=False)
class Specification:
    """All that a design depends on. Limits and the value of the set point are not part of it.

    Attributes:
        model: the plant.
        uncertainty: of `model`, if it is known.
        manipulated: (p,) the inputs that the controller sets.
        weights: of the cost.
        has_setpoint: whether the outputs follow a set point.
        from_zero: whether the cost is measured from zero, and not from the operating point.
        adaptation: the rate per sample at which loads are estimated; None to have it chosen.
        cost: a cost on the true state, in place of the weights.
        correction_gain: of the true Kalman filter, which such a cost needs.
    """

    model: InnovationModel
    uncertainty: ModelUncertainty | None
    manipulated: Mask
    weights: Weights
    has_setpoint: bool
    from_zero: bool
    adaptation: float | None
    cost: Cost | None = None
    correction_gain: Array | None = None

    def pose_problem(self) -> ControlProblem:
        """Return the problem that the regulator solves."""
        problem = pose_problem(self.model, self.manipulated, self.weights, self.has_setpoint, self.from_zero)
        return problem if self.cost is None else replace(problem, cost=self.cost, correction_gain=self.correction_gain)

    def resolve_adaptation(self, problem: ControlProblem) -> float:
        """Return `adaptation`, or else the rate that suits `problem`, which has a set point."""
        if self.adaptation is not None:
            return self.adaptation
        return choose_adaptation(problem, design_regulator(problem))

    def has_same_objective(self, other: Specification) -> bool:
        """Return whether no assignment lies between this specification and `other`. The models may differ."""
        is_same_mode = self.has_setpoint == other.has_setpoint and self.adaptation == other.adaptation
        return is_same_mode and self.weights is other.weights


def require_model(estimator: Estimator | InnovationModel) -> InnovationModel:
    """Return the model of `estimator`. Raises ValueError if it has none."""
    model = getattr(estimator, "model_", estimator)
    if isinstance(estimator, AdaptiveTracker):
        raise ValueError("This needs an estimator, not its tracker; pass tracker.to_estimator().")
    if isinstance(model, NonlinearModel):
        raise ValueError("This needs a linear model; pass estimator.linearize(u=operating_input), or use lg.MPC.")
    if not isinstance(model, InnovationModel):
        raise ValueError(
            f"This needs an estimator with a model_, and this {type(estimator).__name__} has none; fit it first."
        )
    return model


def as_adaptation(value: Any) -> float | None:
    """Return None, or a rate in (0, 1]."""
    if value is None:
        return None
    if as_positive(value, "adaptation") > 1:
        raise ValueError(f"adaptation must be at most 1, not {value}.")
    return float(value)


def as_rate_limit(value: Any, action_size: int) -> Limits:
    """Return the bounds on the change of an action, which must include zero."""
    limits = as_bounds(value, action_size, "rate_limit")
    if (limits.lb > 0).any() or (limits.ub < 0).any():
        raise ValueError(f"rate_limit must allow the inputs to stay as they are, but is {value!r}.")
    return limits


def select_manipulated_inputs(input_names: tuple[str, ...], disturbance_inputs: Any) -> Mask:
    """Return which inputs (p,) are not among `disturbance_inputs`. Raises ValueError if there is none."""
    manipulated = ~select_channels(disturbance_inputs, input_names, "disturbance_inputs")
    if not manipulated.any():
        raise ValueError("The model has no inputs other than disturbance_inputs, so there is nothing to control.")
    return manipulated


def make_specification(
    estimator: Estimator | InnovationModel,
    *,
    output_weight: Any,
    input_weight: Any,
    rate_weight: Any = 0.0,
    has_setpoint: bool,
    from_zero: bool,
    adaptation: Any,
    disturbance_inputs: Any,
    cost: Any = None,
) -> Specification:
    """Validate the arguments of `lg.LQG` or `lg.MPC`. Raises ValueError, which names the argument at fault."""
    model = require_model(estimator)
    manipulated = select_manipulated_inputs(model.input_names, disturbance_inputs)
    action_size = int(manipulated.sum())
    weights = Weights(
        as_symmetric(output_weight, "output_weight", len(model.C)),
        as_symmetric(input_weight, "input_weight", action_size),
        as_symmetric(rate_weight, "rate_weight", action_size),
    )
    uncertainty = None if isinstance(estimator, Kalman) else getattr(estimator, "uncertainty_", None)
    uncertainty = uncertainty if isinstance(uncertainty, ModelUncertainty) else None
    specification = Specification(
        model, uncertainty, manipulated, weights, has_setpoint, bool(from_zero), as_adaptation(adaptation)
    )
    if cost is None:
        return specification
    if not isinstance(estimator, Kalman):
        raise ValueError("A state cost needs the true Kalman filter's basis; use output_weight and input_weight.")
    state_cost = as_cost(cost, model.order, action_size)
    return replace(specification, cost=state_cost, correction_gain=estimator.correction_gain_)


def design_controller(specification: Specification, is_provisional: bool) -> CheckedDesign:
    """Return the design for `specification`, checked on the plants that the data allow; see `choose_design`."""
    problem = specification.pose_problem()
    plants = sample_plants(problem, specification.model, specification.uncertainty)
    adaptation = specification.resolve_adaptation(problem) if problem.has_setpoint else None
    return choose_design(problem, plants, adaptation, is_provisional)
