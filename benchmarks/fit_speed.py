"""Fit times beside SLICOT's `moen4`, which gets the true order and its best block size.

    python benchmarks/fit_speed.py [--seeds 7] [--first-seed 0]

The best block size is the one with the least excess error; the fastest, order + 1, is shown beside it. Each time is
the best of a few warm calls, and each figure the median over random systems.
"""

import argparse
import timeit

import gymnasium as gym
import numpy as np
import pandas as pd
import slicot

import latentgym as lg
from latentgym.evaluation.metrics import compute_excess_error

SIZES = (
    (1, 1, 1, 200),
    (4, 2, 3, 1000),
    (4, 2, 3, 10_000),
    (10, 4, 5, 10_000),
    (4, 2, 3, 100_000),
    (4, 2, 3, 1_000_000),
)


def measure_system(n, p, m, steps, seed):
    env = gym.make("latentgym/RandomLDS-v0", states=n, inputs=p, outputs=m, system_seed=seed)
    rollout, test, true = (
        lg.collect(env, steps, seed),
        lg.collect(env, 2300, seed + 10**6),
        lg.Kalman(env.unwrapped.system),
    )
    data, repeats = lg.Trajectory(rollout.u, rollout.y), 7 if steps < 100_000 else 2  # a log: D = 0 is not known

    def compute_excess(model):
        error = compute_excess_error(model.predict(test)[300:], true.predict(test)[300:], true.model_.innovation_cov)
        return np.nan_to_num(error * steps / (n * (2 * m + p) + m), nan=np.inf)

    row = {"n, p, m, T": f"{n}, {p}, {m}, {steps:,}"}
    if slicot.is_available():
        with np.errstate(all="ignore"):
            fits = slicot.run_moen4(data, n, sorted({n + 1, n + 3, 2 * n + 2, 2 * n + 6}), repeats).values()
            excess, seconds = min((compute_excess(model), seconds) for model, seconds in fits)
        row |= {"moen4 ms": 1e3 * seconds, "fastest ms": 1e3 * min(fit[1] for fit in fits), "moen4 excess": excess}
    estimators = {"LK": lg.LearnedKalman(), "Ho(n, 10)": lg.HoKalman(n, 10), "AR(10, 5, n)": lg.TwoLayerAR(10, 5, n)}
    for label, estimator in estimators.items():
        row[f"{label} excess"] = compute_excess(estimator.fit(data))
        row[f"{label} ms"] = 1e3 * min(timeit.repeat(lambda each=estimator: each.fit(data), number=1, repeat=repeats))
        if "moen4 ms" in row:
            row[f"{label} ratio"] = row["moen4 ms"] / row[f"{label} ms"]
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=7)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    runs = pd.DataFrame(
        measure_system(*size, seed) for size in SIZES for seed in (seeds if size[3] < 10**6 else seeds[:3])
    )
    print(runs.groupby("n, p, m, T", sort=False).median().T.to_string(float_format="{:.3g}".format))
    if not slicot.is_available():
        print(slicot.ABSENT)
