"""Free runs, forecasts and responses against the reference filter and closed forms."""

import numpy as np
from reference_filter import make_test_model, make_test_signals, run_reference_filter

import latentgym as lg


def test_a_forecast_is_the_filter_without_future_outputs():
    model = make_test_model()
    u, y = make_test_signals(30, gap_share=0.3)
    y[20:] = np.nan
    forecast = model.forecast(lg.Trajectory(u[:20], y[:20]), u[20:])
    expected = run_reference_filter(model, u, y)
    covariances = model.C @ expected.covariances[20:] @ model.C.T + model.innovation_cov
    np.testing.assert_allclose(forecast.mean, expected.predictions[20:], atol=1e-7)
    np.testing.assert_allclose(forecast.std**2, covariances.diagonal(axis1=1, axis2=2), atol=1e-7)


def test_a_first_order_lag_with_dead_time_has_its_closed_form_response():
    model = lg.InnovationModel(0.5, 2.0, 1.0, None, 0.1, dt=0.1).with_input_delays(3)
    omega = np.array([0.0, 1.0, 20.0])
    z = np.exp(0.1j * omega)
    np.testing.assert_allclose(model.frequency_response(omega).ravel(), 2 / (z - 0.5) / z**3)
