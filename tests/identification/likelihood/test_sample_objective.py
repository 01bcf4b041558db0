import numpy as np
import pytest

import latentgym as lg
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.likelihood.sample_objective import DIFFUSE_SCALE, SampleObjective


def make_dataset(missing_rows):
    rng = np.random.default_rng(1)
    y = rng.standard_normal((1000, 2))
    y[missing_rows] = np.nan
    return preprocess_data([lg.Trajectory(rng.standard_normal(1000), y)]).dataset


def run_textbook_filter(model, dataset):
    """Return the predicted states of the Kalman filter in covariance form, from a wide prior."""
    state = np.zeros(3)
    covariance = 100 * DIFFUSE_SCALE**2 * np.eye(3)
    dynamics = np.vstack([model.A, model.C])
    states = []
    for u, y in zip(dataset.u, dataset.y, strict=True):
        states.append(state)
        mean = model.matrix[:, :-2] @ np.r_[1, state, u]
        joint = dynamics @ covariance @ dynamics.T + model.noise @ model.noise.T
        gain = np.zeros((3, 2)) if np.isnan(y).any() else joint[:3, 3:] @ np.linalg.inv(joint[3:, 3:])
        state = mean[:3] + gain @ np.nan_to_num(y - mean[3:])
        covariance = joint[:3, :3] - gain @ joint[3:, :3]
        covariance = (covariance + covariance.T) / 2
    return np.array(states)


def test_the_filter_matches_the_covariance_form_and_returns_to_the_steady_gain(model):
    dataset = make_dataset(slice(400, 410))
    segment = next(SampleObjective(dataset, 8).run_filter(model))
    expected = run_textbook_filter(model, dataset)
    np.testing.assert_allclose(segment.regressors[8:, 1:4], expected[8:], atol=0.01)
    assert not segment.gains.indices[300:400].any()
    assert not segment.gains.indices[700:].any()


@pytest.mark.parametrize(("pause", "restarts"), [(199, [0]), (200, [0, 300])])
def test_a_long_pause_restarts_the_burn_in(pause, restarts):
    objective = SampleObjective(make_dataset(slice(100, 100 + pause)), burn_in=8)
    assert np.flatnonzero(objective.restarts).tolist() == restarts
    assert objective.count == 1000 - pause - 8 * len(restarts)
    assert objective.has_free_covariance
