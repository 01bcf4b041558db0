import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import latentgym as lg


def test_the_state_is_the_full_observation_and_the_rest_is_noisy():
    full = lg.collect(gym.make("Pendulum-v1"), 200, seed=3)
    hidden = lg.collect(lg.HideObservations(gym.make("Pendulum-v1"), [2], noise=0.1), 200, seed=3)
    np.testing.assert_array_equal(hidden.x, full.y)
    assert (hidden.y - full.y[:, :2]).std() == pytest.approx(0.1, rel=0.15)


@pytest.mark.filterwarnings("ignore")
def test_it_passes_the_checker():
    check_env(lg.HideObservations(gym.make("CartPole-v1"), [1, 3], noise=0.01), skip_render_check=True)


@pytest.mark.parametrize(
    ("indices", "noise", "cause"), [([3], 0, "indices"), ([0, 1, 2], 0, "whole"), ([2], -1, "noise")]
)
def test_bad_arguments_are_named(indices, noise, cause):
    with pytest.raises(ValueError, match=cause):
        lg.HideObservations(gym.make("Pendulum-v1"), indices, noise)
