"""Inspects an env through its wrappers: sizes, bounds, applied actions, sample time and time limit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import (
    ClipAction,
    MaxAndSkipObservation,
    OrderEnforcing,
    PassiveEnvChecker,
    RecordEpisodeStatistics,
    RepeatAction,
    StickyAction,
    TimeLimit,
)

from latentgym.core.validation import Array, as_bounds
from latentgym.envs.linear_env import LinearEnv

PASS_THROUGH_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics)


def iterate_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    """Yield the wrappers of `env`, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def get_plain_linear_env(env: gym.Env) -> LinearEnv | None:
    """Return the `LinearEnv` inside `env`, or None if a wrapper, a subclass or a patch could change a signal."""
    base_env = env.unwrapped
    if type(base_env) is not LinearEnv:
        return None
    wrappers = list(iterate_wrappers(env))
    is_pass_through = all(type(wrapper) in PASS_THROUGH_WRAPPERS for wrapper in wrappers)
    has_patched_step = any("step" in vars(layer) for layer in (*wrappers, base_env))
    return base_env if is_pass_through and not has_patched_step else None


def get_sizes(env: gym.Env) -> tuple[int, int]:
    """Return the numbers of inputs and outputs: the sizes of the flattened spaces, so a Discrete one is one-hot."""
    for space in env.action_space, env.observation_space:
        if not space.is_np_flattenable:
            raise ValueError(f"The space {space} has no fixed-size vector form.")
    return gym.spaces.flatdim(env.action_space), gym.spaces.flatdim(env.observation_space)


def has_continuous_actions(env: gym.Env) -> bool:
    """Return whether the action space is a Box of floats."""
    space = env.action_space
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)


def flatten_sample(space: gym.Space[Any], sample: Any) -> Array:
    """Return an action or an observation as a float vector."""
    # Gymnasium's flatten would round the sample of a Box to the dtype of the space.
    values = sample if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, sample)
    return np.asarray(values, dtype=float).ravel()


def get_action_bounds(env: gym.Env) -> tuple[Array, Array]:
    """Return the lower and the upper bounds (p,) to which actions are clipped; infinite for discrete actions."""
    input_count, _ = get_sizes(env)
    # ClipAction declares an unbounded space, so the bounds are those of the env inside it.
    while isinstance(env, gym.Wrapper) and (isinstance(env, ClipAction) or env.action_space is env.env.action_space):
        env = env.env
    return as_bounds(env.action_space if has_continuous_actions(env) else None, input_count)


def find_sticky_wrapper(env: gym.Env) -> StickyAction[Any, Any] | None:
    """Return the innermost `StickyAction`, whose `last_action` is the applied action, or None if there is none.

    Raises:
        ValueError: if a wrapper outside it transforms or repeats the action.
    """
    wrappers = list(iterate_wrappers(env))
    sticky_indices = [index for index, wrapper in enumerate(wrappers) if isinstance(wrapper, StickyAction)]
    if not sticky_indices:
        return None
    innermost_index = sticky_indices[-1]
    for wrapper in wrappers[:innermost_index]:
        changes_action = isinstance(wrapper, gym.ActionWrapper | RepeatAction)
        if changes_action and not isinstance(wrapper, StickyAction | ClipAction):
            raise ValueError("The applied action is unknown: put StickyAction outside every other action wrapper.")
    return cast(StickyAction[Any, Any], wrappers[innermost_index])


def get_sample_time(env: gym.Env) -> float | None:
    """Return the seconds per `step`, including repeated steps, or None if the env has no `dt`."""
    base_env = env.unwrapped
    dt = base_env.system.dt if isinstance(base_env, LinearEnv) else getattr(base_env, "dt", None)
    if not isinstance(dt, float) or not dt > 0:
        return None
    for wrapper in iterate_wrappers(env):
        if isinstance(wrapper, RepeatAction):
            dt *= wrapper.num_repeats
        elif isinstance(wrapper, MaxAndSkipObservation):
            # `skip` is public only in `spec`, which is None unless the env came from `gym.make`.
            dt *= wrapper._skip
    return float(dt)


def get_time_limit(env: gym.Env) -> int | None:
    """Return the smallest `max_episode_steps` of the env's `TimeLimit` wrappers, or None if there are none."""
    return min((limit for _, limit in _list_time_limits(env)), default=None)


@contextmanager
def suspend_time_limit(env: gym.Env) -> Iterator[None]:
    """Disable every `TimeLimit` of `env` inside the `with` block."""
    time_limits = _list_time_limits(env)
    # Gymnasium has no public way to change the limit of an existing wrapper.
    for wrapper, _ in time_limits:
        wrapper._max_episode_steps = sys.maxsize
    try:
        yield
    finally:
        for wrapper, limit in time_limits:
            wrapper._max_episode_steps = limit


def _list_time_limits(env: gym.Env) -> list[tuple[TimeLimit[Any, Any], int]]:
    """Return each `TimeLimit` of `env` with its number of steps."""
    # The limit is public only in `spec`, which is None unless the env came from `gym.make`.
    return [
        (wrapper, wrapper._max_episode_steps) for wrapper in iterate_wrappers(env) if isinstance(wrapper, TimeLimit)
    ]
