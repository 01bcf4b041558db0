"""Model-predictive control, as departures from the LQG law (Rossiter, Kouvaritakis and Rice 1998).

With u[k] = law + v[k], the infinite-horizon cost is a constant plus the sum of v[k]' H v[k]. That is well
conditioned on unstable plants, holds the terminal cost, and needs no solver while no limit is active.
"""

from typing import Any

import numpy as np
from scipy.linalg import block_diag
lazy import daqp

from latentgym.control.base import ModelController, require_model
from latentgym.core.linalg import compute_observability
from latentgym.core.validation import Array, as_bounds, as_count, as_signal
from latentgym.data.channels import select_channels
from latentgym.estimators.base import Estimator
from latentgym.statespace.model import InnovationModel

MAX_VARIABLES = 2000  # horizon x manipulated inputs
SOFT = 8  # DAQP's code for a constraint that may yield
INFINITY = 1e30


class MPC(ModelController):
    """Minimises the cost of `lg.LQG`, plus that of the input changes, within limits.

    Args:
        horizon: the number of free moves. Output limits are checked that far past the longest dead time.
        rate_weight: the weight on u[t] - u[t-1].
        action_limit, rate_limit: hard limits on u[t] and on u[t] - u[t-1]. The first action's predecessor is the
            operating point.
        output_limit: soft limits on the predicted outputs, which yield only where they cannot be met.

    Each limit is a magnitude, one per channel, a Box or a `scipy.optimize.Bounds`. See `lg.LQG` for the rest.
    """

    _gradient: Array | None  # of the cost in the moves, under a preview

    def __init__(
        self,
        estimator: Estimator | InnovationModel,
        horizon: int = 20,
        output_weight: Any = 1.0,
        input_weight: Any = 1.0,
        rate_weight: Any = 0.0,
        setpoint: Any = None,
        action_limit: Any = None,
        rate_limit: Any = None,
        output_limit: Any = None,
        disturbance_inputs: Any = (),
        adaptation: float = 0.03,
        from_zero: bool = False,
        excitation: float | None = None,
        seed: int | None = 0,
    ) -> None:
        model = require_model(estimator)
        count = int(np.sum(~select_channels(disturbance_inputs, model.input_names, "disturbance_inputs")))
        self.horizon = as_count(horizon, "horizon", maximum=MAX_VARIABLES // max(count, 1))
        self.rate_bounds = as_bounds(rate_limit, count, "rate_limit")
        self.output_bounds = as_bounds(output_limit, len(model.C), "output_limit")
        if (self.rate_bounds[0] > 0).any() or (self.rate_bounds[1] < 0).any():
            raise ValueError(f"rate_limit must allow the inputs to stay as they are, but is {rate_limit!r}.")
        super().__init__(
            estimator, output_weight, input_weight, rate_weight, setpoint, action_limit, disturbance_inputs,
            adaptation, from_zero, excitation, seed,
        )  # fmt: skip

    def act(self, y: Any, disturbance: Any = None, preview: Any = None) -> Array:
        """Return the action u[t]. `preview` (k, m) holds the set points from t on, the last of which stays."""
        if preview is None:
            return super().act(y, disturbance)
        setpoints = as_signal(preview, "preview", len(self.model.C))[: len(self._from_preview)]
        if not len(setpoints) or np.isnan(setpoints).any():
            raise ValueError("preview must hold at least one set point, and no NaN.")
        self._catch_up()
        self.setpoint = setpoints[-1]
        self._gradient = np.einsum("kvm,km->v", self._from_preview[: len(setpoints)], setpoints[-1] - setpoints)
        try:
            return super().act(y, disturbance)
        finally:
            self._gradient = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_solver": None}

    def _get_settings(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "rate_bounds": self.rate_bounds, "output_bounds": self.output_bounds}

    def _prepare(self) -> None:
        model, p, N = self.model, len(self._u_offset), self.horizon
        m = len(model.C)
        responses = self._predict(N + 1 + int(model.taps.lags.max()))
        inputs, outputs, previous = responses[:N, m:], responses[:, :m], np.zeros((1, p, responses.shape[2]))
        previous[0, :, N * p :] = self.problem.select(self.problem.layout.previous)
        groups = (
            (inputs, np.subtract(self.action_bounds, self._u_offset), 0),
            (np.diff(inputs, axis=0, prepend=previous), self.rate_bounds, 0),
            (outputs, np.subtract(self.output_bounds, model.y_offset), SOFT),
        )
        rows = np.vstack([each.reshape(-1, responses.shape[2]) for each, _, _ in groups])
        bounds = np.hstack([np.tile(limits, len(each)) for each, limits, _ in groups])
        senses = np.concatenate([np.full(each[..., 0].size, sense, dtype=np.intc) for each, _, sense in groups])
        norms = np.linalg.norm(rows[:, : N * p], axis=1)
        # An output that the moves can hardly reach yet, as within the dead time, cannot be constrained.
        reach = np.linalg.norm(outputs[..., : N * p], axis=2).max(axis=0)
        floors = np.concatenate([np.zeros(2 * N * p), np.tile(1e-3 * reach, len(outputs))])
        used = np.isfinite(bounds).any(axis=0) & (norms > floors)
        self._constraints, self._senses = np.ascontiguousarray(rows[used, : N * p]), senses[used]
        self._to_bounds = -np.vstack([rows[used, N * p :]] * 2)
        self._to_bounds[:, -1] += bounds[:, used].clip(-INFINITY, INFINITY).ravel()
        # A set point moves the target of y and u; the cost is linear in that, through the responses to the moves.
        weight = block_diag(self.problem.output_weight, self.input_scale * self.problem.input_weight)
        shift = np.roll(self.problem.target[model.order :, self.problem.layout.setpoint], m, axis=0)
        self._from_preview = responses[..., : N * p].mT @ weight @ shift
        self._has_rate_limit = bool(np.isfinite(self.rate_bounds).any())
        self._solver: Any = None
        self._gradient = None
        self._zeros = np.zeros(N * p)

    def _predict(self, length: int) -> Array:
        """Return (y[t+k], u[t+k]) for k < `length`, as matrices (length, m + p, moves + signal)."""
        problem, design, model, N = self.problem, self.design, self.model, self.horizon
        n, (size, p), D, layout = model.order, design.B.shape, model.D[:, problem.manipulated], problem.layout
        surprise = problem.select(layout.innovation) - problem.select(layout.bias)
        departure, direct = design.action - problem.target[n : n + p], np.vstack([D, np.eye(p)])
        readout = np.pad(model.C, ((0, p), (0, size - n)))
        following = (
            design.A @ design.deviation + design.B @ departure + np.pad(model.K, ((0, size - n), (0, 0))) @ surprise
        )
        powers = compute_observability(design.A - design.B @ design.gain, readout - direct @ design.gain, length - 1)
        free = np.concatenate([[readout @ design.deviation + direct @ departure], powers @ following])
        pulse, forced = np.concatenate([[direct], powers @ design.B]), np.zeros((length, len(direct), N, p))
        for move in range(N):
            forced[move:, :, move] = pulse[: length - move]
        target = np.roll(problem.target[n:], len(D), axis=0)
        return np.concatenate([forced.reshape(length, len(direct), -1), free + target], axis=2)

    def _compute_action(self) -> Array:
        signal, count, (low, high) = self._signal, len(self._senses), self.action_bounds
        u: Array = self.design.action.dot(signal) + self._u_offset
        bounds, gradient = self._to_bounds.dot(signal), self._gradient
        if not count and gradient is not None:
            u -= np.linalg.solve(self.design.hessian, gradient[: len(u)])
        elif count and (gradient is not None or bounds[:count].max() > 0 or bounds[count:].min() < 0):
            u += self._solve(self._zeros if gradient is None else gradient, bounds[:count], bounds[count:])[: len(u)]
        if self._added is not None:
            u += self._added
        if self._has_rate_limit:
            previous = signal[self.problem.layout.previous] + self._u_offset
            u = np.minimum(np.maximum(u, previous + self.rate_bounds[0]), previous + self.rate_bounds[1])
        return np.asarray(np.minimum(np.maximum(u, low), high))

    def _solve(self, gradient: Array, lower: Array, upper: Array) -> Array:
        """Return the moves; zeros if the solver fails, which leaves the clipped LQG action."""
        if self._solver is None:
            self._solver, hessian = daqp.Model(), np.kron(np.eye(self.horizon), self.design.hessian)
            self._solver.setup(hessian, gradient, self._constraints, upper, lower, self._senses.copy())
        else:
            self._solver.update(f=gradient, bupper=upper, blower=lower)
        moves, _, status, _ = self._solver.solve()
        if status < 0:
            self._solver = None  # its active set would mislead the next warm start
            return self._zeros
        return np.asarray(moves)
