import numpy as np
import pytest

import latentgym as lg
from latentgym.identification.data.moments import compute_lagged_moments
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.likelihood.moment_objective import MomentObjective, count_required_lags


def compute_last_innovation(model, window):
    """Run the steady filter on `window`, from the initial state that best fits all but its last sample."""

    def compute_innovations(state):
        innovations = []
        for sample in window:
            mean = model.matrix[:, :-2] @ np.r_[1, state, sample[0]]
            innovations.append(sample[1:] - mean[3:])
            state = mean[:3] + model.K @ innovations[-1]
        return np.array(innovations)

    def compute_fitted_errors(state):
        return np.linalg.solve(model.root, compute_innovations(state)[:-1].T).ravel()

    errors = compute_fitted_errors(np.zeros(3))
    effects = np.column_stack([compute_fitted_errors(unit) - errors for unit in np.eye(3)])
    return compute_innovations(np.linalg.lstsq(effects, -errors)[0])[-1]


def test_the_cost_is_that_of_each_window_with_its_best_initial_state(model):
    rng = np.random.default_rng(1)
    dataset = preprocess_data([lg.Trajectory(rng.standard_normal(60), rng.standard_normal((60, 2)))]).dataset
    innovations = np.array([compute_last_innovation(model, dataset.signals[start : start + 6]) for start in range(55)])
    covariance = innovations.T @ innovations / 55
    evaluation = MomentObjective(compute_lagged_moments(dataset, 5)).evaluate(model)
    np.testing.assert_allclose(evaluation.model.root @ evaluation.model.root.T, covariance, rtol=1e-7)
    assert evaluation.cost == pytest.approx(55 * np.linalg.slogdet(covariance)[1])


def test_the_required_lags_follow_the_slowest_pole(model):
    # 100 (lags + 1) 0.97^(2 lags) falls below 0.5 at 171.
    assert count_required_lags(model, 10_000, 400) == pytest.approx(171, abs=10)
    assert count_required_lags(model, 10_000, 50) == 51
