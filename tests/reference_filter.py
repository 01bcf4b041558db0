"""A plain NumPy Kalman filter and smoother, against which every fast form of the filter is tested.

An innovation model is the system whose noise is (w, v) = (K e, e). The steady covariance of its predicted state is
zero, so the covariance below is the library's excess covariance.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

import latentgym as lg


class ReferenceResult(NamedTuple):
    states: np.ndarray  # (T, n): x[t|t-1]
    covariances: np.ndarray  # (T, n, n): of those states
    predictions: np.ndarray  # (T, m)
    gains: np.ndarray  # (T, n, m), zero for a missing output
    precisions: np.ndarray  # (T, m, m): the inverse covariance of the observed outputs, zero for the others
    log_dets: np.ndarray  # (T,): of that covariance
    log_likelihood: float


def run_reference_filter(model, u, y, input_std=None):
    """Filter `u` (T, p), whose errors are `input_std` (T, p), and `y` (T, m), which may hold NaN."""
    n, m = model.K.shape
    dynamics = np.block([[model.A, model.B], [model.C, model.D]])
    noise_map = np.vstack([model.K, np.eye(m)])
    input_std = np.zeros(u.shape) if input_std is None else input_std
    state = model.initial_mean
    covariance = np.zeros((n, n)) if model.initial_excess_cov is None else model.initial_excess_cov
    rows = []
    log_likelihood = 0.0
    for t in range(len(y)):
        # The joint distribution of (x[t+1], y[t]), given the earlier samples.
        mean = dynamics @ np.append(state, u[t] - model.u_offset) + np.append(model.drift, model.y_offset)
        joint = dynamics[:, :n] @ covariance @ dynamics[:, :n].T + noise_map @ model.innovation_cov @ noise_map.T
        joint += dynamics[:, n:] @ np.diag(input_std[t] ** 2) @ dynamics[:, n:].T

        # Condition it on the observed outputs.
        is_observed = ~np.isnan(y[t])
        observed = np.ix_(is_observed, is_observed)
        precision = np.zeros((m, m))
        precision[observed] = np.linalg.inv(joint[n:, n:][observed])
        log_det = np.linalg.slogdet(joint[n:, n:][observed]).logabsdet
        gain = joint[:n, n:] @ precision
        innovation = np.where(is_observed, y[t] - mean[n:], 0.0)
        log_likelihood -= (is_observed.sum() * np.log(2 * np.pi) + log_det + innovation @ precision @ innovation) / 2
        rows.append((state, covariance, mean[n:], gain, precision, log_det))
        state = mean[:n] + gain @ innovation
        covariance = joint[:n, :n] - gain @ joint[n:, :n]
        covariance = (covariance + covariance.T) / 2
    return ReferenceResult(*map(np.array, zip(*rows, strict=True)), log_likelihood)


def run_reference_smoother(model, u, y):
    """Return the mean and the deviation (T, m) of each output given all, by conditioning their joint distribution."""
    length, m = y.shape
    mean = run_reference_filter(model, u, np.full(y.shape, np.nan)).predictions.ravel()
    from_state = [model.C @ np.linalg.matrix_power(model.A, lag) for lag in range(length)]
    markov_parameters = [np.eye(m)] + [block @ model.K for block in from_state[:-1]]
    from_noise = sum(np.kron(np.eye(length, k=-lag), block) for lag, block in enumerate(markov_parameters))
    covariance = from_noise @ np.kron(np.eye(length), model.innovation_cov) @ from_noise.T
    if model.initial_excess_cov is not None:
        covariance += np.vstack(from_state) @ model.initial_excess_cov @ np.vstack(from_state).T
    is_observed = ~np.isnan(y.ravel())
    gain = np.linalg.solve(covariance[is_observed][:, is_observed], covariance[is_observed]).T
    mean += gain @ (y.ravel() - mean)[is_observed]
    variances = np.diag(covariance - gain @ covariance[is_observed])
    return mean.reshape(y.shape), np.sqrt(variances.clip(0)).reshape(y.shape)


PRIORS = {"steady": None, "wide": 4 * np.eye(3), "indefinite": np.diag([2.0, -0.02, 0.0])}


def make_test_model(prior="wide", **changes):
    """Return a model with 3 states, 2 inputs and 2 outputs, in which every term of the update is nonzero."""
    model = lg.InnovationModel(
        A=[[0.8, 0.3, 0.0], [-0.3, 0.8, 0.1], [0.0, 0.0, 0.5]],
        B=[[1.0, 0.0], [0.5, -1.0], [0.2, 0.7]],
        C=[[1.0, 0.0, 0.5], [0.3, 1.0, -0.4]],
        D=[[0.2, 0.0], [-0.1, 0.3]],
        K=[[0.3, 0.1], [-0.1, 0.3], [0.1, -0.1]],
        innovation_cov=[[1.0, 0.3], [0.3, 0.5]],
        u_offset=[2.0, -1.0],
        y_offset=[10.0, 5.0],
        drift=[0.1, 0.0, -0.2],
        initial_mean=[1.0, -1.0, 0.5],
        initial_excess_cov=PRIORS[prior],
    )
    return replace(model, **changes)


def make_test_signals(length, gap_share=0.0, seed=0):
    """Return random `u` and `y` near the operating point of `make_test_model`."""
    rng = np.random.default_rng(seed)
    u = rng.normal([2.0, -1.0], 1.0, (length, 2))
    y = rng.normal([10.0, 5.0], 1.0, (length, 2))
    y[rng.random(y.shape) < gap_share] = np.nan
    return u, y
