import numpy as np
import pytest

from latentgym.rollout.policies import LawPolicy, Policy
from latentgym.statespace.regulator import LinearLaw

# u = s - 2 y + 1, and the next s is 0.5 s + y + 3 u.
LAW = LinearLaw(np.array([[1.0, -2.0, 1.0]]), np.array([[0.5, 1.0, 0.0]]), np.array([[3.0]]))


class RecurrentModel:
    """Has the interface of a Stable-Baselines3 model. Its action is the number of steps in the episode."""

    action_space = None

    def predict(self, observation, state, episode_start, deterministic):
        step_count = 1 if episode_start[0] else state + 1
        return step_count, step_count


def test_law_policy_advances_with_the_applied_input():
    policy = LawPolicy(LAW)
    assert policy.act(np.array([1.0])) == [-1.0]
    policy.applied(np.array([2.0]))
    assert policy.act(np.array([0.0])) == [8.0]


def test_law_for_other_sizes_is_rejected():
    with pytest.raises(ValueError, match="has 2 and 1"):
        Policy(LawPolicy(LAW), 2, 1)


def test_recurrent_state_lasts_until_reset():
    policy = Policy(RecurrentModel(), 1, 1)
    y = np.zeros(1)
    assert [policy.act(y, y) for _ in range(3)] == [1, 2, 3]
    policy.reset()
    assert policy.act(y, y) == 1
