"""An LQG controller from any estimator that has a model."""

from itertools import compress
from typing import Any

lazy import control

from latentgym.control.base import ModelController
from latentgym.control.specification import make_specification
from latentgym.core.validation import Array
from latentgym.estimators.base import Estimator
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.python_control import make_state_space
from latentgym.statespace.regulator import LinearLaw


class LQG(ModelController):
    """Minimises the mean of y'Qy + u'Ru, measured from the model's operating point or from a set point.

    Call `reset()`, then `u = act(y)` at each sample. The action uses that sample's measurement; with
    feedthrough, where y[t] depends on u[t], see `act`. The controller runs the filter of `model_`.

    Args:
        estimator: a fitted estimator with `model_`, or an `InnovationModel`.
        output_weight, input_weight: Q and R, each a number, one value per channel, or a matrix.
        setpoint: outputs (m,) to hold with no steady offset, despite model error and constant
            disturbances. With more weighted outputs than inputs, the nearest point in the norm of Q.
        action_limit: a magnitude, one per input, a Box such as `env.action_space`, or a `scipy.optimize.Bounds`.
            The filter sees the clipped action and there is no integrator, so nothing winds up.
        cost: (Q, R, S) on the state, such as `env.unwrapped.cost`, in place of the two weights.
            Only the true `Kalman` has that state.
        adaptation: the rate per sample, at most 1, at which unmeasured loads are estimated. A higher one rejects
            them sooner, and passes more noise to the action. By default it is chosen from the noise and the margins.
        from_zero: measure y and u from zero: the loop rests at the model's cheapest equilibrium, wherever
            its operating point is.
        disturbance_inputs: inputs, by name or index, that are measured and cannot be moved. Pass them as
            `act(y, disturbance=d)`. The action, R and the limit then cover the other inputs only.
        excitation, seed: on an `AdaptiveKalman`, the controller follows the model, and adds noise to the action so
            that the plant stays identifiable. `excitation` multiplies the size of that noise, and 0 turns it off.

    Raises:
        ValueError: if an argument is invalid, or no gain stabilises the model.
    """

    __slots__ = ()

    def __init__(
        self,
        estimator: Estimator | InnovationModel,
        output_weight: Any = 1.0,
        input_weight: Any = 1.0,
        setpoint: Any = None,
        *,
        action_limit: Any = None,
        cost: tuple[Any, Any, Any] | None = None,
        adaptation: float | None = None,
        from_zero: bool = False,
        disturbance_inputs: Any = (),
        excitation: float | None = None,
        seed: int | None = 0,
    ) -> None:
        specification = make_specification(
            estimator,
            output_weight=output_weight,
            input_weight=input_weight,
            has_setpoint=setpoint is not None,
            from_zero=from_zero,
            adaptation=adaptation,
            disturbance_inputs=disturbance_inputs,
            cost=cost,
        )
        super().__init__(estimator, specification, setpoint, action_limit, excitation, seed)

    @property
    def gain(self) -> Array:
        """G of the action -G x[t|t-1] - Ge e[t]."""
        return self.design.regulator.gain

    @property
    def innovation_gain(self) -> Array:
        """Ge of that action."""
        return self.design.innovation_gain

    @property
    def law(self) -> LinearLaw | None:
        """The controller as matrices; None under an action limit, with disturbance inputs, or if it adapts."""
        return None if self._is_limited or self._has_disturbances or self._follower else self.get_unconstrained_law()

    def get_law_state(self) -> Array | None:
        """Return the state of `law` for the coming sample; None before switch-on and while the filter's gain varies."""
        self._finish_pending_sample()
        tracker = self._filter.tracker
        return tracker.state if tracker.is_steady and not self._awaits_rest_point else None

    def to_control(self) -> control.StateSpace:
        """Return a python-control StateSpace from y to u, in deviations and without the action limit.

        The sign is included: close the loop with `control.feedback(plant, controller, sign=1)`.
        """
        action, update, from_applied = self.get_unconstrained_law()
        update = update + from_applied @ action
        size = len(update)
        matrices = update[:, :size], update[:, size:-1], action[:, :size], action[:, size:-1]
        names = list(compress(self.model.input_names, self._specification.manipulated))
        return make_state_space(matrices, self.model.dt, self.model.output_names, names)
