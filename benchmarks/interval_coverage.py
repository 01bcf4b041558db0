"""How often the 95% intervals hold the truth, and how often the verdict misleads, on a fresh plant for each record.

    python benchmarks/interval_coverage.py [--count 100] [--first-seed 0] [kind ...]

The columns are explained in docs/benchmarks.md.
"""

import argparse
from dataclasses import replace

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
from process_logs import TOLERANCE
from process_plants import KINDS, draw_case

import latentgym as lg

STEPS = 40
RANDOM_KINDS = {  # the length, whether there is feedback, and the share of missing outputs
    "random, T = 2,000": (2000, False, 0.0),
    "random, T = 300": (300, False, 0.0),
    "random, closed loop": (2000, True, 0.0),
    "random, 10% gaps": (2000, False, 0.1),
}
# One has no error, and the other no determinable gains.
PROCESS_KINDS = [kind for kind in KINDS if kind not in ("noise-free feedthrough", "collinear inputs")]


def draw_random_case(kind, seed):
    """Return a record of a random system with 1 to 4 states, its gains and its step response."""
    length, feedback, gap_share = RANDOM_KINDS[kind]
    rng = np.random.default_rng(seed)
    sizes = {"states": int(rng.integers(1, 5)), "inputs": int(rng.integers(1, 3)), "outputs": int(rng.integers(1, 3))}
    env = gym.make("latentgym/RandomLDS-v0", spectral_radius=rng.uniform(0.5, 0.95), system_seed=seed, **sizes)
    data, truth = lg.collect(env, length, seed, feedback=feedback), lg.Kalman(env.unwrapped.system)
    data = replace(data, y=np.where(rng.random(data.y.shape) < gap_share, np.nan, data.y))
    return data, truth.compute_dc_gain().mean, truth.compute_step_response(STEPS).mean


def draw_process_case(kind, seed):
    case = draw_case(kind, seed)
    rows = zip(case.plant.numerators, case.plant.denominators, strict=True)
    gains = np.array([[b.sum() / a.sum() for b, a in zip(*row, strict=True)] for row in rows])
    return case.data, gains, case.plant.compute_step_response()


def score_case(kind, seed):
    data, true_gain, true_step = (draw_random_case if kind in RANDOM_KINDS else draw_process_case)(kind, seed)
    estimator = lg.LearnedKalman().fit(data)
    gain, step = estimator.compute_dc_gain(), estimator.compute_step_response(len(true_step))
    sizes = np.abs(true_step).max(axis=0)
    errors = np.abs(step.mean - true_step)
    is_covered = errors <= 1.96 * step.std
    is_trusted = estimator.compute_verdict().is_trusted
    return {
        "kind": kind,
        "gain": 100 * np.mean((np.abs(gain.mean - true_gain) <= 1.96 * gain.std) & ~gain.is_slope),
        # Until the response begins, there is nothing to cover.
        "step": 100 * np.mean(is_covered[true_step != 0]),
        "width": 100 * np.median(1.96 * gain.std / sizes),
        "trusted": 100.0 * is_trusted,
        "misleading": 100.0 * (is_trusted and (~is_covered & (errors > TOLERANCE * sizes)).any()),
    }


def summarize(runs):
    return runs.drop(columns="kind").mean().to_dict() | {"width": runs["width"].median()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=[*PROCESS_KINDS, *RANDOM_KINDS])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    tasks = (joblib.delayed(score_case)(kind, seed) for kind in options.kinds for seed in seeds)
    runs = pd.DataFrame(joblib.Parallel(2)(tasks))
    rows = {kind: summarize(group) for kind, group in runs.groupby("kind", sort=False)}
    rows["all process logs"] = summarize(runs[runs["kind"].isin(PROCESS_KINDS)])
    print(pd.DataFrame(rows).T.to_string(float_format="{:.2f}".format))
    print("\nMisleading:", runs.assign(seed=np.tile(seeds, len(options.kinds))).query("misleading > 0"), sep="\n")
