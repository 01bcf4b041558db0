"""Public arguments that no test of a feature reaches: each has its documented effect."""

import json
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from plants import LastOutput, compute_gain, make_random_env, simulate_first_order

import latentgym as lg


def get_first_state(env):
    return env.unwrapped.signals[:1]


def test_collect_episodes_passes_its_arguments_on(learned):
    env = make_random_env(spectral_radius=1.3, max_episode_steps=60)
    runs = lg.collect_episodes(env, 2, excitation="prbs", scale=2.0, get_state=get_first_state)
    assert np.abs(runs[1].u) == pytest.approx(2**0.5) and runs[0].x.shape == (60, 1)
    assert np.abs(lg.collect_episodes(env, 1, feedback=True)[0].y).max() < 1e-3 * np.abs(runs[0].y).max()
    wrapped, policy = lg.EstimatedState(env, learned), lambda features: [1.0, 2.0]
    (run,) = lg.collect_episodes(wrapped, 1, excitation=None, policy=policy, record="measurement")
    assert run.y.shape == (60, 3) and (run.u == [1, 2]).all()
    assert not lg.collect(env, 10, scale=0.0, get_state=get_first_state).u.any()


def test_comparisons_pass_their_arguments_on(tmp_path):
    calls, compare = [], partial(lg.compare, "random", "ho-kalman", 600, 1)
    result = compare(
        settings={"order": 2}, episodes=3, feedback=True, cache=tmp_path, progress=lambda *each: calls.append(each)
    )
    assert result.table["state_size"].iloc[0] == 2 and "3 episodes" in result.title and result.runs["feedback"].all()
    assert calls == [(1, 1)] and len(list(tmp_path.iterdir())) == 1
    errors = [
        compare(**each).table["excess_error"].iloc[0] for each in ({}, {"excitation": "ramp-sine"}, {"scale": 0.0001})
    ]
    assert errors[1] > 10 * errors[0] and errors[2] != errors[0]
    assert "first 500 samples" in lg.compare(lg.Trajectory(*simulate_first_order(1000)), "ho-kalman", holdout=0.5).title


@pytest.mark.parametrize("compare", [partial(lg.compare_control, run_steps=200), partial(lg.compare_online, steps=700)])
def test_loop_comparisons_pass_their_arguments_on(compare, tmp_path):
    calls, compare = [], partial(compare, "random", ["ho-kalman"], seeds=1)
    score = "cost" if compare.func is lg.compare_control else "control_regret"
    unit = compare(feedback=True, jobs=1, cache=tmp_path, progress=lambda *each: calls.append(each))
    assert calls == [(1, 1)] and any(tmp_path.iterdir()) and unit.runs["feedback"].all()
    doubled = compare(feedback=True, output_weight=2.0, input_weight=2.0)
    assert doubled.table[score].iloc[0] == pytest.approx(2 * unit.table[score].iloc[0], rel=1e-6)


def test_compare_control_takes_settings_and_episodes():
    result = lg.compare_control("random", "ho-kalman", 900, 1, run_steps=100, settings={"order": 3}, episodes=3)
    assert result.table["state_size"].iloc[0] == 3 and "3 episodes" in result.title


def test_a_sweep_takes_a_measure_and_its_cache_notices_an_edited_plugin(tmp_path, monkeypatch):
    def measure(trial):
        test = trial.collect_test_runs(0, 7)[0]
        return lambda estimator: {"runs": len(trial.train), "rows": len(test), "width": estimator.outputs_}

    def fit(self, data):
        self.outputs_ = 99
        return self

    sweep = partial(lg.sweep, "random", LastOutput(), 60, 1, measure, cache=tmp_path, episodes=3)
    assert sweep()[["runs", "rows", "width"]].to_numpy().tolist() == [[3, 7, 3]]
    monkeypatch.setattr(LastOutput, "fit", fit)
    assert sweep()["width"].tolist() == [99]


def test_probe_states_passes_its_arguments_on(learned):
    def probe(**settings):
        return lg.probe_states(learned, make_random_env(), **settings)

    assert len({probe(**each).state_error for each in ({}, {"seed": 1}, {"scale": 3.0}, {"feedback": True})}) == 4
    assert probe(get_state=get_first_state).recovered.shape[1] == 1


def test_predictions_at_a_horizon_equal_those_without_the_latest_outputs(learned, fresh):
    model, run = replace(learned.model_, drift=0.1), fresh[:60]
    for horizon, t in ((2, 30), (7, 59), (16, 20), (12, 5), (100, 59)):
        blind = replace(run, y=np.where(np.arange(60)[:, None] > t - horizon, np.nan, run.y))
        assert model.predict(run, horizon=horizon)[t] == pytest.approx(model.predict(blind)[t], rel=1e-6)
    assert lg.validate_estimator(learned, fresh, horizons=[3]).table.index.tolist() == [3, "free run"]


def test_validation_does_not_let_an_adaptive_estimator_learn(train, fresh):
    tables = [
        lg.validate_estimator(kind().fit(train[:300]), fresh).table for kind in (lg.AdaptiveKalman, lg.LearnedKalman)
    ]
    assert tables[0].equals(tables[1])


@pytest.mark.parametrize("has_gaps", [False, True])
def test_a_list_of_runs_gives_what_each_run_does(has_gaps, train):
    estimator = lg.LearnedKalman(feedthrough=True).fit(lg.Trajectory(train.u + 3, train.y - 7))
    runs = [replace(train, y=train.y.copy())[start : start + 1 + start % 50] for start in range(0, 900, 37)]
    runs[5].y[0, 0] = np.nan if has_gaps else 0.0
    for method in (estimator.estimate, estimator.predict):
        for run, result in zip(runs, method(runs), strict=True):
            np.testing.assert_allclose(result, method(run), rtol=1e-8, atol=1e-8)


def test_ho_kalman_takes_its_choices():
    u, y = simulate_first_order(1000, direct=0.5)
    estimator = lg.HoKalman(history=7, feedthrough=True, intercept=True).fit(lg.Trajectory(u, y + 3))
    model = estimator.model_
    assert estimator.history_ == 7 and model.D.item() == pytest.approx(0.5, abs=0.01)
    assert model.y_offset - compute_gain(model) @ model.u_offset == pytest.approx(3, abs=0.01)
    assert not lg.HoKalman(feedthrough=False, intercept=False).fit(lg.Trajectory(u, y + 3)).model_.y_offset.any()


@pytest.mark.parametrize(
    "setting",
    [{"batch_size": 16}, {"rate_decay": 0.1}, {"weight_decay": 50.0}, {"reduction": "mean"}, {"seed": 1}],
    ids=json.dumps,
)
def test_each_setting_of_adam_changes_the_weights(setting, train):
    first, same, other = (
        lg.TwoLayerAR(3, 2, 2, solver="adam", epochs=3, **each).fit(train[:400]).G1 for each in ({}, {}, setting)
    )
    assert np.array_equal(first, same) and not np.allclose(first, other, rtol=1e-5, atol=0)


def test_a_sequence_estimator_takes_its_settings(train):
    torch = pytest.importorskip("torch")
    module = torch.nn.GRU(5, 4, batch_first=True)
    settings = [{}, {}, {"horizon": 2}, {"context": 8}, {"batch_size": 4}, {"learning_rate": 0.1}, {"seed": 1}]
    assert len({lg.SequenceEstimator(module, iterations=3, **each).fit(train[:300]).loss_ for each in settings}) == 6


def test_a_model_takes_a_drift_a_start_and_an_input_model():
    model = lg.InnovationModel(
        0.5, 1.0, 1.0, 0.0, 0.0, drift=1.0, initial_mean=4.0, input_std=1.0, input_correlation=0.5
    )
    run = lg.Trajectory([2.0, np.nan, 0.0], np.zeros(3), x=np.zeros(3))
    assert model.predict(run).ravel() == pytest.approx([4, 5, 4.5]) and run.x.shape == (3, 1)


def test_adaptation_sets_how_fast_an_offset_is_removed():
    def compute_error(kind, adaptation):
        controller, y = kind(lg.InnovationModel(0.5, 1.0, 1.0, 0.0, 0.0), setpoint=1.0, adaptation=adaptation), 0.0
        for _ in range(40):
            y = 0.5 * y + controller.act([y]).item() + 0.3
        return abs(y - 1)

    for kind in (lg.LQG, lg.MPC):
        assert compute_error(kind, 0.3) < 0.01 * compute_error(kind, 0.01)


def test_mpc_takes_from_zero_and_disturbances_as_lqg_does():
    model = lg.InnovationModel(0.5, [[1.0, 2.0]], 1.0, None, 0.1, u_offset=[1, 0], y_offset=5.0)
    actions = [
        kind(model, from_zero=from_zero, disturbance_inputs=[1]).planned(disturbance=level).item()
        for kind in (lg.LQG, lg.MPC)
        for from_zero, level in ((False, 0.0), (False, 1.0), (True, 0.0))
    ]
    assert actions[:3] == pytest.approx(actions[3:]) and actions[0] == 1 > max(actions[1:3])


def test_sampled_models_follow_their_seed(learned):
    first, same, other = (learned.sample_models(1, seed=seed)[0].A for seed in (3, 3, 4))
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_an_env_renders_its_signals(system):
    env = lg.LinearEnv(system, render_mode="rgb_array")
    env.reset(seed=0)
    images = [(env.step([1.0, 0.0]), env.render())[1] for _ in range(3)]
    assert images[0].shape[2] == 3 and not np.array_equal(images[1], images[2])


def test_the_response_plots_show_the_responses(learned, fresh):
    line = lg.plot_step_response(learned, steps=30).axes[0].lines[0]
    assert line.get_ydata() == pytest.approx(learned.compute_step_response(30).mean[:, 0, 0])
    assert "not excited" in lg.plot_frequency_response(learned, data=fresh).get_supxlabel()
    fits = lg.plot_horizon_fit(learned, fresh).axes[0].lines[0].get_ydata()
    assert fits[0] == pytest.approx(lg.validate_estimator(learned, fresh, [1]).table["fit"].iloc[0], abs=0.5)


def test_a_recurrent_normalised_policy_gets_its_state_and_scaled_observations():
    class Model:
        """What `collect` uses of a Stable-Baselines3 model."""

        action_space = gym.spaces.Box(-1, 1, (2,))

        def get_vec_normalize_env(self):
            return self

        def normalize_obs(self, observation):
            return observation / 100

        def predict(self, observation, state, episode_start, deterministic):
            count = 0 if episode_start[0] else state + 1
            return np.array([count, observation[0]]), count

    for run in lg.collect_episodes(make_random_env(), 2, excitation=None, policy=Model(), max_steps=5):
        assert run.u == pytest.approx(np.column_stack([np.arange(5), run.y[:, 0] / 100]))


def test_the_names_of_the_estimators_build_them():
    assert isinstance(lg.make_estimator("untrained"), lg.UntrainedAR) and "untrained" in lg.list_estimators()
