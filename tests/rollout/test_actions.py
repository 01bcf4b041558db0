import gymnasium as gym
import numpy as np
import pytest

from latentgym.rollout.actions import make_continuous_selector, make_discrete_selector


def test_continuous_action_is_the_clipped_sum_in_the_shape_of_the_space():
    space = gym.spaces.Box(-1, 1, (2, 1), np.float32)
    select_action = make_continuous_selector(space, -np.ones(2), np.ones(2), has_policy=True)
    action = select_action(np.array([0.25, 0.75]), [0.25, 0.75])
    assert action in space
    np.testing.assert_array_equal(action, [[0.5], [1.0]])


@pytest.mark.parametrize("probability", [0.0, 0.25, 1.0])
def test_discrete_action_is_random_with_the_given_probability(probability):
    select_action = make_discrete_selector(gym.spaces.Discrete(2), probability, seed=0)
    actions = [select_action(np.zeros(2), 0) for _ in range(4000)]
    assert np.mean(actions) == pytest.approx(probability / 2, abs=0.03)
