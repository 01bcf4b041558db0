"""Many linear envs in one batched step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from latentgym.core.limits import MAX_VALUES
from latentgym.core.validation import Array, Mask, as_count, as_floats
from latentgym.envs.controlgym_plants import make_pde_env, make_plant_env
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.noise import NOISE_SAMPLERS
from latentgym.envs.random_system import ResampledEnv, make_random_env

NOISE_BLOCK_VALUES = 1024  # per env; a call to its generator costs as much as a few hundred values
UNLIMITED_STEPS = 2**62


class LinearVectorEnv(gym.vector.VectorEnv[Array, Array, Array]):
    """Copies of a `LinearEnv` that step together, as `gym.make_vec` builds them.

    Each has its own generator, so under equal seeds the results are those of `SyncVectorEnv`.

    Args:
        make_env: returns the single env from `settings`.
        num_envs: the number of copies.
        max_episode_steps: the length at which an episode is truncated; None or -1 for no limit.
        autoreset_mode: when an env is reset after its episode has ended.
        **settings: the arguments of `make_env`.

    Attributes:
        systems: the `LinearSystem` of each env's current episode.

    Raises:
        ValueError: if `settings` has a `render_mode`, or `num_envs` exceeds the memory limit.
    """

    def __init__(
        self,
        make_env: Callable[..., LinearEnv],
        num_envs: int = 1,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        env = make_env(**settings)
        if env.render_mode:
            raise ValueError('The native vector env does not render; use vectorization_mode="sync".')
        num_envs = as_count(num_envs, "num_envs", maximum=MAX_VALUES // (NOISE_BLOCK_VALUES + len(env.signals)))
        is_unlimited = max_episode_steps in (None, -1)
        self._max_steps = UNLIMITED_STEPS if is_unlimited else as_count(max_episode_steps, "max_episode_steps")
        self._env = env  # it performs every reset, and defines the transition matrix

        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode)}
        self.single_action_space = env.action_space
        self.single_observation_space = env.observation_space
        self.action_space = batch_space(env.action_space, num_envs)
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.systems = [env.system] * num_envs

        self._generators = [seeding.np_random()[0] for _ in range(num_envs)]
        self._transitions = np.empty((num_envs, *env.transition.shape)) if isinstance(env, ResampledEnv) else None
        # The env is the last axis, so that each operation runs over contiguous values.
        self._signals = np.zeros((len(env.signals), num_envs))
        self._observations = np.zeros((num_envs, len(env.system.C)))
        self._elapsed_steps = np.full(num_envs, -1)  # -1 before the first reset

        # The noise is drawn ahead into a ring buffer, of which each step reads one row.
        noise_size = env.noise_map.shape[1]
        buffer_length = max(NOISE_BLOCK_VALUES // noise_size, 1)
        self._noise_buffer = np.zeros((buffer_length, num_envs, noise_size))
        self._noise_row = 0
        self._drawn_steps = np.zeros(num_envs, dtype=np.int64)  # of each env's current episode

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start a new episode in every env, or in those of a mask.

        Args:
            seed: one number, to which env i adds i, or one per env.
            options: those of `LinearEnv.reset`, and "reset_mask", (num_envs,) booleans that select the envs.

        Returns:
            The observations (num_envs, m), and an info whose "state" is (num_envs, n).

        Raises:
            ValueError: if the mask or the seeds do not have one entry per env.
        """
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, dtype=bool)))
        seeds = _list_seeds(seed, self.num_envs)
        if mask.shape != (self.num_envs,) or mask.dtype != bool or len(seeds) != self.num_envs:
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, and seed one number or {self.num_envs}.")
        for index in np.flatnonzero(mask):
            if seeds[index] is not None:
                self._generators[index], _ = seeding.np_random(seeds[index])
        self._reset_envs(mask, options)
        return self._observations.copy(), self._make_info(mask)

    def step(self, actions: Any) -> tuple[Array, Array, Any, Any, dict[str, Any]]:
        """Apply one input to each env.

        Args:
            actions: (num_envs, p), or (num_envs,) for a single input. They are clipped to the action limit.

        Returns:
            The observations (num_envs, m); the rewards, `terminated` and `truncated`, each (num_envs,); and an info
                whose "state" is (num_envs, n).

        Raises:
            ValueError: if `actions` has the wrong shape or is not finite.
            gymnasium.error.ResetNeeded: if an env has not been reset, or has ended while autoreset is disabled.
        """
        actions = self._as_actions(actions)
        autoreset_mode = self.metadata["autoreset_mode"]
        has_ended = self._elapsed_steps >= self._max_steps
        if self._elapsed_steps.min() < 0 or (autoreset_mode is AutoresetMode.DISABLED and has_ended.any()):
            raise gym.error.ResetNeeded("Call reset before step, and on each env that has ended.")

        rewards = self._advance_signals(actions, self._read_noise(has_ended))
        self._elapsed_steps += 1
        if has_ended.any():  # under NEXT_STEP, the step after the end of an episode is a reset
            rewards[has_ended] = 0.0
            self._reset_envs(has_ended)

        terminated = np.zeros(self.num_envs, dtype=bool)
        truncated = self._elapsed_steps >= self._max_steps
        final_info = {}
        if autoreset_mode is AutoresetMode.SAME_STEP and truncated.any():
            final_info = self._make_final_info(truncated)
            self._reset_envs(truncated)
        info = final_info | self._make_info(~terminated)
        return self._observations.copy(), rewards, terminated, truncated, info

    def _as_actions(self, actions: Any) -> Array:
        """Return `actions` as finite floats of shape (num_envs, p)."""
        actions = as_floats(actions, "actions")
        p = self._env.system.B.shape[1]
        expected_shape = (self.num_envs, p)
        is_flat_column = p == 1 and actions.shape == (self.num_envs,)
        if actions.shape != expected_shape and not is_flat_column:
            raise ValueError(f"actions must be finite, with shape {expected_shape}; got shape {actions.shape}.")
        return np.asarray(actions.reshape(expected_shape))

    def _read_noise(self, has_ended: Mask) -> Array:
        """Return the next unit noise (num_envs, k), after refilling the buffer of each running env that has none."""
        buffer_length, _, noise_size = self._noise_buffer.shape
        row = self._noise_row
        draw_noise = NOISE_SAMPLERS[self._env.noise]
        needs_noise = (self._drawn_steps <= self._elapsed_steps) & ~has_ended
        for index in np.flatnonzero(needs_noise).tolist():
            # Nothing is drawn past the episode's end, so the next reset finds the generator as a single env would.
            step_count = min(buffer_length - row, self._max_steps - self._elapsed_steps[index])
            noise = draw_noise(self._generators[index], step_count * noise_size)
            self._noise_buffer[row : row + step_count, index] = noise.reshape(-1, noise_size)
            self._drawn_steps[index] += step_count
        self._noise_row = (row + 1) % buffer_length
        return np.asarray(self._noise_buffer[row])

    def _advance_signals(self, actions: Array, noise: Array) -> Array:
        """Do what `stepping.advance_signals` does, for all envs. Return the rewards (num_envs,)."""
        env = self._env
        signals = self._signals
        n, p = env.system.B.shape
        m = self._observations.shape[1]
        k = noise.shape[1]

        inputs = signals[n : n + p]
        inputs[:] = actions.T
        np.maximum(inputs, env.bounds[0, :, None], out=inputs)
        np.minimum(inputs, env.bounds[1, :, None], out=inputs)
        next_noise = signals[n + p + k :]
        next_noise[:] = noise.T

        products = env.transition @ signals if self._transitions is None else np.matvec(self._transitions, signals.T).T
        rewards: Array = -np.einsum("ij,ij->j", products[n + m :], signals[: n + p])
        signals[:n] = products[:n]
        signals[n + p : n + p + k] = next_noise
        self._observations[:] = products[n : n + m].T
        return rewards

    def _reset_envs(self, mask: Mask, options: dict[str, Any] | None = None) -> None:
        """Reset the single env with the generator of each env in `mask`, and copy its state."""
        env = self._env
        for index in np.flatnonzero(mask).tolist():
            env.np_random = self._generators[index]
            self._observations[index], _ = env.reset(options=options)
            self._signals[:, index] = env.signals
            self.systems[index] = env.system
            if self._transitions is not None:
                self._transitions[index] = env.transition
        self._elapsed_steps[mask] = 0
        self._drawn_steps[mask] = 0

    def _make_info(self, mask: Mask) -> dict[str, Any]:
        """Return the states (num_envs, n). By Gymnasium's convention, "_state" marks the envs that have the key."""
        states = self._signals[: len(self._env.system.A)].T.copy()
        return {"state": states, "_state": mask}

    def _make_final_info(self, has_ended: Mask) -> dict[str, Any]:
        """Return the last observation and info of the envs that `SAME_STEP` is about to reset."""
        final_observations = np.full(self.num_envs, None)
        for index in np.flatnonzero(has_ended).tolist():
            final_observations[index] = self._observations[index].copy()
        return {
            "final_obs": final_observations,
            "_final_obs": has_ended,
            "final_info": self._make_info(has_ended),
            "_final_info": has_ended,
        }


def _list_seeds(seed: Any, env_count: int) -> list[int | None]:
    """Return a seed for each env, from None, the first of consecutive seeds, or a sequence."""
    if seed is None:
        return [None] * env_count
    if np.ndim(seed):
        return list(seed)
    return [int(seed) + index for index in range(env_count)]


# The vector entry points that `registry.register_envs` names.
make_linear_envs = partial(LinearVectorEnv, LinearEnv)
make_random_envs = partial(LinearVectorEnv, make_random_env)
make_plant_envs = partial(LinearVectorEnv, make_plant_env)
make_pde_envs = partial(LinearVectorEnv, make_pde_env)  # type: ignore[arg-type]  # registered for linear PDEs only
