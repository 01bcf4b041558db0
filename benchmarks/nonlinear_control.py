"""Learns a nonlinear plant from 5,000 random steps, and controls it with the default MPC.

python benchmarks/nonlinear_control.py [--seeds 5] [--first-seed 0] [pendulum] [valve]
"""

import argparse
import time
import warnings

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
from scipy.optimize import Bounds

import latentgym as lg

EPISODE_COUNT = 20
VALVE_SETPOINTS = (0.08, 0.2, 0.5, 0.85, 0.12)
VALVE_HOLD = 200  # samples at each set point
VALVE_NOISE = 0.002


def run_pendulum(seed):
    """Swing Pendulum up from its angle alone, and time a step of the filter and of the controller."""
    env = lg.HideObservations(gym.make("Pendulum-v1"), indices=[2])
    runs = lg.collect_episodes(env, 25, seed)
    start = time.process_time()
    estimator = lg.NonlinearKalman(seed=seed).fit(runs)
    fit_seconds = time.process_time() - start
    controller = lg.MPC(estimator, setpoint=[1, 0], action_limit=2)
    controller.act(runs[0].y[0])  # compiles
    total = 0.0
    start = time.process_time()
    for episode in range(EPISODE_COUNT):
        y, _ = env.reset(seed=1000 * (seed + 1) + episode)
        controller.reset()
        for _ in range(200):
            y, reward, *_ = env.step(controller.act(y))
            total += reward
    step_seconds = (time.process_time() - start) / (200 * EPISODE_COUNT)
    tracker = estimator.online()
    start = time.process_time()
    for run in runs:
        for u, y in zip(run.u, run.y, strict=True):
            tracker.step(u, y)
    filter_seconds = (time.process_time() - start) / 5000
    return {
        "mean return": total / EPISODE_COUNT,
        "fit (s)": fit_seconds,
        "MPC step (ms)": 1e3 * step_seconds,
        "filter step (µs)": 1e6 * filter_seconds,
    }


class Valve:
    """An equal-percentage valve of rangeability 50 behind an actuator's lag, and then a process lag."""

    def __init__(self, rng):
        self.rng = rng
        self.poles = np.exp(-1 / rng.uniform([1, 5], [3, 15]))
        self.position = 0.5
        self.flow = 50**-0.5

    def measure(self):
        return self.flow + VALVE_NOISE * self.rng.standard_normal()

    def step(self, u):
        self.flow += (1 - self.poles[1]) * (50 ** (self.position - 1) - self.flow)
        self.position += (1 - self.poles[0]) * (u - self.position)


def run_valve(seed):
    """Return the largest late offset and peak-to-peak swing over the set points, in percent of each."""
    rng = np.random.default_rng(seed)
    valve = Valve(rng)
    u = rng.uniform(0, 1, 250).repeat(20)
    y = np.empty(len(u))
    for t in range(len(u)):
        y[t] = valve.measure()
        valve.step(u[t])
    row = {}
    for name, estimator in (("nonlinear", lg.NonlinearKalman(seed=seed)), ("linear", lg.LearnedKalman())):
        with warnings.catch_warnings(action="ignore"):
            controller = lg.MPC(estimator.fit(lg.Trajectory(u, y)), setpoint=0.1, action_limit=Bounds(0, 1))
        errors = np.empty((len(VALVE_SETPOINTS), VALVE_HOLD))
        for index, setpoint in enumerate(VALVE_SETPOINTS):
            controller.setpoint = setpoint
            for t in range(VALVE_HOLD):
                valve.step(controller.act([valve.measure()]).item())
                errors[index, t] = 100 * (valve.flow / setpoint - 1)
        late = errors[:, VALVE_HOLD // 2 :]
        row[f"{name} offset (%)"] = np.abs(late.mean(axis=1)).max()
        row[f"{name} swing (%)"] = np.ptp(late, axis=1).max()
    return row


if __name__ == "__main__":
    trials = {"pendulum": run_pendulum, "valve": run_valve}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(trials))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name in options.trials:
        table = pd.DataFrame(joblib.Parallel(2)(joblib.delayed(trials[name])(seed) for seed in seeds), index=seeds)
        print(name, table.to_string(float_format="{:.3g}".format), sep="\n")
