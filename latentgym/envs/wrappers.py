"""What the wrappers around an env mean for its signals."""

from collections.abc import Iterator
from contextlib import contextmanager
from sys import maxsize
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


def iterate_wrappers(env: gym.Env) -> Iterator[gym.Wrapper]:
    """From the outside in."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def get_plain_linear_env(env: gym.Env) -> LinearEnv | None:
    """Our own env, if nothing between it and the caller could change a signal."""
    core = env.unwrapped
    harmless = all(
        type(layer) in (TimeLimit, OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics)
        for layer in iterate_wrappers(env)
    )
    patched = any("step" in vars(layer) for layer in (*iterate_wrappers(env), core))
    return core if type(core) is LinearEnv and harmless and not patched else None


def get_sizes(env: gym.Env) -> tuple[int, int]:
    """Return the numbers of inputs and outputs: the sizes of the flattened spaces, so a Discrete one is one-hot."""
    for space in env.action_space, env.observation_space:
        if not space.is_np_flattenable:
            raise ValueError(f"The space {space} has no fixed-size vector form.")
    return gym.spaces.flatdim(env.action_space), gym.spaces.flatdim(env.observation_space)


def has_continuous_actions(env: gym.Env) -> bool:
    space = env.action_space
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)


def flatten_sample(space: gym.Space[Any], sample: Any) -> Array:
    """Return an action or an observation as a float vector."""
    return np.asarray(
        sample if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, sample), dtype=float
    ).ravel()


def get_action_bounds(env: gym.Env) -> tuple[Array, Array]:
    """The bounds that actions really meet; ClipAction hides them behind an unbounded space."""
    size = get_sizes(env)[0]
    while isinstance(env, gym.Wrapper) and (isinstance(env, ClipAction) or env.action_space is env.env.action_space):
        env = env.env
    return as_bounds(env.action_space if has_continuous_actions(env) else None, size)


def find_sticky_wrapper(env: gym.Env) -> StickyAction[Any, Any] | None:
    """Return the wrapper whose `last_action` is the action really applied, if there is one."""
    layers = list(iterate_wrappers(env))
    sticky = [index for index, layer in enumerate(layers) if isinstance(layer, StickyAction)]
    if not sticky:
        return None
    outer = [layer for layer in layers[: sticky[-1]] if not isinstance(layer, StickyAction | ClipAction)]
    if any(isinstance(layer, gym.ActionWrapper | RepeatAction) for layer in outer):
        raise ValueError("The applied action is unknown: put StickyAction outside every other action wrapper.")
    return cast(StickyAction[Any, Any], layers[sticky[-1]])


def get_sample_time(env: gym.Env) -> float | None:
    """Return the seconds per `step`, if the env states them."""
    core = env.unwrapped
    dt = core.system.dt if isinstance(core, LinearEnv) else getattr(core, "dt", None)
    if not isinstance(dt, float) or not dt > 0:
        return None
    for layer in iterate_wrappers(env):
        dt *= (
            layer.num_repeats
            if isinstance(layer, RepeatAction)
            else layer._skip
            if isinstance(layer, MaxAndSkipObservation)
            else 1
        )
    return float(dt)


def get_time_limit(env: gym.Env) -> int | None:
    return min(
        (layer._max_episode_steps for layer in iterate_wrappers(env) if isinstance(layer, TimeLimit)), default=None
    )


@contextmanager
def suspend_time_limit(env: gym.Env) -> Iterator[None]:
    limits = [(layer, layer._max_episode_steps) for layer in iterate_wrappers(env) if isinstance(layer, TimeLimit)]
    for layer, _ in limits:
        layer._max_episode_steps = maxsize
    try:
        yield
    finally:
        for layer, steps in limits:
            layer._max_episode_steps = steps
