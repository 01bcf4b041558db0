"""How well `AdaptiveKalman` learns, detects a change and controls, and how long its steps take.

    python benchmarks/online.py [--seeds 10] [--first-seed 0] [part ...]

Each figure is the median over the seeds, then the worst. Each seed of "random" is another system.
"""

import argparse
import time
import warnings
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pandas as pd
from process_logs import compute_step_error
from process_plants import KINDS, STEP_TESTS, draw_case

import latentgym as lg
from latentgym.evaluation.metrics import count_parameters, whiten_errors
from latentgym.rollout.excitation import compute_excitation_scale

FIRST_STEPS, STEPS, CHANGE_STEP = 500, 20_000, 10_000


def make_env(name, seed, **settings):
    if name == "random":
        return gym.make("latentgym/RandomLDS-v0", system_seed=seed, **settings).unwrapped
    return gym.make(f"latentgym/{name}-v0", **settings).unwrapped


def time_steps(step, *signals):
    times = []
    for rows in zip(*signals, strict=True):
        start = time.perf_counter()
        step(*rows)
        times.append(time.perf_counter() - start)
    return {"mean step (µs)": 1e6 * np.mean(times), "longest step (ms)": 1e3 * np.max(times)}


def measure_prediction(seed):
    """The estimator replays no training sample; the first 20 steps, in which it finds the state, are not scored."""
    for name in ("random", "umv"):
        env = make_env(name, seed)
        true, data = lg.Kalman(env.system), lg.collect(env, STEPS, seed)
        estimator, rest, optimal = lg.AdaptiveKalman().fit(data[:FIRST_STEPS]), data[FIRST_STEPS:], true.predict(data)

        def compute_squares(errors, true=true):
            return np.sum(whiten_errors(errors, true.model_.innovation_cov) ** 2, axis=1)

        refitted, start = 0.0, FIRST_STEPS
        while start < STEPS:
            stop = min(int(1.15 * start), STEPS)
            predictions = lg.LearnedKalman().fit(data[:start]).predict(data[:stop])
            refitted, start = refitted + compute_squares(predictions - optimal[:stop])[start:].sum(), stop
        unit = count_parameters(true.model_) * np.log(STEPS / FIRST_STEPS)
        regret = compute_squares(estimator.predict(rest) - optimal[FIRST_STEPS:])[20:].sum()
        # The same outputs from twice the input: the gain has halved.
        changed = replace(data, u=data.u * np.where(np.arange(STEPS) < CHANGE_STEP, 1, 2)[:, None])[FIRST_STEPS:]
        window = np.s_[CHANGE_STEP + 1000 : CHANGE_STEP + 2000]
        errors = np.pad(changed.y - estimator.predict(changed), ((FIRST_STEPS, 0), (0, 0)))[window]
        alarms = estimator.detect_changes(changed).alarms
        yield name, {
            "regret / d ln(T/500)": regret / unit,
            "the same, refitting": refitted / unit,
            "error 1,000 after the change / true": np.sum(errors**2) / np.sum((data.y - optimal)[window] ** 2),
            "samples to the alarm": next((each.sample for each in alarms), np.inf) + FIRST_STEPS - CHANGE_STEP,
        } | time_steps(estimator.online().step, rest.u, rest.y)  # fmt: skip


def measure_false_alarms(seed):
    for name, noise in (("random", "gaussian"), ("umv", "gaussian"), ("random", "student-t")):
        env = make_env(name, seed, noise=noise)
        train, run = lg.collect(env, 10_000, seed), lg.collect(env, 100_000, seed + 10**6)
        estimators = {
            "AdaptiveKalman": lg.AdaptiveKalman().fit(train[:FIRST_STEPS]),
            "LearnedKalman, T = 10,000": lg.LearnedKalman().fit(train),
            "Kalman": lg.Kalman(env.system),
        }
        yield (
            f"{name}, {noise}",
            {f"alarms: {key}": len(each.detect_changes(run).alarms) for key, each in estimators.items()},
        )


def measure_control(seed):
    for name, first_steps, is_scaled in (
        ("random", 500, False),
        ("umv", 500, False),
        ("ac6", 2000, True),
        ("ac6", 2000, False),
    ):
        env = make_env(name, seed)
        train = lg.collect(
            env,
            first_steps,
            seed,
            feedback=name == "ac6",
            scale=compute_excitation_scale(env.system) if is_scaled else 1,
        )
        with warnings.catch_warnings(action="ignore"):
            adaptive = lg.LQG(lg.AdaptiveKalman().fit(train), from_zero=True)
        try:
            runs = [
                lg.collect(env, STEPS - first_steps, seed + 10**6, excitation=None, policy=controller)
                for controller in (adaptive, lg.LQG(lg.Kalman(env.system)))
            ]
        except lg.DivergedError:
            row = {"final cost / true": np.inf}
        else:
            costs = [np.sum(run.y[-2000:] ** 2) + np.sum(run.u[-2000:] ** 2) for run in runs]
            row = {
                "final cost / true": costs[0] / costs[1],
                "peak output / true": abs(runs[0].y).max() / abs(runs[1].y).max(),
            }
        yield name + ", scaled excitation" * is_scaled, row


def measure_process_logs(seed):
    """The first 40% of a log is fitted. Errors are those of the step response, in percent, and of the last 30%."""
    for kind in KINDS:
        if kind in STEP_TESTS:  # too short to go on learning
            continue
        case = draw_case(kind, seed)
        first, data = int(0.4 * len(case.data)), case.data
        estimator = lg.AdaptiveKalman().fit(data[:first])
        tracker = estimator.online()
        row = time_steps(tracker.step, data.u[first:], data.y[first:])
        for label, model in (("first", estimator.model_), ("last", tracker.model)):
            row[f"{label} step error"] = 100 * compute_step_error(
                case, model.impulse_response(case.plant.settling_steps)
            )
        errors = [
            np.nanmedian(abs(data.y[first:] - each.predict(data[first:]))[len(data) * 3 // 10 :])
            for each in (estimator, estimator.model_)
        ]
        yield kind, row | {"error / frozen": errors[0] / max(errors[1], 1e-9), "alarms": len(tracker.alarms)}


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_prediction, measure_false_alarms, measure_control, measure_process_logs)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        runs = pd.DataFrame({"case": case} | row for seed in seeds for case, row in PARTS[part](seed))
        table = runs.groupby("case", sort=False).agg(lambda values: f"{values.median():.4g}; {values.max():.4g}")
        print(table.to_string() if part == "process_logs" else table.T.to_string(), end="\n\n", flush=True)
