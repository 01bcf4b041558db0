"""The clock and the inputs that the speed benchmarks share."""

import os
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

DIRECTORY = Path(tempfile.mkdtemp())
SEED = int(os.environ.get("SEED", 0))  # draws other systems


def time_best_call(call, budget=0.25):
    """The best of the calls that fit in the budget."""
    best, deadline = np.inf, time.perf_counter() + budget
    while (start := time.perf_counter()) < deadline:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def time_alternately(subject, peer, peer_time):
    """Both best times. They take turns, so that a slow spell of the machine meets both."""
    subject_time = time_best_call(subject)
    for _ in range(4 if max(subject_time, peer_time) < 3 else 0):
        peer_time, subject_time = min(peer_time, time_best_call(peer)), min(subject_time, time_best_call(subject))
    return subject_time, peer_time


def measure_peak_megabytes(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def make_random_env(states=4, inputs=2, outputs=3, **settings):
    return gym.make(
        "latentgym/RandomLDS-v0", states=states, inputs=inputs, outputs=outputs, system_seed=SEED, **settings
    )


def add_gaps(data, share=0.01):
    return replace(data, y=np.where(np.random.default_rng(SEED).random(data.y.shape) < share, np.nan, data.y))
