import numpy as np
import pytest

import latentgym as lg
from latentgym.estimators.recursive_least_squares import RecursiveLeastSquares


@pytest.mark.parametrize("forgetting", [1.0, 0.98])
def test_recursive_least_squares_equals_the_weighted_regression(forgetting, train, fresh):
    baseline = RecursiveLeastSquares(2000, forgetting).fit(train[:300])
    old, new = (baseline.stack_windows(run.u, run.y)[baseline.history_ :] for run in (train[:300], fresh[:100]))
    weights = forgetting ** (np.append(np.full(len(old), len(new) - 1), np.arange(len(new) - 1)[::-1]) / 2)
    rows = np.vstack([old, new[:-1]]) * weights[:, None]
    expected = new[-1, :-3] @ np.linalg.lstsq(rows[:, :-3], rows[:, -3:])[0]
    assert baseline.predict(fresh[:100])[-1] == pytest.approx(expected, rel=1e-7)
    first = new[0, :-3] @ np.linalg.lstsq(old[:, :-3], old[:, -3:])[0]
    assert baseline.model_.predict(fresh[:100])[baseline.history_] == pytest.approx(first, rel=1e-7)


def test_learning_beats_the_baselines_after_a_change(tmp_path):
    result = lg.compare_online("random", steps=5000, seeds=1, initial_steps=400, gain_change=0.5, input_weight=0.1)
    adaptive, frozen, least_squares = (row for _, row in result.table.iterrows())
    assert adaptive["prediction_regret"] < least_squares["prediction_regret"] < frozen["prediction_regret"]
    assert adaptive["final_error_ratio"] < 1.05 and frozen["final_error_ratio"] > 1.5
    assert 1 < adaptive["final_cost_ratio"] < 1.1 and adaptive["final_cost_ratio"] < frozen["final_cost_ratio"]
    assert "multiplied by 0.5 at step 2,700" in str(result) and len(result.plot(tmp_path / "regret.png").axes) == 2


def test_the_true_filter_has_no_regret():
    row = lg.compare_online(
        "random", "kalman", steps=700, seeds=1, output_weight=2.0, scale=0.5, feedback=True
    ).table.iloc[0]
    assert row["prediction_regret"] == pytest.approx(0, abs=1e-3) and row["final_cost_ratio"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "Pendulum-v1"}, "linear envs"),
        ({"steps": 500}, "at least 600"),
        ({"gain_change": np.nan}, "gain_change"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        lg.compare_online(**{"env": "random"} | arguments)
