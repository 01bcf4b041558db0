import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from latentgym.identification.arx.reduction import reduce_arx_model
from latentgym.identification.arx.regression import ArxModel

LAGS = 4
FEEDTHROUGH = np.array([True])
COVARIANCE = np.array([[0.5, 0.2], [0.2, 0.3]])


def make_arx_model(origin=None, used_lags=LAGS):
    """Random weights for one input and two outputs, and the signals behind the model's windows."""
    rng = np.random.default_rng(0)
    signals = rng.standard_normal((300, 3)) + [1, -2, 3]
    weights = 0.2 * rng.standard_normal((2, LAGS + 1, 3))
    weights[:, 0, 1:] = 0.0
    weights[:, used_lags + 1 :] = 0.0
    constants = rng.standard_normal(2) if origin is None else origin[1:] - weights.sum(axis=1) @ origin
    windows = sliding_window_view(signals, LAGS + 1, axis=0).transpose(0, 2, 1)[:, ::-1]
    return ArxModel(weights, constants, COVARIANCE, windows, len(windows), 10.0, []), signals


def assert_same_predictions(model, arx, signals):
    state, predictions = np.zeros(model.order), []
    for row in signals:
        step = model.matrix[:, : -model.m] @ np.concatenate([[1], state, row[:1]])
        predictions.append(step[model.order :])
        state = step[: model.order] + model.K @ (row[1:] - predictions[-1])
    expected = arx.constants + np.einsum("tkc,mkc->tm", arx.windows, arx.weights)
    np.testing.assert_allclose(predictions[LAGS:], expected, atol=1e-9)


@pytest.mark.parametrize("origin", [None, np.array([0.5, 1.0, -1.0])])
def test_the_full_order_model_predicts_as_the_weights_do(origin):
    arx, signals = make_arx_model(origin)
    model, _ = reduce_arx_model(arx, FEEDTHROUGH, origin, 2 * LAGS)
    assert_same_predictions(model, arx, signals)
    np.testing.assert_allclose(model.root @ model.root.T, COVARIANCE)


def test_the_default_order_is_the_rank_of_the_predictor():
    arx, signals = make_arx_model(used_lags=1)
    model, singular_values = reduce_arx_model(arx, FEEDTHROUGH, None, None)
    assert model.order == np.sum(singular_values > 1e-9) == 2
    assert_same_predictions(model, arx, signals)


@pytest.mark.parametrize("order", [1, 3, 5, 7])
def test_each_truncation_has_a_stable_predictor(order):
    model, _ = reduce_arx_model(make_arx_model()[0], FEEDTHROUGH, None, order)
    assert model.order == order
    assert np.abs(np.linalg.eigvals(model.A - model.K @ model.C)).max() < 1
