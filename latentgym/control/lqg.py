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
    """A linear-quadratic-Gaussian controller: the Kalman filter of a model, with the optimal feedback on its estimate.

    ```text
    minimise  the mean of  y[t]' Q y[t] + u[t]' R u[t]
    u[t] = -G x[t|t-1] - Ge e[t]
    ```

    Here e is the innovation, and y and u are deviations from the model's operating point, or from the equilibrium at a
    set point. The model has m outputs and p manipulated inputs. Call `reset()`, then `u = act(y)` at each sample.

    `setpoint`, `action_limit`, the weights and `adaptation` can be assigned while the controller runs, and hold from
    the next sample. Assigning anything else raises AttributeError.

    Args:
        estimator: a fitted estimator with `model_`, or an `InnovationModel`.
        output_weight: Q; a number, one value per output, or a matrix (m, m).
        input_weight: R; a number, one value per input, or a matrix (p, p).
        setpoint: outputs (m,) to hold with no steady offset, despite model error and constant
            disturbances. With more weighted outputs than inputs, the nearest point in the norm of Q.
        action_limit: a magnitude, one per input, a Box such as `env.action_space`, or a `scipy.optimize.Bounds`.
            The filter receives the clipped action and there is no integrator, so there is no windup.
        cost: (Q, R, S) on the state, such as `env.unwrapped.cost`, in place of the two weights.
            Only the true `Kalman` has that state.
        adaptation: the rate per sample, at most 1, at which unmeasured loads are estimated. A higher one rejects
            them sooner, and passes more noise to the action. By default it is chosen from the noise and the margins.
        from_zero: measure y and u from zero: the loop settles at the model's cheapest equilibrium, wherever
            its operating point is.
        disturbance_inputs: inputs, by name or index, that are measured and cannot be manipulated. Pass them as
            `act(y, disturbance=d)`. The action, R and the limit then cover the other inputs only.
        excitation: on an `AdaptiveKalman`, the controller follows the model, and adds noise to the action so that
            the plant stays identifiable. This multiplies the size of that noise, and 0 turns it off.
        seed: fixes that noise.

    Raises:
        ValueError: if an argument is invalid, or no gain stabilises the model.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> system = lg.LinearSystem(A=0.9, B=0.5, C=1, W=1e-6, V=1e-6)
        >>> controller = lg.LQG(lg.Kalman(system), setpoint=2.0)
        >>> run = lg.collect(lg.LinearEnv(system), steps=100, policy=controller, excitation=None)
        >>> np.round(run.y[-1], 1)
        array([2.])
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
        """The state gain G (p, n) in the action `-G x[t|t-1] - Ge e[t]`."""
        return self.design.regulator.gain

    @property
    def innovation_gain(self) -> Array:
        """The innovation gain Ge (p, m) in the action `-G x[t|t-1] - Ge e[t]`."""
        return self.design.innovation_gain

    @property
    def law(self) -> LinearLaw | None:
        """The controller as matrices; None under an action limit, with disturbance inputs, or if it adapts."""
        return None if self._is_limited or self._has_disturbances or self._follower else self.get_unconstrained_law()

    def get_law_state(self) -> Array | None:
        """Return the state from which `law` continues this controller exactly.

        Returns:
            The state for the next sample; None until the filter has started and its gain is steady.
        """
        self._finish_pending_sample()
        tracker = self._filter.tracker
        return tracker.state if tracker.is_steady and not self._awaits_rest_point else None

    def to_control(self) -> control.StateSpace:
        """Convert the controller to python-control, in deviations and without the action limit.

        The sign is included: close the loop with `control.feedback(plant, controller, sign=1)`.

        Returns:
            A discrete-time `StateSpace` from the m outputs to the p manipulated inputs.

        Raises:
            ImportError: if python-control is not installed.
        """
        action, update, from_applied = self.get_unconstrained_law()
        update = update + from_applied @ action
        size = len(update)
        matrices = update[:, :size], update[:, size:-1], action[:, :size], action[:, size:-1]
        names = list(compress(self.model.input_names, self._specification.manipulated))
        return make_state_space(matrices, self.model.dt, self.model.output_names, names)
