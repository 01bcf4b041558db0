import numpy as np
import pytest
from scipy.signal import lfilter

import latentgym as lg
from latentgym.identification.conversion import convert_to_model, make_context
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.uncertainty.model_error import POLES, filter_through_lags, fit_model_error
from latentgym.statespace.delays import Taps

U_SCALE = 10.0
Y_SCALES = np.array([0.1, 3.0])


@pytest.fixture
def context():
    """The user has a constant input, and then one that the model reads 2 samples late."""
    signals = np.random.default_rng(1).standard_normal((100, 3))
    signals = (signals - signals.mean(axis=0)) / signals.std(axis=0)
    u = np.column_stack([np.full(100, 7.0), 5 + U_SCALE * signals[:, 0]])
    data = preprocess_data([lg.Trajectory(u, 1 + Y_SCALES * signals[:, 1:])])
    return make_context(data.dataset, data.transform, Taps.from_delays([2]))


def test_the_converted_model_has_the_response_in_the_users_units(model, context):
    model.D[:] = 0.0
    converted = convert_to_model(model, np.eye(5), context)
    z = np.exp(0.3j)
    expected = Y_SCALES * (model.C @ np.linalg.solve(z * np.eye(3) - model.A, model.B[:, 0])) / U_SCALE / z**2
    actual = converted.C @ np.linalg.solve(z * np.eye(converted.order) - converted.A, converted.B)
    np.testing.assert_allclose(actual, np.column_stack([np.zeros(2), expected]))
    root = Y_SCALES[:, None] * model.root
    np.testing.assert_allclose(converted.innovation_cov, root @ root.T)
    np.testing.assert_allclose(converted.u_offset, [7, 5])
    np.testing.assert_allclose(converted.y_offset, [1, 1])


def test_lags_match_scipy_and_continue_from_their_state():
    signals = np.random.default_rng(0).standard_normal((50, 2))
    first, state = filter_through_lags(signals[:20], np.zeros(4))
    second = filter_through_lags(signals[20:], state)[0]
    expected = np.hstack([lfilter([0, 1], [1, -pole], signals, axis=0) for pole in POLES[:2]])
    np.testing.assert_allclose(np.vstack([first, second]), expected)


def test_a_model_error_is_reported_only_if_the_residuals_show_it(model, context):
    rng = np.random.default_rng(0)
    lags = filter_through_lags(rng.standard_normal((1000, 3)), np.zeros(6))[0]
    residuals = rng.standard_normal((1000, 2))
    assert fit_model_error(np.ones((1000, 1)), lags, residuals, 1000, model, context, has_feedback=False) is None
    residuals[:, 0] += 0.5 * lags[:, 3]
    error = fit_model_error(np.ones((1000, 1)), lags, residuals, 1000, model, context, has_feedback=False)
    # The second pole's block has the user's 2 inputs and 2 outputs.
    assert error.mean[5, 0] == pytest.approx(0.5 / U_SCALE, rel=0.1)
