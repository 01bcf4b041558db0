"""The error of an adaptive LQG's steady gain, after 5,000 samples at a constant set point on a process plant.

    python benchmarks/adaptive_gain.py [--count 100] [--first-seed 0] [event ...]

The first model is from 1,000 samples. The events begin after 500 samples in the loop.
"""

import argparse
import warnings

import joblib
import numpy as np
import pandas as pd
from commissioning import compute_gains, draw_loop_case
from process_loops import run_loop

import latentgym as lg

ONSET = 500
STEPS = ONSET + 5000
EVENTS = ("none", "gain change", "load steps", "fouling", "fouling and load steps")


def run_event(event, seed):
    rng = np.random.default_rng([seed, 23])
    case, noise_std = draw_loop_case(rng, 1, length=1000)
    has_begun = np.arange(STEPS)[:, None] >= ONSET
    gain, load = np.ones((STEPS, 1)), np.zeros((STEPS, 1))
    if event == "gain change":
        gain = np.where(has_begun, rng.choice([1 / 2, 2, 3]), 1.0)
    if "fouling" in event:
        gain = 1 - 0.22 * np.cumsum(has_begun, axis=0) / has_begun.sum()
    if "load steps" in event:
        load = np.cumsum(has_begun * (rng.random((STEPS, 1)) < 0.002) * rng.normal(0, 0.3, (STEPS, 1)), axis=0)
    first_gain = compute_gains(case).item()
    with warnings.catch_warnings(action="ignore"):
        controller = lg.LQG(lg.AdaptiveKalman().fit(case.data), setpoint=case.y_offset + first_gain)
    y = run_loop(case, controller, STEPS, noise_std * rng.standard_normal((STEPS, 1)), load, gain)[0]
    estimate, true_gain = controller.tracker.to_estimator().compute_dc_gain(), first_gain * gain[-1, 0]
    error = abs(estimate.mean.item() - true_gain)
    return {
        "event": event,
        "gain error (%)": 100 * error / abs(true_gain),
        "within 10% (%)": 100.0 * (error < 0.1 * abs(true_gain)),
        "right sign (%)": 100.0 * (estimate.mean.item() * true_gain > 0),
        "covered (%)": 100.0 * (error < 1.96 * estimate.std.item()),
        "interval (%)": 196 * estimate.std.item() / abs(true_gain),
        "late error / noise": np.sqrt(np.mean((y[-1000:] - first_gain) ** 2)) / noise_std,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", nargs="*", default=EVENTS)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    tasks = (joblib.delayed(run_event)(event, seed) for event in options.events for seed in seeds)
    groups = pd.DataFrame(joblib.Parallel(2)(tasks)).groupby("event", sort=False)
    medians = groups[["gain error (%)", "interval (%)", "late error / noise"]].median()
    print(medians.join(groups.mean().drop(columns=medians.columns)).to_string(float_format="{:.3g}".format))
