import json

import numpy as np
import pytest
from plants import LastOutput, make_random_env, simulate_first_order

import latentgym as lg
from latentgym.statespace.holdout import compute_fit_percent


class Broken(LastOutput):
    def fit(self, data):
        raise RuntimeError("out of ideas")


class Spy(LastOutput):
    def fit(self, data):
        assert data.x is None
        data.y[:] = 0
        return super().fit(data)


class WrongSign(lg.StateSpaceEstimator):
    def fit(self, data):
        good = lg.HoKalman().fit(data).model_
        self.model_ = lg.InnovationModel(good.A, -good.B, good.C, None, good.K)
        return self


def test_rows_rank_as_they_should_and_a_failure_is_a_row():
    lg.register_estimator("broken", Broken)
    result = lg.compare(make_random_env(), steps=3000, seeds=2)
    table = result.table
    assert {"kalman", "learned-kalman", "two-layer-ar", "ho-kalman", "broken", "untrained"} <= set(table.index)
    assert table.loc["kalman", ["error_ratio", "r2_mean"]].tolist() == pytest.approx([1, 1])
    assert 1 < table.loc["learned-kalman", "error_ratio"] < 1.02 < table.loc["untrained", "error_ratio"]
    assert table.loc["learned-kalman", "r2_worst"] > table.loc["untrained", "r2_mean"]
    assert "broken: failed on 2 of 2 seeds: RuntimeError: out of ideas" in str(result)
    assert len(json.loads(result.to_json())["runs"]) == 2 * len(table)


def test_an_estimator_sees_no_states_and_cannot_spoil_the_data_of_the_next():
    table = lg.compare("random", [Spy(), "ho-kalman"], steps=2000, seeds=1).table
    assert (table["error"] == "").all()
    assert table.loc["ho-kalman", "error_ratio"] < 1.05


def test_an_unstable_plant_is_collected_under_feedback():
    result = lg.compare(make_random_env(spectral_radius=1.2), "ho-kalman", steps=2000, seeds=1)
    assert "under feedback" in str(result)
    assert result.table.loc["ho-kalman", "error_ratio"] < 1.05


def test_a_diverging_or_impossible_loop_is_a_row():
    envs = {"unstable": make_random_env(spectral_radius=1.1), "rea": "rea"}
    table = lg.compare_control(envs, ["kalman", WrongSign()], steps=2000, seeds=1).table
    assert table.loc["unstable", "loop"].tolist() == ["stable", "diverges"]
    assert table.loc["unstable", "cost_ratio"].tolist() == [1, np.inf]
    assert "impossible to stabilise" in table.loc[("rea", "kalman"), "error"]


def test_a_log_is_scored_on_its_tail_only():
    u, y = simulate_first_order(3000, noise=0.1)
    runs = [lg.Trajectory(u[:1500], y[:1500]), lg.Trajectory(u[1500:], y[1500:])]
    table = lg.compare(runs, "learned-kalman").table
    tail = y[2000:, None]
    assert table.loc["repeat the last sample", "prediction_fit"] == pytest.approx(
        compute_fit_percent(tail, y[1999:-1, None]).item()
    )
    assert table.loc["learned-kalman", "simulation_fit"] == pytest.approx(100 * (1 - 0.1 / tail.std()), abs=0.5)
