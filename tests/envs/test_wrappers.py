import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import ClipAction, MaxAndSkipObservation, RepeatAction, StickyAction, TimeLimit

import latentgym as lg
from latentgym.envs.wrappers import (
    find_sticky_wrapper,
    get_action_bounds,
    get_plain_linear_env,
    get_sample_time,
    get_time_limit,
    suspend_time_limit,
)


@pytest.fixture
def env():
    """An env without a spec, as it did not come from `gym.make`."""
    return lg.LinearEnv(lg.LinearSystem(A=0.5, B=1, C=1, W=1, V=1, dt=0.5), action_limit=2.0)


def test_sample_time_includes_repeated_steps(env):
    assert get_sample_time(MaxAndSkipObservation(RepeatAction(env, 3), skip=4)) == 6.0


def test_time_limits_are_suspended_and_restored(env):
    limited = TimeLimit(TimeLimit(env, 2), 5)
    limited.reset(seed=0)
    with suspend_time_limit(limited):
        assert not any(limited.step([0.0])[3] for _ in range(10))
    assert get_time_limit(limited) == 2
    assert get_time_limit(env) is None


def test_action_bounds_are_found_inside_clip_action(env):
    np.testing.assert_array_equal(get_action_bounds(ClipAction(env)), [[-2.0], [2.0]])


def test_only_pass_through_wrappers_leave_an_env_plain(env):
    assert get_plain_linear_env(TimeLimit(env, 5)) is env
    assert get_plain_linear_env(gym.Wrapper(env)) is None


def test_sticky_wrapper_must_be_outside_other_action_wrappers(env):
    sticky = StickyAction(env, 0.5)
    assert find_sticky_wrapper(ClipAction(sticky)) is sticky
    with pytest.raises(ValueError, match="StickyAction outside"):
        find_sticky_wrapper(RepeatAction(sticky, 2))
