import numpy as np
import pytest

from latentgym.identification.arx import evidence

BLOCK_SIZES = [8, 8, 5]
ROW_COUNT = 300


@pytest.fixture
def regression():
    """Regressors and a target. The last block has no effect."""
    rng = np.random.default_rng(0)
    regressors = rng.standard_normal((ROW_COUNT, sum(BLOCK_SIZES)))
    weights = np.concatenate([0.7 ** np.arange(8), (-0.5) ** np.arange(8), np.zeros(5)])
    return regressors, regressors @ weights + 0.3 * rng.standard_normal(ROW_COUNT)


def fit_posterior(regressors, target, start=None):
    factor = np.linalg.qr(np.column_stack([regressors, target]), mode="r")
    return evidence.maximize_evidence(factor, len(target), BLOCK_SIZES, start)


def compute_prior_variances(hyperparameters):
    blocks = zip(hyperparameters.reshape(-1, 2), BLOCK_SIZES, strict=True)
    return np.exp(np.concatenate([level - decay * np.arange(k) / evidence.DECAY_LAGS for (level, decay), k in blocks]))


def compute_cost(regressors, target, hyperparameters):
    """-2 log marginal likelihood at the best noise variance, plus the term of the hyperprior."""
    covariance = np.eye(len(target)) + regressors * compute_prior_variances(hyperparameters) @ regressors.T
    deviations = hyperparameters.reshape(-1, 2) - evidence.INITIAL_HYPERPARAMETERS
    cost = len(target) * np.log(target @ np.linalg.solve(covariance, target)) + np.linalg.slogdet(covariance)[1]
    return cost + np.sum(deviations**2 * evidence.HYPERPRIOR_PRECISIONS)


def test_the_posterior_is_the_ridge_solution_at_its_hyperparameters(regression):
    regressors, target = regression
    posterior = fit_posterior(regressors, target)
    gram = regressors.T @ regressors
    precision = gram + np.diag(1 / compute_prior_variances(posterior.hyperparameters))
    np.testing.assert_allclose(posterior.weights, np.linalg.solve(precision, regressors.T @ target), atol=1e-6)
    assert posterior.parameter_count == pytest.approx(np.trace(np.linalg.solve(precision, gram)), abs=1e-4)


def test_the_marginal_likelihood_is_at_a_local_maximum(regression):
    best = fit_posterior(*regression).hyperparameters
    steps = np.vstack([size * np.eye(len(best)) for size in (-1.0, -0.3, 0.3, 1.0)])
    costs = [compute_cost(*regression, best + step) for step in steps]
    assert min(costs) > compute_cost(*regression, best) - evidence.TOLERANCE


def test_a_block_without_effect_drops_out(regression):
    regressors, target = regression
    posterior = fit_posterior(regressors, target)
    least_squares = np.linalg.lstsq(regressors, target)[0]
    levels = posterior.hyperparameters[::2]
    assert levels[2] < levels[:2].min() - 3
    assert np.linalg.norm(posterior.weights[-5:]) < 0.8 * np.linalg.norm(least_squares[-5:])
    assert posterior.parameter_count < 16 + 2


def test_a_distant_start_reaches_the_same_cost(regression):
    default, distant = (fit_posterior(*regression, start).hyperparameters for start in (None, np.tile([8.0, 0.0], 3)))
    assert compute_cost(*regression, distant) == pytest.approx(compute_cost(*regression, default), abs=1)


def test_nearly_noise_free_data_keep_their_precision():
    rng = np.random.default_rng(0)
    regressors = rng.standard_normal((ROW_COUNT, sum(BLOCK_SIZES)))
    weights = rng.standard_normal(sum(BLOCK_SIZES))
    posterior = fit_posterior(regressors, regressors @ weights + 1e-9 * rng.standard_normal(ROW_COUNT))
    np.testing.assert_allclose(posterior.weights, weights, atol=1e-9)
