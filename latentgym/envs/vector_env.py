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
from latentgym.envs.noise import NOISES
from latentgym.envs.random_system import ResampledEnv, make_random_env

NOISE_BLOCK_VALUES = 1024  # per env; a call to its generator costs as much as a few hundred values


class LinearVectorEnv(gym.vector.VectorEnv[Array, Array, Array]):
    """`num_envs` copies of a `LinearEnv`, as `gym.make_vec` builds them.

    Each has its own random stream, so under equal seeds this gives what `SyncVectorEnv` does.
    `info["state"]` is (num_envs, n), and `systems[i]` is the system of env i's current episode.
    """

    def __init__(
        self,
        make_env: Callable[..., LinearEnv],
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **settings: Any,
    ) -> None:
        self._env = env = make_env(**settings)  # it does every reset, and defines the step's matrix
        if env.render_mode:
            raise ValueError('The native vector env does not render; use vectorization_mode="sync".')
        self.num_envs = count = as_count(
            num_envs, "num_envs", maximum=MAX_VALUES // (NOISE_BLOCK_VALUES + len(env.signals))
        )
        self._limit = 2**62 if max_episode_steps in (None, -1) else as_count(max_episode_steps, "max_episode_steps")
        self.metadata = {"autoreset_mode": AutoresetMode(autoreset_mode)}
        self.single_action_space, self.single_observation_space = env.action_space, env.observation_space
        self.action_space, self.observation_space = (
            batch_space(env.action_space, count),
            batch_space(env.observation_space, count),
        )
        self.systems, self._generators = [env.system] * count, [seeding.np_random()[0] for _ in range(count)]
        self._transitions = np.empty((count, *env.transition.shape)) if isinstance(env, ResampledEnv) else None
        noise_size = env.noise_map.shape[1]
        # The env is the last axis, so that each operation runs over contiguous values.
        self._signals, self._y = np.zeros((len(env.signals), count)), np.zeros((count, len(env.system.C)))
        self._noise = np.zeros((max(NOISE_BLOCK_VALUES // noise_size, 1), count, noise_size))
        self._cursor, self._ages, self._drawn = 0, np.full(count, -1), np.zeros(count, dtype=np.int64)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """`seed` is one number, to which env i adds i, or one per env. `options["reset_mask"]` selects envs."""
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, dtype=bool)))
        seeds = list(seed) if np.ndim(seed) else [None if seed is None else int(seed) + i for i in range(self.num_envs)]
        if mask.shape != (self.num_envs,) or mask.dtype != bool or len(seeds) != self.num_envs:
            raise ValueError(f"reset_mask must be {self.num_envs} booleans, and seed one number or {self.num_envs}.")
        for index in np.flatnonzero(mask):
            if seeds[index] is not None:
                self._generators[index] = seeding.np_random(seeds[index])[0]
        self._reset_envs(mask, options)
        return self._y.copy(), self._make_info(mask)

    def step(self, actions: Any) -> tuple[Array, Array, Any, Any, dict[str, Any]]:
        env, signals, mode = self._env, self._signals, self.metadata["autoreset_mode"]
        (n, p), k, m = env.system.B.shape, self._noise.shape[2], self._y.shape[1]
        actions, has_ended = as_floats(actions, "actions"), self._ages >= self._limit
        if (
            actions.shape not in ((self.num_envs, p), (self.num_envs,) * (p == 1) or None)
            or not np.isfinite(actions).all()
        ):
            raise ValueError(f"actions must be finite, with shape {(self.num_envs, p)}; got shape {actions.shape}.")
        if self._ages.min() < 0 or (mode is AutoresetMode.DISABLED and has_ended.any()):
            raise gym.error.ResetNeeded("Call reset before step, and on each env that has ended.")
        for index in np.flatnonzero((self._drawn <= self._ages) & ~has_ended).tolist():
            # Nothing is drawn past the episode's end, so the next reset finds the stream where a single env would.
            count = min(len(self._noise) - self._cursor, self._limit - self._ages[index])
            self._noise[self._cursor : self._cursor + count, index] = NOISES[env.noise](
                self._generators[index], count * k
            ).reshape(-1, k)
            self._drawn[index] += count
        signals[n : n + p] = actions.reshape(-1, p).T
        np.minimum(
            np.maximum(signals[n : n + p], env.bounds[0, :, None]), env.bounds[1, :, None], out=signals[n : n + p]
        )
        signals[n + p + k :], self._cursor = self._noise[self._cursor].T, (self._cursor + 1) % len(self._noise)
        results = env.transition @ signals if self._transitions is None else np.matvec(self._transitions, signals.T).T
        rewards = -np.einsum("ij,ij->j", results[n + m :], signals[: n + p])
        signals[:n], signals[n + p : n + p + k], self._y[:] = results[:n], signals[n + p + k :], results[n : n + m].T
        self._ages += 1
        if has_ended.any():
            rewards[has_ended] = 0.0
            self._reset_envs(has_ended, None)
        truncated, all_envs, info = self._ages >= self._limit, np.ones(self.num_envs, dtype=bool), {}
        if mode is AutoresetMode.SAME_STEP and truncated.any():
            final = np.fromiter(
                (y.copy() if ended else None for y, ended in zip(self._y, truncated, strict=True)), object
            )
            info = {
                "final_obs": final,
                "_final_obs": truncated,
                "final_info": self._make_info(truncated),
                "_final_info": truncated,
            }
            self._reset_envs(truncated, None)
        return self._y.copy(), rewards, ~all_envs, truncated, info | self._make_info(all_envs)

    def _reset_envs(self, mask: Mask, options: dict[str, Any] | None) -> None:
        env = self._env
        for index in np.flatnonzero(mask).tolist():
            env.np_random = self._generators[index]
            self._y[index] = env.reset(options=options)[0]
            self._signals[:, index], self.systems[index] = env.signals, env.system
            if self._transitions is not None:
                self._transitions[index] = env.transition
        self._ages[mask] = self._drawn[mask] = 0

    def _make_info(self, mask: Mask) -> dict[str, Any]:
        return {"state": self._signals[: len(self._env.system.A)].T.copy(), "_state": mask}


make_linear_envs = partial(LinearVectorEnv, LinearEnv)
make_random_envs = partial(LinearVectorEnv, make_random_env)
make_plant_envs = partial(LinearVectorEnv, make_plant_env)
make_pde_envs = partial(LinearVectorEnv, make_pde_env)  # type: ignore[arg-type]
