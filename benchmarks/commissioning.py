"""What a commissioning engineer would try with the default LQG and MPC, on a fresh process plant for each seed.

    python benchmarks/commissioning.py [--count 200] [--first-seed 0] [load] [switch-on] [limits] [units]

The trials are explained in docs/benchmarks.md.
"""

import argparse
import warnings
from dataclasses import replace

import joblib
import numpy as np
import pandas as pd
from process_loops import run_loop
from process_plants import Case, draw_inputs, draw_plant
from scipy.optimize import Bounds

import latentgym as lg

KINDS = {"LQG": lg.LQG, "MPC": lg.MPC}
LOAD = 0.5  # half of the training amplitude
NOISE_STEPS = 600
UNIT_STEPS = 150


def draw_loop_case(rng, size, length=3000):
    """Return a plant with `size` inputs and outputs, with its log; and the deviation of its sensor noise."""
    time_constant = np.exp(rng.uniform(np.log(4), np.log(60)))
    delays = np.tile(rng.uniform(0, time_constant, size) * (rng.random(size) < 0.7), (size, 1)).round()
    plant = draw_plant(rng, size, size, time_constant, delays, [False] * size)
    u, noise_std = draw_inputs(rng, (), length, size, time_constant), rng.uniform(0.01, 0.05)
    y = plant.simulate(u) + noise_std * rng.standard_normal((length, size))
    u_offset, y_offset = rng.uniform(-100, 300, (2, size))
    return Case((), plant, lg.Trajectory(u + u_offset, y + y_offset), u_offset, y_offset, np.eye(size)), noise_std


def compute_gains(case):
    return case.plant.compute_step_response()[-1]


class SkogestadPI:
    """The SIMC rule (Skogestad, 2003) on the true plant, reduced by his half rule. `slowdown` is τc over θ."""

    def __init__(self, case, slowdown=1.0):
        lags = np.sort(1 / np.abs(np.log(np.roots(case.plant.denominators[0][0]).astype(complex))))[::-1]
        lag, dead_time = lags[0] + lags[1:].sum() / 2, case.plant.delays.item() + 0.5 + lags[1:].sum() / 2
        self.gain = lag / (compute_gains(case).item() * (1 + slowdown) * dead_time)
        self.integral_time = min(lag, 4 * (1 + slowdown) * dead_time)
        self.setpoint, self.integral = case.y_offset, case.u_offset

    def act(self, y):
        proportional = self.gain * (self.setpoint - y)
        action = self.integral + proportional
        self.integral = self.integral + proportional / self.integral_time
        return action


def try_load_step(case, estimator, noise):
    """Return the integrated error and the action's noise, over those of the PI loop."""

    def measure_error(controller):
        return np.abs(run_loop(case, controller, 100 + case.plant.settling_steps, load=loads)[0]).sum()

    def measure_noise(controller):
        return run_loop(case, controller, NOISE_STEPS, noise[:NOISE_STEPS])[1][100:].std()

    loads = LOAD * (np.arange(100 + case.plant.settling_steps)[:, None] >= 20)
    pi_error, pi_noise = measure_error(SkogestadPI(case)), measure_noise(SkogestadPI(case))
    row = {}
    for name, kind in KINDS.items():
        controller = kind(estimator, setpoint=case.y_offset)
        controller.reset(y=case.y_offset, u=case.u_offset)
        error = measure_error(controller)
        controller.reset(y=case.y_offset, u=case.u_offset)
        action_noise = measure_noise(controller)
        row |= {f"{name} error / PI's": error / pi_error, f"{name} noise / PI's": action_noise / pi_noise}
    if action_noise < pi_noise:  # slow the PI loop down to the same noise, which is nearly proportional to its gain
        pi_error = measure_error(SkogestadPI(case, 2 * pi_noise / action_noise - 1))
    return row | {"error / PI's at no more noise": error / pi_error}


def try_switch_on(case, estimator, noise, rng):
    """Return the RMS movement of the true outputs over the noise, away from the training point and under a load."""
    action, load = rng.uniform(-1, 1, (2, len(case.u_offset)))
    row = {}
    for label, is_told in (("from y", False), ("from y and u", True)):
        outputs = compute_gains(case) @ (action + load * is_told)
        rest = replace(case, u_offset=case.u_offset + action, y_offset=case.y_offset + outputs)
        for name, kind in KINDS.items():
            controller = kind(estimator, setpoint=rest.y_offset)
            if is_told:
                controller.reset(y=rest.y_offset + noise[-1], u=rest.u_offset)
            y = run_loop(rest, controller, case.plant.settling_steps // 3, noise[: case.plant.settling_steps // 3])[0]
            row[f"{name} switch-on {label}"] = np.sqrt(np.mean(y**2, axis=0)).max() / noise.std()
    return row


def try_limits(case, estimator, noise):
    """Return the largest late excess over a limit, in noise deviations: under a set point beyond it, and with none."""
    steps = len(noise)
    free_outputs = compute_gains(case)[:, 0]
    limit = Bounds(case.y_offset - 0.6 * np.abs(free_outputs), case.y_offset + 0.6 * np.abs(free_outputs))
    load = np.eye(len(free_outputs))[0]
    trials = {
        "set point past the limit": ({"setpoint": case.y_offset + free_outputs}, 0.0),
        "limits alone": ({"output_weight": 0.1}, load),
    }
    row = {}
    for label, (settings, load) in trials.items():
        action_limit = Bounds(case.u_offset - 3, case.u_offset + 3)
        controller = lg.MPC(estimator, action_limit=action_limit, output_limit=limit, **settings)
        y, u = (each[-steps // 4 :] for each in run_loop(case, controller, steps, noise, load))
        row[label] = (np.abs(y) - 0.6 * np.abs(free_outputs)).max() / noise.std()
        row[f"{label}: action noise"] = u.std(axis=0).max()
    return row


def try_units(case, estimator, noise, rng):
    """Return the largest difference between the outputs of the same loop, learned and run in other units."""
    size = len(case.u_offset)
    u_unit, y_unit = 10 ** rng.uniform(-6, 6, (2, size))
    scaled_estimator = lg.LearnedKalman().fit(lg.Trajectory(case.data.u * u_unit, case.data.y * y_unit))
    target = compute_gains(case)[:, 0]

    class Rescaled:
        def __init__(self, kind, source, u_unit, y_unit):
            settings = {"output_weight": y_unit**-2, "input_weight": u_unit**-2}
            settings["action_limit"] = Bounds((case.u_offset - 2) * u_unit, (case.u_offset + 2) * u_unit)
            if kind is lg.MPC:
                limits = [(case.y_offset + sign * 0.6 * np.abs(target)) * y_unit for sign in (-1, 1)]
                settings |= {"output_limit": Bounds(*limits), "rate_limit": 0.5 * u_unit}
            self.controller = kind(source, setpoint=(case.y_offset + target) * y_unit, **settings)
            self.u_unit, self.y_unit = u_unit, y_unit

        def act(self, y):
            return self.controller.act(y * self.y_unit) / self.u_unit

    row = {}
    for name, kind in KINDS.items():
        loops = Rescaled(kind, estimator, *np.ones((2, size))), Rescaled(kind, scaled_estimator, u_unit, y_unit)
        first, second = (run_loop(case, each, UNIT_STEPS, noise[:UNIT_STEPS])[0] for each in loops)
        row[f"{name} units"] = np.abs(first - second).max() / noise.std()
    return row


def run_trials(seed, trials):
    """The load trial has a single loop. The others have two coupled ones on a third of the seeds."""
    row = {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in {1, 1 + (seed % 3 == 0)}:
            rng = np.random.default_rng([seed, size])
            case, noise_std = draw_loop_case(rng, size)
            noise = noise_std * rng.standard_normal((NOISE_STEPS + 2 * case.plant.settling_steps, size))
            estimator = lg.LearnedKalman().fit(case.data)
            if size == 1 and "load" in trials:
                row |= try_load_step(case, estimator, noise)
            if size == 1 + (seed % 3 == 0):
                row |= try_switch_on(case, estimator, noise, rng) if "switch-on" in trials else {}
                row |= try_limits(case, estimator, noise) if "limits" in trials else {}
                row |= try_units(case, estimator, noise, rng) if "units" in trials else {}
    return row | {"warned": float(bool(caught))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=["load", "switch-on", "limits", "units"])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    rows = joblib.Parallel(2)(joblib.delayed(run_trials)(seed, options.trials) for seed in seeds)
    runs = pd.DataFrame(rows, index=seeds)
    summary = {"median": runs.median(), "90%": runs.quantile(0.9), "worst": runs.max(), "its seed": runs.idxmax()}
    summary |= {"over 1": (runs > 1).sum(), "over 3": (runs > 3).sum()}
    print(pd.DataFrame(summary).to_string(float_format="{:.3g}".format))
    print(f"{runs['warned'].sum():.0f} seeds had a warning:", runs.index[runs["warned"] > 0].tolist())
