"""How often the 95% intervals hold the truth, on a fresh random plant for each record.

    python benchmarks/interval_coverage.py [--count 200] [--first-seed 0]

The width is the robust spread of error / std; 1 is right. The plants have 1 to 4 states and 1 or 2 channels.
"""

import argparse
from dataclasses import replace

import gymnasium as gym
import joblib
import numpy as np

import latentgym as lg

STEPS = 40
CONDITIONS = {
    "open loop, T = 2,000": (2000, False, 0.0),
    "T = 300": (300, False, 0.0),
    "closed loop": (2000, True, 0.0),
    "10% gaps": (2000, False, 0.1),
}


def compute_scores(seed, length, feedback, gap_share):
    """Return the errors of the gain and of the step response, in standard deviations."""
    rng = np.random.default_rng(seed)
    sizes = {"states": int(rng.integers(1, 5)), "inputs": int(rng.integers(1, 3)), "outputs": int(rng.integers(1, 3))}
    env = gym.make("latentgym/RandomLDS-v0", spectral_radius=rng.uniform(0.5, 0.95), system_seed=seed, **sizes)
    data, truth = lg.collect(env, length, seed, feedback=feedback), lg.Kalman(env.unwrapped.system)
    estimator = lg.LearnedKalman().fit(replace(data, y=np.where(rng.random(data.y.shape) < gap_share, np.nan, data.y)))
    gain, step = estimator.compute_dc_gain(), estimator.compute_step_response(STEPS)
    step_errors = (step.mean - truth.compute_step_response(STEPS).mean)[1:]
    with np.errstate(divide="ignore"):
        return ((gain.mean - truth.compute_dc_gain().mean) / gain.std).ravel(), (step_errors / step.std[1:]).ravel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    print("| Record | Gain covered | Step response covered | Spread of error / std |\n|---|--:|--:|--:|")
    for label, condition in CONDITIONS.items():
        seeds = range(options.first_seed, options.first_seed + options.count)
        scores = joblib.Parallel(2)(joblib.delayed(compute_scores)(seed, *condition) for seed in seeds)
        gains, steps = (np.mean([np.mean(np.abs(each[part]) < 1.96) for each in scores]) for part in (0, 1))
        spread = np.median(np.abs(np.concatenate([each[0] for each in scores]))) / 0.6745
        print(f"| {label} | {gains:.1%} | {steps:.1%} | {spread:.2f} |", flush=True)
