"""Excess prediction error beside the peers, in units of the statistical limit d / T.

python benchmarks/accuracy.py [--seeds 20] [--first-seed 1000] [--no-peers]
"""

import argparse

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
from peers import PEERS

import latentgym as lg
from latentgym.evaluation.metrics import compute_excess_error

START_UP, SCORED = 300, 2000
SUITE = {  # env id, settings, feedback, training steps
    "random, stable": ("RandomLDS", {"spectral_radius": 0.9}, False, 5000),
    "random, marginal": ("RandomLDS", {}, False, 10_000),
    "random, unstable": ("RandomLDS", {"spectral_radius": 1.1}, True, 5000),
    "umv": ("umv", {"noise_cov": 0.05}, False, 10_000),
    "ac6": ("ac6", {"noise_cov": 0.05}, False, 10_000),
}
BUILT_IN = {
    name: lambda data, order, name=name: getattr(lg, name)().fit(data)
    for name in ("LearnedKalman", "HoKalman", "TwoLayerAR")
}


def trial(case, seed, methods):
    env_id, settings, feedback, steps = SUITE[case]
    env = gym.make(f"latentgym/{env_id}-v0", **settings | ({"system_seed": seed} if env_id == "RandomLDS" else {}))
    train, test = (
        lg.collect(env, steps, seed, feedback=feedback),
        lg.collect(env, START_UP + SCORED, 10**6 + seed, feedback=feedback),
    )
    true = lg.Kalman(env.unwrapped.system).model_
    n, (m, p), optimal = true.order, true.D.shape, true.predict(test)[START_UP:]
    row = {"case": case}
    for name, fit in methods.items():
        try:
            with np.errstate(all="ignore"):
                error = compute_excess_error(fit(train, n).predict(test)[START_UP:], optimal, true.innovation_cov)
        except ValueError, np.linalg.LinAlgError:
            error = np.inf
        row[name] = np.nan_to_num(error * steps / (n * (2 * m + p) + m), nan=np.inf, posinf=np.inf)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    methods, seeds = (
        BUILT_IN if options.no_peers else BUILT_IN | PEERS,
        range(options.first_seed, options.first_seed + options.seeds),
    )
    runs = pd.DataFrame(
        joblib.Parallel(2)(joblib.delayed(trial)(case, seed, methods) for case in SUITE for seed in seeds)
    )
    table = runs.groupby("case", sort=False).median().T
    table["geometric mean"] = np.exp(np.log(table).mean(axis=1))
    table.loc["LearnedKalman, worst seed"] = runs.groupby("case")["LearnedKalman"].max()
    print(table.to_string(float_format="{:.3g}".format, na_rep=""))
