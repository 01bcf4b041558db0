"""Combines the excitation and a policy's action into the action that the env receives."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from latentgym.core.validation import Array, as_vector
from latentgym.rollout.excitation import make_excitation_rng

# From a row (p,) of the excitation and the policy's action, or None without a policy, to the env's action.
type ActionSelector = Callable[[Array, Any], Any]


def make_continuous_selector(space: gym.Space[Any], low: Array, high: Array, *, has_policy: bool) -> ActionSelector:
    """Return a selector that clips the sum of its arguments to `low` and `high` (p,), and casts it to `space`."""
    is_limited = np.isfinite([low, high]).any()
    dtype = space.dtype
    shape = space.shape or ()

    def select_action(excitation: Array, policy_action: Any) -> Array:
        action = excitation
        if has_policy:
            action = action + as_vector(policy_action, "The policy's action", len(excitation))
        if is_limited:
            action = action.clip(low, high)
        return action.astype(dtype).reshape(shape)

    return select_action


def make_discrete_selector(space: gym.Space[Any], random_probability: float, seed: int | None) -> ActionSelector:
    """Return an epsilon-greedy selector: a sample of `space` with `random_probability`, or else the policy's action."""
    rng = make_excitation_rng(seed)
    space = copy.deepcopy(space)  # so that the env's own space keeps its generator
    space.seed(int(rng.integers(2**31)))

    def select_action(excitation: Array, policy_action: Any) -> Any:
        return space.sample() if rng.random() < random_probability else policy_action

    return select_action
