"""The one env class behind every id."""

from collections import deque
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.core.linalg import compute_covariance_root
from latentgym.core.recursion import iterate_chunks, propagate_state
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, as_bounds, as_choice, as_matrix, as_per_channel, as_symmetric, as_vector
from latentgym.envs.noise import NOISES
from latentgym.statespace.regulator import Cost, LinearLaw, as_cost, close_loop
from latentgym.statespace.system import LinearSystem
lazy from latentgym.envs.rendering import render_signals

RENDERED_STEPS = 200


class LinearEnv(gym.Env[Array, Any]):
    """A `LinearSystem` as a Gymnasium env.

    Observation: y, of shape (m,). `reset` returns y[0] and `step(u[t])` returns y[t+1];
    `info["state"]` is the state that the returned observation measures.

    Action: u, of shape (p,), clipped to `action_limit` (a magnitude, one per input, or a Box).

    Reward: -(x'Qx + u'Ru + 2x'Su) at time t, with `cost=(Q, R, S)`; by default -(|Cx|^2 + |u|^2).

    Start: Gaussian, with `initial_mean` and `initial_cov`, or exactly `options={"state": x}`.

    End: never terminated; `gym.make` truncates after 1,000 steps.

    Noise: "gaussian", "uniform", "rademacher" or "student-t" (heavy-tailed, 3 degrees of freedom).
    `noise_map` (n + m, k) says how k unit noises make (w, v); by default it is a root of their covariance.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(
        self,
        system: LinearSystem,
        cost: tuple[Any, Any, Any] | None = None,
        *,
        initial_mean: Any = 0.0,
        initial_cov: Any = 0.0,
        action_limit: Any = None,
        noise: str = "gaussian",
        noise_map: Array | None = None,
        render_mode: str | None = None,
    ) -> None:
        self._system = _as_env_system(system)
        (m, n), p = system.C.shape, system.B.shape[1]
        self.noise = as_choice(noise, "noise", NOISES)
        self.render_mode = render_mode and as_choice(render_mode, "render_mode", self.metadata["render_modes"])
        self.initial_mean, self.initial_cov = initial_mean, initial_cov
        self._noise_map = system.compute_noise_map() if noise_map is None else as_matrix(noise_map, "noise_map", n + m)
        self.bounds = np.array(as_bounds(action_limit, p))
        self.action_space = gym.spaces.Box(*self.bounds, dtype=np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (m,), np.float64)
        self.signals = np.full(n + p + 2 * self._noise_map.shape[1], np.nan)
        self._recent: deque[tuple[Array, Array]] = deque(maxlen=RENDERED_STEPS)
        self.cost = cost

    @property
    def system(self) -> LinearSystem:
        """It can be replaced, even within an episode, by one with the same sizes."""
        return self._system

    @system.setter
    def system(self, system: LinearSystem) -> None:
        if (*_as_env_system(system).C.shape, *system.D.shape) != (*self._system.C.shape, *self._system.D.shape):
            raise ValueError(f"system must keep the sizes of {self._system}, but is {system}; make a new env.")
        if not np.array_equal(system.noise_cov, self._system.noise_cov):
            self._noise_map, kept = system.compute_noise_map(), sum(system.B.shape)
            # The current observation's noise belongs to the old map, so it does not drive the next step.
            noise = np.full(2 * self._noise_map.shape[1], 0 * self.signals[0])
            self.signals = np.concatenate([self.signals[:kept], noise])
        self._system = system
        self.cost = self._given_cost

    @property
    def cost(self) -> Cost:
        return self._cost

    @cost.setter
    def cost(self, cost: tuple[Any, Any, Any] | None) -> None:
        system, self._given_cost = self._system, cost
        n, p = system.B.shape
        self._cost = as_cost((system.C.T @ system.C, 1.0, np.zeros((n, p))) if cost is None else cost, n, p)
        self.has_custom_cost = cost is not None  # a plant's own default cost does not count
        self.transition = make_transition(system, self._noise_map, self._cost)
        self._sizes = n, len(system.C), p, self._noise_map.shape[1]

    @property
    def noise_map(self) -> Array:
        return self._noise_map

    @property
    def initial_mean(self) -> Array:
        return self._initial_mean

    @initial_mean.setter
    def initial_mean(self, mean: Any) -> None:
        self._initial_mean = as_per_channel(mean, "initial_mean", len(self._system.A))

    @property
    def initial_cov(self) -> Array:
        return self._initial_cov

    @initial_cov.setter
    def initial_cov(self, covariance: Any) -> None:
        self._initial_cov = as_symmetric(covariance, "initial_cov", len(self._system.A))
        self._initial_root = compute_covariance_root(self._initial_cov)

    @property
    def disturbance(self) -> Array:
        """The unit noise (k,) in the latest observation, which also drives the next step."""
        n, _, p, k = self._sizes
        return self.signals[n + p : n + p + k].copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        n, _, p, k = self._sizes
        state = self.initial_mean + self._initial_root @ self.np_random.standard_normal(n)
        for name, value in (options or {}).items():
            state = as_vector(value, f"options[{as_choice(name, 'reset option', ['state'])!r}]", n).copy()
        self._recent.clear()
        noise = NOISES[self.noise](self.np_random, k)
        self.signals[:] = np.concatenate([state, np.zeros(p), noise, noise])
        return self.system.C @ state + self.noise_map[n:] @ noise, {"state": state}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        n, m, p, k = self._sizes
        if type(action) is not np.ndarray or action.shape != (p,) or action.dtype.char != "d":
            action = as_vector(action, "action", p)
        state, y = np.empty(n), np.empty(m)
        noise = NOISES[self.noise](self.np_random, k)
        cost = _step(self.transition, self.bounds, self.signals, action, noise, state, y)
        if not isfinite(cost):
            as_vector(action, "action", p)
            if np.isnan(self.signals).all():
                raise gym.error.ResetNeeded("Call reset before step.")
        if self.render_mode:
            self._recent.append((self.signals[n : n + p].copy(), y.copy()))
        return y, -cost, False, False, {"state": state}

    def render(self) -> Any:
        """Return an RGB image (height, width, 3) of the latest inputs and outputs; None without a `render_mode`."""
        return render_signals(self._recent) if self.render_mode else None

    def run_compiled(
        self, added: Array, law: LinearLaw | None = None, law_state: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """u, y and x from the current state on, as stepping would give them, in one compiled pass.

        The input is `added` (T, p) plus the action of `law` from `law_state`, and must be within the action limit.
        """
        system, steps = self.system, len(added)
        n, m, p, k = self._sizes
        if law is None:
            F, from_added, from_noise, constant = system.A, system.B, self.noise_map[:n], np.zeros(n)
        else:
            F, from_sensor, from_added, _, constant = close_loop(system, law)
            from_noise = from_sensor @ self.noise_map[n:]
            from_noise[:n] += self.noise_map[:n]
        from_noise, from_added, sensor_noise, C = (
            np.ascontiguousarray(matrix.T) for matrix in (from_noise, from_added, self.noise_map[n:], system.C)
        )
        u, y, x = added if law is None else added.copy(), np.empty((steps, m)), np.empty((steps, n))
        state = np.concatenate([self.signals[:n], np.zeros(0) if law_state is None else law_state])
        latest = self.disturbance
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in iterate_chunks(steps, 2 * max(len(F), k)):
                noise = np.vstack([latest, NOISES[self.noise](self.np_random, (rows.stop - rows.start, k))])
                noise, latest = noise[:-1], noise[-1]
                joint = np.dot(noise, from_noise)
                joint += np.dot(added[rows], from_added)
                if constant.any():
                    joint += constant
                state = propagate_state(F, joint, state)
                x[rows] = joint[:, :n]
                np.dot(x[rows], C, out=y[rows])
                y[rows] += np.dot(noise, sensor_noise)
                if law is not None:
                    u[rows] += np.hstack([joint[:, n:], y[rows]]) @ law.action[:, :-1].T + law.action[:, -1]
        self.signals[:n], self.signals[n + p : n + p + k] = state[:n], latest
        return u, y, x


def _as_env_system(system: LinearSystem) -> LinearSystem:
    if not isinstance(system, LinearSystem):
        raise ValueError(f"system must be an lg.LinearSystem, not {type(system).__name__}.")
    if system.D.any():
        raise ValueError("An env shows y[t] before it gets u[t], so its system must have D = 0.")
    return system


def make_transition(system: LinearSystem, noise_map: Array, cost: Cost) -> Array:
    """Return the matrix from (x, u, noise now, noise next) to (next x, next y, the cost's weights @ (x, u))."""
    (m, n), p = system.C.shape, system.B.shape[1]
    move = np.hstack([system.A, system.B, noise_map[:n]])
    transition = np.zeros((2 * n + m + p, move.shape[1] + noise_map.shape[1]))
    transition[:n, : move.shape[1]] = move
    transition[n : n + m] = np.hstack([system.C @ move, noise_map[n:]])
    transition[n + m :, : n + p] = np.block([[cost.Q, cost.S], [cost.S.T, cost.R]])
    return transition


@compile_kernel
def _step(
    transition: Array, bounds: Array, signals: Array, action: Array, noise: Array, state: Array, y: Array
) -> float:
    n, m, p, k = len(state), len(y), len(action), len(noise)
    if np.isnan(signals[n + p]):
        return np.nan
    for i in range(p):
        if not np.isfinite(action[i]):
            return np.nan
        signals[n + i] = min(max(action[i], bounds[0, i]), bounds[1, i])
    for i in range(k):
        signals[n + p + k + i] = noise[i]
    cost = 0.0
    for i in range(len(transition)):
        total = 0.0
        for j in range(len(signals)):
            total += transition[i, j] * signals[j]
        if i < n:
            state[i] = total
        elif i < n + m:
            y[i - n] = total
        else:
            cost += total * signals[i - n - m]
    for i in range(n):
        signals[i] = state[i]
    for i in range(k):
        signals[n + p + i] = noise[i]
    return cost
