"""A Hammerstein plant, whose steady output is the square of its input; and models of it."""

import functools
from unittest import mock

import numpy as np
from scipy.signal import lfilter

import latentgym as lg
from latentgym.nonlinear import search
from latentgym.nonlinear.network import Network

POLE = 0.7
NOISE = 0.01


def simulate_square(seed, steps=800, delay=0):
    rng = np.random.default_rng(seed)
    u = rng.uniform(0, 2, steps // 4).repeat(4)
    y = lfilter([0] * (1 + delay) + [1 - POLE], [1, -POLE], u**2) + NOISE * rng.standard_normal(steps)
    return lg.Trajectory(u, y, dt=0.5, input_names=["valve"], output_names=["flow"])


def fit_quickly(data, **settings):
    with mock.patch.object(search, "MAX_CANDIDATES", 8):
        return lg.NonlinearKalman(**{"order": 2, "hidden": 6} | settings).fit(data)


@functools.cache
def get_square_estimator(delay=0):
    return fit_quickly(simulate_square(0, delay=delay))


def make_random_network(rng, n=3, p=2, m=2, hidden=4):
    shapes = [(n + m, n + p + 1), (hidden, n + p + 1), (n + m, hidden), (n, m)]
    return Network(*(0.25 * rng.standard_normal(shape) for shape in shapes), np.full(n, np.inf), np.ones(p + m))
