import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.identification.box_jenkins.noise import NoiseModel, fit_noise_models

ROW_COUNT = 4000
BOUNDS = np.array([0, ROW_COUNT])


def select_best(models):
    return min(models, key=lambda model: model.score)


@pytest.mark.parametrize(
    ("numerator", "denominator", "orders"),
    [([1], [1], {0}), ([1], [1, -0.8], {1}), ([1], [1, -1.2, 0.7], {2}), ([1, -0.8], [1, -1], {1, 2})],
    ids=["white", "first order", "resonant", "random walk under white noise"],
)
def test_the_best_model_recovers_the_innovations(numerator, denominator, orders):
    innovations = 0.3 * np.random.default_rng(0).standard_normal(ROW_COUNT)
    noise = 5 + lfilter(numerator, denominator, innovations)
    model = select_best(fit_noise_models(noise, BOUNDS, None))
    errors = model.whiten((noise - model.mean)[None], BOUNDS)[0] - model.bias
    assert model.order in orders
    assert model.variance == pytest.approx(innovations.var(), rel=0.02)
    assert np.mean((errors - innovations)[100:] ** 2) < 0.02 * innovations.var()


def test_max_order_gives_each_order_with_a_stable_predictor():
    noise = np.random.default_rng(0).standard_normal(ROW_COUNT).cumsum()
    models = fit_noise_models(noise, BOUNDS, 4, max_order=5)
    assert [model.order for model in models] == list(range(6))
    assert all(np.abs(np.linalg.eigvals(model.F)).max() < 1 for model in models[1:])


def test_whitening_and_free_responses_follow_the_predictor_in_each_run():
    F, K, C = np.array([[0.5, 0.2], [-0.3, 0.7]]), np.array([0.4, -0.1]), np.array([1.0, 0.5])
    model, bounds = NoiseModel(F, K, C), np.array([0, 30, 50])
    noise = np.random.default_rng(0).standard_normal(50)
    errors, responses = [], []
    for run in np.split(noise, [30]):
        state = np.zeros(2)
        for index, value in enumerate(run):
            errors.append(value - C @ state)
            responses.append(C @ np.linalg.matrix_power(F, index))
            state = F @ state + K * value
    np.testing.assert_allclose(model.whiten(noise[None], bounds)[0], errors, atol=1e-12)
    np.testing.assert_allclose(model.compute_free_responses(bounds).T, responses, atol=1e-12)


def test_a_constant_signal_has_a_finite_model_of_order_zero():
    model = select_best(fit_noise_models(np.full(ROW_COUNT, 2.0), BOUNDS, None))
    assert (model.order, model.mean) == (0, 2.0)
    assert 0 < model.variance < 1e-12
