"""An LQG controller from any estimator that has a model."""

from itertools import compress
from typing import Any

import numpy as np
lazy import control

from latentgym.control.base import ModelController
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
        adaptation: how fast, per sample, the steady disturbance is estimated under a set point.
        from_zero: measure y and u from zero: the loop rests at the model's cheapest equilibrium, wherever
            its operating point is.
        disturbance_inputs: inputs, by name or index, that are measured and cannot be moved. Pass them as
            `act(y, disturbance=d)`. The action, R and the limit then cover the other inputs only.
        excitation, seed: on an `AdaptiveKalman`, the controller follows the model, and adds noise to the action so
            that the plant stays identifiable. `excitation` multiplies the size of that noise, and 0 turns it off.
    """

    def __init__(
        self,
        estimator: Estimator | InnovationModel,
        output_weight: Any = 1.0,
        input_weight: Any = 1.0,
        setpoint: Any = None,
        action_limit: Any = None,
        cost: tuple[Any, Any, Any] | None = None,
        adaptation: float = 0.03,
        from_zero: bool = False,
        disturbance_inputs: Any = (),
        excitation: float | None = None,
        seed: int | None = 0,
    ) -> None:
        super().__init__(
            estimator, output_weight, input_weight, 0.0, setpoint, action_limit, disturbance_inputs, adaptation,
            from_zero, excitation, seed, cost,
        )  # fmt: skip

    @property
    def gain(self) -> Array:
        """G of the action -G x[t|t-1] - Ge e[t]."""
        return self.design.gain

    @property
    def innovation_gain(self) -> Array:
        return self.design.innovation_gain

    @property
    def law(self) -> LinearLaw | None:
        """The controller as matrices; None under an action limit, with disturbance inputs, or if it adapts."""
        return None if self._is_limited or self._has_disturbances or self._follower else self.get_unconstrained_law()

    def get_law_state(self) -> Array | None:
        """Return the state of `law` for the coming sample; None while the filter's gain still varies."""
        self._catch_up()
        if not self._tracker.is_steady:
            return None
        bias = self._signal[self.problem.layout.bias]
        return self._tracker.state if self._setpoint is None else np.concatenate([self._tracker.state, bias])

    def to_control(self) -> control.StateSpace:
        """Return a python-control StateSpace from y to u, in deviations and without the action limit.

        The sign is included: close the loop with `control.feedback(plant, controller, sign=1)`.
        """
        action, update, from_applied = self.get_unconstrained_law()
        update, size, model = update + from_applied @ action, len(update), self.model
        matrices = update[:, :size], update[:, size:-1], action[:, :size], action[:, size:-1]
        names = list(compress(model.input_names, self.problem.manipulated))
        return make_state_space(matrices, model.dt, model.output_names, names)
