import pickle

import gymnasium as gym
import numpy as np
import pytest

import latentgym as lg

ID = "latentgym/RandomLDS-v0"


class Tank(gym.Env):
    """A first-order plant with Dict observations, in episodes."""

    observation_space = gym.spaces.Dict(level=gym.spaces.Box(-np.inf, np.inf, (1,), np.float64))

    def __init__(self, is_discrete=False):
        self.action_space = gym.spaces.Discrete(3, start=-1) if is_discrete else gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.level = self.np_random.normal(size=1)
        return {"level": self.level.copy()}, {}

    def step(self, action):
        self.level = 0.95 * self.level + 0.3 * action + self.np_random.normal(0, 0.05)
        return {"level": self.level + self.np_random.normal(0, 0.05)}, -(self.level.item() ** 2), False, False, {}


def make_tank(is_discrete=False):
    return gym.wrappers.TimeLimit(Tank(is_discrete), 100)


@pytest.mark.parametrize("is_discrete", [False, True])
def test_an_env_without_a_true_filter_is_scored_on_held_out_data(is_discrete):
    result = lg.compare(make_tank(is_discrete), "learned-kalman", 2000, 1, get_state=lambda env: env.unwrapped.level)
    row = pickle.loads(pickle.dumps(result)).table.loc["learned-kalman"]
    assert row["state_size"] == 1
    assert row["r2_mean"] > 0.98


def test_a_loop_on_such_an_env_is_scored_by_its_return():
    row = lg.compare_control(make_tank(), "learned-kalman", 2000, 1).table.iloc[0]
    assert row["env_return"] > row["zero_action_return"] / 2


def test_the_state_error_does_not_depend_on_the_basis(system):
    T = np.random.default_rng(0).normal(size=(4, 4)) * [1, 10, 0.1, 1]
    inverse, noise_map = np.linalg.inv(T), system.compute_noise_map()
    rotated = lg.LinearSystem(T @ system.A @ inverse, T @ system.B, system.C @ inverse, T @ system.W @ T.T, system.V)
    envs = lg.LinearEnv(system), lg.LinearEnv(rotated, noise_map=np.vstack([T @ noise_map[:4], noise_map[4:]]))
    first, second = (lg.probe_states(lambda run: np.roll(run.y, 1, axis=0), env) for env in envs)
    assert (first.state_error, first.reverse_r2) == pytest.approx((second.state_error, second.reverse_r2), rel=1e-5)


def test_the_baselines_score_worse_than_a_learned_filter():
    table = lg.compare("random", "learned-kalman", 5000, 1).table
    assert table.loc["untrained", "state_error"] > 100 * table.loc["learned-kalman", "state_error"]
    assert table.loc["raw-history", "reverse_r2"] < 0.3 < 0.99 < table.loc["learned-kalman", "reverse_r2"]


def test_validation_does_not_refit(learned):
    model, data = learned.model_, lg.collect(ID, 1000, seed=5)
    right, wrong = (lg.validate_estimator(learned, run) for run in (data, lg.Trajectory(-data.u, data.y)))
    assert learned.model_ is model
    assert right.table["fit"].iloc[0] > right.table["fit"].iloc[1]
    assert wrong.residuals.input_p_value < 1e-6 < right.residuals.input_p_value


def test_wrappers_that_change_the_action_are_logged_as_applied():
    settings = {"process_noise": 0, "sensor_noise": 0, "spectral_radius": 0.5}
    env = gym.wrappers.StickyAction(gym.make(ID, **settings), 0.5)
    run, system = lg.collect(env, 50), env.unwrapped.system
    np.testing.assert_allclose(run.x[1:], run.x[:-1] @ system.A.T + run.u[:-1] @ system.B.T, atol=1e-12)
    timed = gym.make("latentgym/Linear-v0", system=lg.LinearSystem(0.5, 1, 1, 1, 1, dt=0.1))
    assert lg.collect(gym.wrappers.RepeatAction(timed, 3), 20).dt == pytest.approx(0.3)


def test_controlgym_observations_are_made_current():
    pytest.importorskip("controlgym")
    from latentgym.core.runtime import import_optional

    env = import_optional("controlgym", "controlgym").make("toy", noise_cov=1e-6)
    response = lg.LearnedKalman().fit(lg.collect(env, 800)).model_.impulse_response(2)[1]
    np.testing.assert_allclose(response, env.C @ env.B2, atol=0.01)


@pytest.mark.parametrize("arguments", [{"steps": -5}, {"seeds": 2}])
def test_arguments_for_envs_are_refused_on_a_log(arguments):
    with pytest.raises(ValueError, match="apply to an env"):
        lg.compare(lg.collect(ID, 100), **arguments)


@pytest.mark.parametrize("name", ["gru", "transformer"])
def test_sequence_models_are_plugins(tmp_path, name):
    pytest.importorskip("torch")
    estimator = lg.make_estimator(name, iterations=60, context=8)
    env = gym.make(ID, spectral_radius=0.8)
    train, test = lg.collect(env, 2000), lg.collect(env, 300, seed=1)
    estimator.fit(train).save(tmp_path / "a.npz")
    np.testing.assert_array_equal(lg.load(tmp_path / "a.npz").predict(test), estimator.predict(test))
    assert np.var(test.y - estimator.predict(test)) < 0.6 * np.var(test.y)
    assert np.abs(lg.collect(env, 200, excitation=None, policy=lg.LQG(estimator)).y).max() < 10
