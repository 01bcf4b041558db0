"""Small plants with known answers, simulated without the library."""

import gymnasium as gym
import numpy as np
from scipy.linalg import block_diag
from scipy.signal import lfilter
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import latentgym as lg


def simulate_first_order(steps=2000, noise=0.01, seed=0, u=None, start=0.0, delay=0, direct=0.0):
    """x[t+1] = 0.5 x[t] + u[t - delay], y = x + direct u + noise. Returns flat u and y."""
    rng = np.random.default_rng(seed)
    u = rng.standard_normal(steps) if u is None else u
    y = lfilter([0] * (1 + delay) + [1], [1, -0.5], u) + start * 0.5 ** np.arange(len(u))
    return u, y + direct * u + noise * rng.standard_normal(len(u))


def simulate_closed_loop(reference=1.0, steps=2000, seed=0):
    """y[t+1] = 1.2 y + u + e under u = -0.7 y + r."""
    e, r = np.random.default_rng(seed).standard_normal((2, steps))
    y = lfilter([0, 1], [1, -0.5], reference * r + e)
    return lg.Trajectory(u=-0.7 * y + reference * r, y=y)


def make_random_env(**settings):
    return gym.make("latentgym/RandomLDS-v0", **settings)


def make_binary_input(rng, steps, hold):
    return np.repeat(rng.choice([-1.0, 1.0], steps // hold + 1), hold)[:steps]


def simulate_lag(u, time_constant, delay=0):
    """A first-order plant of gain 1."""
    pole = np.exp(-1 / time_constant)
    return lfilter([0] * (1 + delay) + [1 - pole], [1, -pole], u)


def make_statsmodels_filter(system, data, initial_cov, initial_mean=0.0, drift=0.0):
    """statsmodels has no cross term, so its state also holds the noises (w, v)."""
    n, m = len(system.A), len(system.C)
    size = 2 * n + m
    peer = KalmanSmoother(k_endog=m, k_states=size, k_posdef=n + m, tolerance=0)
    peer.bind(data.y - data.u @ system.D.T)
    peer["design"] = np.hstack([system.C, np.zeros((m, n)), np.eye(m)])
    peer["transition"] = np.vstack([np.hstack([system.A, np.eye(n, n + m)]), np.zeros((n + m, size))])
    peer["selection"], peer["state_cov"] = np.eye(size)[:, n:], system.noise_cov
    peer["state_intercept"] = np.vstack([(data.u @ system.B.T + drift).T, np.zeros((n + m, len(data)))])
    peer.initialize_known(np.pad(initial_mean * np.ones(n), (0, n + m)), block_diag(initial_cov, system.noise_cov))
    return peer


def compute_gain(model):
    return model.frequency_response([0.0])[0].real


def compute_excess(estimator, system, test, start_up=300):
    """The whitened squared distance from the true filter's predictions."""
    true = lg.Kalman(system)
    gap = (estimator.predict(test) - true.predict(test))[start_up:]
    return np.mean(np.sum(gap @ np.linalg.inv(true.model_.innovation_cov) * gap, axis=1))


def compute_efficient_excess(system, steps):
    """d / T, the excess error of an efficient estimator."""
    (m, n), p = system.C.shape, system.B.shape[1]
    return (n * (2 * m + p) + m) / steps


class LastOutput(lg.Estimator):
    """The smallest plugin: its state is the last output seen."""

    saved = ("outputs_",)

    def fit(self, data):
        self.outputs_ = (data[0] if isinstance(data, list) else data).y.shape[1]
        return self

    def online(self):
        return LastOutputTracker(self.outputs_)


class LastOutputTracker(lg.Tracker):
    def __init__(self, outputs):
        self.outputs = outputs
        self.reset()

    def reset(self):
        self.last = np.zeros(self.outputs)

    def observe(self, y):
        innovation = np.nan_to_num(y - self.last)
        self.last = self.last + innovation
        return innovation

    def advance(self, u):
        return self.last
