"""Fits, beside the Python libraries. `fit_speed.py` has SLICOT."""

from functools import partial

import numpy as np
import torch
from peers import nfoursid, sippy
from timing import SEED, add_gaps, make_random_env

import latentgym as lg
from latentgym.paper.protocol import stack_lagged_signals


def make_peer_fits(data, order, names=("N4SID", "MOESP", "CVA", "nfoursid")):
    peers = {name: lambda name=name: sippy(name, data, order) for name in names if name != "nfoursid"}
    return peers | ({"nfoursid": lambda: nfoursid(data, order)} if "nfoursid" in names and len(data) <= 10_000 else {})


def time_fits():
    for n, p, m, steps in (
        (1, 1, 1, 200),
        (4, 2, 3, 1000),
        (4, 2, 3, 100_000),
        (10, 4, 5, 10_000),
        (50, 15, 15, 10_000),
    ):
        data = lg.collect(make_random_env(n, p, m, spectral_radius=0.95), steps, SEED)
        peers = make_peer_fits(data, n)
        for subject in (lg.LearnedKalman(), lg.HoKalman(), lg.TwoLayerAR(), lg.AdaptiveKalman()):
            yield f"{subject!r}, n={n}, {p + m} channels, T={steps:,}", partial(subject.fit, data), peers


def time_broken_records():
    """No peer takes many runs or gaps, so they get the same number of samples, unbroken."""
    env = make_random_env(spectral_radius=0.95, max_episode_steps=30)
    runs, whole = lg.collect_episodes(env, 1000), lg.collect(env, 30_000)
    incomplete = add_gaps(whole)
    peers = make_peer_fits(whole, 4)
    yield "LearnedKalman, 1,000 runs of 30", lambda: lg.LearnedKalman().fit(runs), peers
    yield "LearnedKalman, T=30,000, 1% gaps", lambda: lg.LearnedKalman().fit(incomplete), peers
    late = lg.Trajectory(np.roll(whole.u, -300, axis=0), whole.y)[:-300]
    yield "LearnedKalman, T=30,000, dead time 300", lambda: lg.LearnedKalman().fit(late), peers


def time_adam():
    data, epochs = lg.collect(make_random_env(), 10_000), 10
    z = torch.tensor(stack_lagged_signals(data.u, data.y, 10)[:-4], dtype=torch.float32)
    future = torch.tensor(np.hstack([data.y[10 + ahead :][: len(z)] for ahead in range(5)]), dtype=torch.float32)

    def train_plainly():
        network = torch.nn.Sequential(torch.nn.Linear(50, 4, bias=False), torch.nn.Linear(4, 15, bias=False))
        optimiser = torch.optim.Adam(network.parameters(), lr=0.05, weight_decay=1e-3)
        schedule = torch.optim.lr_scheduler.StepLR(optimiser, 2, 0.9)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(z, future), batch_size=64, shuffle=True)
        for _ in range(epochs):
            for inputs, targets in loader:
                optimiser.zero_grad()
                torch.nn.functional.mse_loss(network(inputs), targets, reduction="sum").backward()
                optimiser.step()
            schedule.step()

    yield (
        "Adam, 10 epochs",
        lambda: lg.TwoLayerAR(10, 5, 4, solver="adam", intercept=False, epochs=epochs).fit(data),
        {"DataLoader loop": train_plainly},
    )
