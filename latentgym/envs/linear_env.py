"""The env class behind every linear id."""

from collections import deque
from math import isfinite
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from latentgym.core.linalg import compute_covariance_root
from latentgym.core.recursion import iterate_chunks, propagate_state
from latentgym.core.validation import Array, as_bounds, as_choice, as_matrix, as_per_channel, as_symmetric, as_vector
from latentgym.envs.noise import NOISE_SAMPLERS
from latentgym.envs.stepping import advance_signals, make_transition
from latentgym.statespace.regulator import Cost, LinearLaw, as_cost, close_loop
from latentgym.statespace.system import LinearSystem
lazy from latentgym.envs.rendering import render_signals

RENDERED_STEPS = 200


class LinearEnv(gym.Env[Array, Any]):
    """A `LinearSystem` with n states, p inputs and m outputs, as a Gymnasium env.

    ```text
    x[t+1]    = A x[t] + B u[t] + w[t]
    y[t]      = C x[t] + v[t]
    reward[t] = -(x[t]' Q x[t] + u[t]' R u[t] + 2 x[t]' S u[t])
    ```

    The observation is y, of shape (m,), and the action is u, of shape (p,). An episode never terminates;
    `gym.make("latentgym/Linear-v0", system=system)` truncates it after 1,000 steps.

    Args:
        system: the plant, with D = 0.
        cost: (Q, R, S), of shapes (n, n), (p, p) and (n, p). By default Q = C'C, R = I and S = 0.
        initial_mean: the mean of the Gaussian initial state; a number or (n,).
        initial_cov: its covariance; a number, a diagonal (n,) or a matrix (n, n).
        action_limit: a magnitude, one per input, or a Box. Actions are clipped to it.
        noise: the distribution of the unit noises: "gaussian", "uniform", "rademacher" or "student-t"
            (heavy-tailed, with 3 degrees of freedom).
        noise_map: (n + m, k) maps k unit noises to (w, v); by default a square root of their covariance.
        render_mode: None or "rgb_array".

    Attributes:
        bounds: (2, p) the lower and the upper bounds of the action.
        has_custom_cost: whether the user chose the cost. A ControlGym plant's own cost does not count.
        signals: (n + p + 2 k,) the state, the latest action and two unit noises; NaN before the first reset.
        transition: the matrix that advances `signals` by one step.

    Raises:
        ValueError: if `system` has feedthrough, or an argument has the wrong shape or an unknown value.

    Examples:
        >>> import latentgym as lg
        >>> env = lg.LinearEnv(lg.LinearSystem(A=0.5, B=1, C=1, W=0, V=0), action_limit=1.0)
        >>> y, info = env.reset(seed=0, options={"state": [4.0]})
        >>> y, reward, terminated, truncated, info = env.step([10.0])  # clipped to 1
        >>> y, reward
        (array([3.]), -17.0)
    """

    has_custom_cost: bool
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
        n, m, p = _get_system_sizes(system)
        self.noise = as_choice(noise, "noise", NOISE_SAMPLERS)
        self.render_mode = render_mode and as_choice(render_mode, "render_mode", self.metadata["render_modes"])
        self.initial_mean = initial_mean
        self.initial_cov = initial_cov
        self._noise_map = system.compute_noise_map() if noise_map is None else as_matrix(noise_map, "noise_map", n + m)
        self.bounds = np.array(as_bounds(action_limit, p))
        self.action_space = gym.spaces.Box(*self.bounds, dtype=np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (m,), np.float64)
        self.signals = np.full(n + p + 2 * self._noise_map.shape[1], np.nan)
        self._rendered_steps: deque[tuple[Array, Array]] = deque(maxlen=RENDERED_STEPS)
        self.cost = cost

    @property
    def system(self) -> LinearSystem:
        """The plant. It can be replaced, even within an episode, by one with the same sizes."""
        return self._system

    @system.setter
    def system(self, system: LinearSystem) -> None:
        if _get_system_sizes(_as_env_system(system)) != _get_system_sizes(self._system):
            raise ValueError(f"system must keep the sizes of {self._system}, but is {system}; make a new env.")
        if not np.array_equal(system.noise_cov, self._system.noise_cov):
            self._replace_noise_map(system.compute_noise_map())
        self._system = system
        has_custom_cost = self.has_custom_cost
        self.cost = self._cost_argument  # the default cost and the transition matrix depend on the system
        self.has_custom_cost = has_custom_cost

    @property
    def cost(self) -> Cost:
        """The weights `Q` (n, n), `R` (p, p) and `S` (n, p) of the reward. Assign None for the default."""
        return self._cost

    @cost.setter
    def cost(self, cost: tuple[Any, Any, Any] | None) -> None:
        system = self._system
        n, m, p = _get_system_sizes(system)
        weights = (system.C.T @ system.C, 1.0, np.zeros((n, p))) if cost is None else cost
        self._cost = as_cost(weights, n, p)
        self._cost_argument = cost
        self.has_custom_cost = cost is not None
        self.transition = make_transition(system, self._noise_map, self._cost)
        self._sizes = (n, m, p, self._noise_map.shape[1])

    @property
    def noise_map(self) -> Array:
        """The matrix (n + m, k) from the unit noises to (w, v)."""
        return self._noise_map

    @property
    def initial_mean(self) -> Array:
        """The mean (n,) of the initial state. It can be assigned."""
        return self._initial_mean

    @initial_mean.setter
    def initial_mean(self, mean: Any) -> None:
        self._initial_mean = as_per_channel(mean, "initial_mean", len(self._system.A))

    @property
    def initial_cov(self) -> Array:
        """The covariance (n, n) of the initial state. It can be assigned."""
        return self._initial_cov

    @initial_cov.setter
    def initial_cov(self, covariance: Any) -> None:
        self._initial_cov = as_symmetric(covariance, "initial_cov", len(self._system.A))
        self._initial_cov_root = compute_covariance_root(self._initial_cov)

    @property
    def disturbance(self) -> Array:
        """The unit noise (k,) in the latest observation, which also drives the next step."""
        n, _, p, k = self._sizes
        return self.signals[n + p : n + p + k].copy()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start an episode.

        Args:
            seed: fixes the initial state and the noise.
            options: `{"state": x}` sets the initial state (n,) exactly.

        Returns:
            The observation `y[0]` (m,), and an info whose "state" is `x[0]` (n,).

        Raises:
            ValueError: if `options` has another key, or the state has the wrong size.
        """
        super().reset(seed=seed)
        n, _, p, k = self._sizes
        # The state is drawn even if `options` sets it, so that the noise depends only on the seed.
        random_state = self.initial_mean + self._initial_cov_root @ self.np_random.standard_normal(n)
        given_state = parse_reset_state(options, n)
        state = random_state if given_state is None else given_state
        noise = NOISE_SAMPLERS[self.noise](self.np_random, k)
        self.signals[:] = np.concatenate([state, np.zeros(p), noise, noise])
        self._rendered_steps.clear()
        y = self.system.C @ state + self.noise_map[n:] @ noise
        return y, {"state": state}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Apply an input for one sample.

        Args:
            action: `u[t]`, of shape (p,). It is clipped to the action limit.

        Returns:
            The observation `y[t+1]` (m,), the reward at time t, `terminated` and `truncated` (both False), and an
                info whose "state" is `x[t+1]` (n,).

        Raises:
            ValueError: if `action` has the wrong size or is not finite.
            gymnasium.error.ResetNeeded: if `reset` has not been called.
        """
        n, m, p, k = self._sizes
        if type(action) is not np.ndarray or action.shape != (p,) or action.dtype.char != "d":
            action = as_vector(action, "action", p)
        state = np.empty(n)
        y = np.empty(m)
        noise = NOISE_SAMPLERS[self.noise](self.np_random, k)
        cost = advance_signals(self.transition, self.bounds, self.signals, action, noise, state, y)
        if not isfinite(cost):  # the checks run only here, because they cost as much as the step
            as_vector(action, "action", p)
            if np.isnan(self.signals).all():
                raise gym.error.ResetNeeded("Call reset before step.")
        if self.render_mode:
            applied_action = self.signals[n : n + p].copy()
            self._rendered_steps.append((applied_action, y.copy()))
        return y, -cost, False, False, {"state": state}

    def render(self) -> Any:
        """Plot the inputs and outputs of the last 200 steps.

        Returns:
            An RGB image (360, 640, 3), or None without a `render_mode`.
        """
        return render_signals(self._rendered_steps) if self.render_mode else None

    def run_compiled(
        self, excitation: Array, law: LinearLaw | None = None, law_state: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Take T steps in one compiled pass, with the results and the noise that `step` would give.

        Args:
            excitation: (T, p) is added to the action of `law`. The sum must be within the action limit.
            law: a linear controller, or None for an open loop.
            law_state: the current state of `law`.

        Returns:
            u (T, p), y (T, m) and x (T, n). Row 0 holds the current state and its observation.
        """
        n, m, p, k = self._sizes
        step_count = len(excitation)
        loop = _make_loop(self.system, self.noise_map, law)
        # The signals are rows, and products with contiguous transposes are faster.
        from_noise = np.ascontiguousarray(loop.from_noise.T)
        from_excitation = np.ascontiguousarray(loop.from_excitation.T)
        state_to_output = np.ascontiguousarray(self.system.C.T)
        noise_to_output = np.ascontiguousarray(self.noise_map[n:].T)

        u = excitation if law is None else excitation.copy()
        y = np.empty((step_count, m))
        x = np.empty((step_count, n))
        loop_state = np.concatenate([self.signals[:n], np.zeros(0) if law_state is None else law_state])
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in iterate_chunks(step_count, 2 * max(len(loop.F), k)):
                noise = self._draw_noise_block(rows.stop - rows.start)
                # Each row holds the input term of the recursion, until propagate_state overwrites it with the state.
                loop_states = np.dot(noise, from_noise)
                loop_states += np.dot(excitation[rows], from_excitation)
                if loop.constant.any():
                    loop_states += loop.constant
                loop_state = propagate_state(loop.F, loop_states, loop_state)
                x[rows] = loop_states[:, :n]
                np.dot(x[rows], state_to_output, out=y[rows])
                y[rows] += np.dot(noise, noise_to_output)
                if law is not None:
                    law_inputs = np.hstack([loop_states[:, n:], y[rows]])
                    u[rows] += law_inputs @ law.action[:, :-1].T + law.action[:, -1]
        self.signals[:n] = loop_state[:n]
        return u, y, x

    def _draw_noise_block(self, step_count: int) -> Array:
        """Return the unit noise (step_count, k) from the current sample on, and make the following one current."""
        n, _, p, k = self._sizes
        new_noise = NOISE_SAMPLERS[self.noise](self.np_random, (step_count, k))
        block = np.vstack([self.disturbance, new_noise[:-1]])
        self.signals[n + p : n + p + k] = new_noise[-1]
        return block

    def _replace_noise_map(self, noise_map: Array) -> None:
        """Install `noise_map`, and zero the current unit noise, which has a meaning only under the old map."""
        n, _, p, _ = self._sizes
        has_state = isfinite(self.signals[0])
        noise = np.full(2 * noise_map.shape[1], 0.0 if has_state else np.nan)
        self.signals = np.concatenate([self.signals[: n + p], noise])
        self._noise_map = noise_map


def parse_reset_state(options: dict[str, Any] | None, state_size: int) -> Array | None:
    """Return a copy of the initial state (state_size,) in the `options` of `reset`, or None if they are empty."""
    if not options:
        return None
    for name in options:
        as_choice(name, "reset option", ["state"])
    return as_vector(options["state"], "options['state']", state_size).copy()


class _Loop(NamedTuple):
    """The recursion z[t+1] = F z[t] + from_excitation r[t] + from_noise d[t] + constant.

    z is the state of the plant and then that of the controller, r is the excitation, and d the unit noise.
    """

    F: Array
    from_excitation: Array
    from_noise: Array
    constant: Array


def _make_loop(system: LinearSystem, noise_map: Array, law: LinearLaw | None) -> _Loop:
    """Return the recursion of `system` under `law`, or that of the open loop."""
    n = len(system.A)
    process_map = noise_map[:n]
    sensor_map = noise_map[n:]
    if law is None:
        return _Loop(system.A, system.B, process_map, np.zeros(n))
    closed_loop = close_loop(system, law)
    from_noise = closed_loop.from_sensor @ sensor_map
    from_noise[:n] += process_map
    return _Loop(closed_loop.F, closed_loop.from_added, from_noise, closed_loop.constant)


def _get_system_sizes(system: LinearSystem) -> tuple[int, int, int]:
    """Return the numbers of states, outputs and inputs."""
    return len(system.A), len(system.C), system.B.shape[1]


def _as_env_system(system: LinearSystem) -> LinearSystem:
    """Return `system`, or raise ValueError unless it is a `LinearSystem` without feedthrough."""
    if not isinstance(system, LinearSystem):
        raise ValueError(f"system must be an lg.LinearSystem, not {type(system).__name__}.")
    if system.D.any():
        raise ValueError("An env returns y[t] before it receives u[t], so its system must have D = 0.")
    return system
