"""Plants with a dead time per input-output pair, and their dense equivalents."""

from dataclasses import replace

import numpy as np
from scipy.signal import lfilter

import latentgym as lg
from latentgym.estimators.state_space import StateSpaceEstimator
from latentgym.statespace.delays import Taps
from latentgym.statespace.model import attach_registers
from latentgym.statespace.uncertainty import ModelUncertainty

POLES = np.array([0.8, 0.9])  # one per output
U_OFFSET = np.array([2.0, -1.0])
Y_OFFSET = np.array([50.0, 10.0])
# Each path is (output, input, lag, coefficient).
PATHS = {
    "pairs": [(0, 0, 35, 0.4), (0, 1, 1, -0.1), (1, 0, 15, 0.05), (1, 1, 30, 0.3)],
    "fractional": [(0, 0, 3, 0.3), (0, 0, 4, 0.1), (0, 1, 0, -0.1), (1, 0, 6, 0.05), (1, 1, 0, 0.3)],
    "missing path": [(0, 0, 2, 0.4), (1, 0, 9, 0.05), (1, 1, 5, 0.3)],
    "feedthrough": [(0, 0, 0, 0.4), (0, 1, 0, -0.1), (1, 0, 7, 0.05), (1, 1, 2, 0.3)],
}
FEEDTHROUGH = 0.5  # from input 0 to output 0, in the plant of that name


class FixedModel(StateSpaceEstimator):
    """An estimator with a given model and uncertainty."""

    saved = ("model_", "uncertainty_")

    def fit(self, data):
        return self


def make_estimator(model, uncertainty=None):
    estimator = FixedModel()
    estimator.model_ = model
    estimator.uncertainty_ = uncertainty
    return estimator


def make_tapped_model(name, poles=POLES):
    pairs = sorted({(channel, lag) for _, channel, lag, _ in PATHS[name]})
    taps = Taps(*np.transpose(pairs))
    B = np.zeros((2, len(pairs)))
    for output, channel, lag, coefficient in PATHS[name]:
        B[output, pairs.index((channel, lag))] = coefficient
    D = np.zeros(B.shape)
    D[0, 0] = FEEDTHROUGH if name == "feedthrough" else 0.0
    core = lg.InnovationModel(
        A=np.diag(poles),
        B=B,
        C=np.eye(2),
        D=D,
        K=[[0.3, 0.05], [-0.05, 0.4]],
        innovation_cov=[[0.01, 0.004], [0.004, 0.02]],
        u_offset=U_OFFSET[taps.channels],
        y_offset=Y_OFFSET,
        initial_mean=[0.2, -0.1],
        initial_excess_cov=0.5,
    )
    return attach_registers(core, taps, ["reflux", "steam"])


def make_dense_model(model):
    """The same plant without declared dead time, so that the registers are ordinary states."""
    padding = (0, model.order - model.core.order)
    excess = model.initial_excess_cov
    return replace(
        model,
        input_delays=0,
        input_taps=None,
        initial_mean=np.pad(model.initial_mean, padding),
        initial_excess_cov=None if excess is None else np.pad(excess, padding),
    )


def make_uncertainty(model, scale=0.003):
    """Correlated errors in the entries of the core's A and B."""
    n = model.core.order
    m, tap_count = model.core.D.shape
    rows, columns = np.indices((n, n + tap_count)).reshape(2, -1)
    root = scale * np.random.default_rng(0).standard_normal((len(rows), len(rows)))
    return ModelUncertainty(np.eye(n + m)[:, rows], np.eye(1 + n + tap_count + m)[:, 1 + columns], root)


def make_dense_uncertainty(model, uncertainty):
    """The same errors, in the matrices of `make_dense_model`."""
    n = model.core.order
    m, p = model.D.shape
    left = np.zeros((model.order + m, len(uncertainty.root)))
    left[:n] = uncertainty.left[:n]
    left[-m:] = uncertainty.left[-m:]
    right = np.zeros((1 + model.order + p + m, len(uncertainty.root)))
    right[: 1 + n] = uncertainty.right[: 1 + n]
    right[1 + n + model.taps.source_indices] = uncertainty.right[1 + n : -m]
    right[-m:] = uncertainty.right[-m:]
    alternatives = tuple(replace(each, model=make_dense_model(each.model)) for each in uncertainty.alternatives)
    return replace(uncertainty, left=left, right=right, alternatives=alternatives)


def simulate_paths(name, u):
    """The noise-free outputs from rest, without the library."""
    deviations = u - U_OFFSET
    y = np.tile(Y_OFFSET, (len(u), 1))
    for output, channel, lag, coefficient in PATHS[name]:
        y[:, output] += lfilter([0] * (1 + lag) + [coefficient], [1, -POLES[output]], deviations[:, channel])
    if name == "feedthrough":
        y[:, 0] += FEEDTHROUGH * deviations[:, 0]
    return y


def make_data(name, steps=300, gap_share=0.0, seed=0):
    """A noisy run, in which `gap_share` of the inputs and outputs are missing."""
    rng = np.random.default_rng(seed)
    u = U_OFFSET + rng.standard_normal((steps, 2))
    y = simulate_paths(name, u) + 0.1 * rng.standard_normal((steps, 2))
    for signal in (u, y):
        signal[rng.random(signal.shape) < gap_share] = np.nan
    return lg.Trajectory(u, y)
