"""Random process plants and their logs, simulated with SciPy alone."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyadd
from scipy.signal import lfilter

import latentgym as lg

KINDS = (
    "plain", "dead time", "ramp drift", "random walk", "load steps", "periodic interference", "quantised sensor",
    "pulse test", "step edges", "outage", "spikes", "input on change", "slow sensors", "collinear inputs",
    "feedback on one input", "same-sample feedback", "noise-free feedthrough", "combined",
    "dead time per pair", "early step", "set-point step", "soft sensor", "step per run", "slow disturbance",
)  # fmt: skip
STEP_TESTS = ("early step", "set-point step", "step per run")
COMBINABLE = (
    ("dead time", "step edges"),
    ("ramp drift", "random walk", "load steps", "periodic interference"),
    ("outage", "spikes", "input on change", "quantised sensor"),
)


@dataclass(frozen=True)
class Plant:
    """Each output is a sum of one first- or second-order response to each input."""

    numerators: list  # [output][input], in powers of 1/z, dead time and feedthrough included
    denominators: list
    delays: np.ndarray  # (m, p), in samples
    settling_steps: int

    def simulate(self, u):
        rows = zip(self.numerators, self.denominators, strict=True)
        return np.column_stack([sum(map(lfilter, b, a, u.T, strict=True)) for b, a in rows])

    def compute_step_response(self):
        """(settling_steps, m, p)."""
        return np.stack(
            [self.simulate(np.tile(unit, (self.settling_steps, 1))) for unit in np.eye(self.delays.shape[1])], 2
        )


@dataclass(frozen=True)
class Case:
    features: tuple
    plant: Plant
    data: lg.Trajectory | list[lg.Trajectory]
    u_offset: np.ndarray
    y_offset: np.ndarray
    excited: np.ndarray  # (p, k): the input directions whose step response the data determine


def draw_plant(rng, p, m, time_constant, delays, has_feedthrough):
    numerators, denominators = [[] for _ in range(m)], [[] for _ in range(m)]
    for output, channel in np.ndindex(m, p):
        tau, shape = time_constant * rng.uniform(0.5, 1.5), rng.random()
        poles = [np.exp(-1 / tau)]
        if shape > 0.8:
            damping = rng.uniform(0.3, 0.9)
            poles = np.exp((-damping + np.array([1j, -1j]) * np.sqrt(1 - damping**2)) * 1.5 / tau)
        elif shape > 0.55:
            poles.append(np.exp(-1 / (tau * rng.uniform(0.1, 0.5))))
        a, gain = np.poly(poles).real, rng.choice([-1, 1]) * rng.uniform(0.5, 2)
        b = np.pad([gain * a.sum()], (1, len(a) - 2)) + has_feedthrough[channel] * gain * rng.uniform(0.3, 0.8) * a
        whole, fraction = divmod(delays[output, channel], 1)
        b = np.convolve(b, [1 - fraction, fraction]) if fraction else b
        numerators[output].append(np.pad(b, (int(whole), 0)))
        denominators[output].append(a)
    return Plant(numerators, denominators, delays, int(delays.max() + 15 * time_constant))


def draw_inputs(rng, features, length, p, time_constant):
    times, hold = np.arange(length), max(int(time_constant * rng.uniform(0.5, 2)), 2)
    if "pulse test" in features:
        periods = (time_constant * rng.uniform(3, 4) * np.array([1, 1.27, 1.61])[:p]).astype(int)
        return 1.0 * (
            (times[:, None] + periods // 2) % periods < rng.integers(2, 6) + time_constant // 10
        ) + 1e-3 * rng.standard_normal((length, p))
    if "step edges" in features or "quantised sensor" in features:
        half_periods = (time_constant * rng.uniform(4, 8) * np.array([1, 1.37, 1.83])[:p]).astype(int)
        return 1.0 * (times[:, None] // half_periods % 2)
    if "same-sample feedback" in features or "feedback on one input" in features:
        return rng.standard_normal((length, p))
    u = np.repeat(rng.choice([-1.0, 1.0], (length // hold + 1, p)), hold, axis=0)[:length]
    if "collinear inputs" in features:
        in_pounds = np.round(2.20462 * (u[:, 0] + 0.1 * rng.standard_normal(length)), 3)
        u[:, 0] = np.round(in_pounds / 2.20462, 3)
        u[:, 1] = in_pounds if rng.random() < 0.5 else 2.20462 * u[:, 0] + 1e-6 * rng.standard_normal(length)
    return u


def draw_disturbance(rng, features, length, m):
    times, disturbance = np.arange(length)[:, None], np.zeros((length, m))
    if "ramp drift" in features:
        disturbance += times / length * rng.choice([-1, 1], m) * rng.uniform(0.1, 2, m)
    if "random walk" in features:
        disturbance += np.cumsum(rng.standard_normal((length, m)), axis=0) * rng.uniform(0.002, 0.015)
    if "slow disturbance" in features:
        pole = np.exp(-1 / np.exp(rng.uniform(np.log(20), np.log(300))))
        slow_noise = lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.standard_normal((2 * length, m)), axis=0)
        disturbance += slow_noise[length:] * rng.uniform(0.05, 0.5, m)
    if "load steps" in features:
        disturbance += np.cumsum((rng.random((length, m)) < 0.003) * rng.normal(0, 0.5, (length, m)), axis=0)
    if "periodic interference" in features:
        disturbance += rng.uniform(0.1, 0.5, m) * np.sin(2 * np.pi * times / rng.uniform(6, 400) + rng.uniform(0, 6, m))
    return disturbance


def close_loop(plant, reference, noise, lag, gain):
    """The first input is `reference` less `gain` times the first output, `lag` samples earlier."""
    b, a, u = plant.numerators[0][0], plant.denominators[0][0], reference.copy()
    open_loop = plant.simulate(reference)[:, 0] + noise[:, 0]
    size = lag + max(len(a), len(b))
    characteristic = np.pad(a, (0, size - len(a))) + gain * np.pad(b, (lag, size - lag - len(b)))
    u[:, 0] -= gain * lfilter(np.pad(a, (lag, 0)), characteristic, open_loop)
    return u


def draw_step_test(rng, kind):
    """One step from rest: of the input near the start of the log, or of a PI loop's set point under slow noise."""
    time_constant, delay = np.exp(rng.uniform(np.log(8), np.log(40))), rng.integers(7)
    plant = draw_plant(rng, 1, 1, time_constant, np.array([[delay]]), [False])
    noise_level = rng.uniform(0.005, 0.02)
    if kind == "early step":
        length = int(time_constant * rng.uniform(15, 25))
        u = 1.0 * (np.arange(length) >= rng.integers(4, 15))
        noise = noise_level * rng.standard_normal(length)
    else:
        length = int(rng.uniform(1000, 2000))
        setpoint = 1.0 * (np.arange(length) >= length * rng.uniform(0.1, 0.6))
        slow_noise = lfilter([np.sqrt(1 - 0.98**2)], [1, -0.98], rng.standard_normal(length))
        noise = noise_level * (slow_noise + rng.standard_normal(length)) / np.sqrt(2)
        gain = rng.uniform(0.3, 0.6) / plant.compute_step_response()[-1, 0, 0]
        law = gain * np.array([1 + 1 / time_constant, -1])  # over 1 - 1/z
        b, a = plant.numerators[0][0], plant.denominators[0][0]
        characteristic = polyadd(np.convolve(a, [1, -1]), np.convolve(b, law))
        u = lfilter(np.convolve(a, law), characteristic, setpoint - noise)
    u_offset, y_offset = rng.choice([0, 1], (2, 1)) * rng.uniform(-100, 300, (2, 1))
    data = lg.Trajectory(u + u_offset, plant.simulate(u[:, None])[:, 0] + noise + y_offset)
    return Case((kind,), plant, data, u_offset, y_offset, np.eye(1))


def draw_step_runs(rng):
    """A short run for each of two inputs, in which that input is stepped from rest."""
    time_constant = np.exp(rng.uniform(np.log(8), np.log(40)))
    plant = draw_plant(rng, 2, 2, time_constant, rng.uniform(0, time_constant, (2, 2)), [False, False])
    length, noise_level = int(time_constant * rng.uniform(10, 25)), rng.uniform(0.01, 0.05)
    u_offset, y_offset = rng.choice([0, 1], (2, 1)) * rng.uniform(-100, 300, (2, 2))
    runs = []
    for direction in np.eye(2):
        u = np.outer(np.arange(length) >= rng.integers(5, 40), direction)
        y = plant.simulate(u) + noise_level * rng.standard_normal((length, 2))
        runs.append(lg.Trajectory(u + u_offset, y + y_offset))
    return Case(("step per run",), plant, runs, u_offset, y_offset, np.eye(2))


def draw_case(kind, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    if kind in ("early step", "set-point step"):
        return draw_step_test(rng, kind)
    if kind == "step per run":
        return draw_step_runs(rng)
    features = tuple(str(rng.choice(group)) for group in COMBINABLE) if kind == "combined" else (kind,)
    p, m = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2])
    p = max(p, 2) if kind in ("collinear inputs", "feedback on one input", "dead time per pair") else p
    m = 2 if kind in ("dead time per pair", "soft sensor") else m
    time_constant = np.exp(rng.uniform(np.log(4), np.log(10 if "feedback" in kind else 60)))
    length, noise_level = int(rng.uniform(2000, 5000)), rng.uniform(0.01, 0.05)
    noise_level = {"pulse test": 0.1 * noise_level, "same-sample feedback": 0.3, "noise-free feedthrough": 0}.get(
        kind, noise_level
    )
    delays, has_feedthrough = np.zeros(p, dtype=int), np.full(p, "step edges" in features or "feedthrough" in kind)
    if "dead time" in features:
        delays = np.exp(rng.uniform(np.log(3), np.log(300), p)).astype(int) * (rng.random(p) < [1, 0.7, 0.7][:p])
    has_feedthrough[1:] |= kind == "feedback on one input"
    delays = rng.uniform(0, 60, (m, p)) if kind == "dead time per pair" else np.tile(delays, (m, 1))
    plant = draw_plant(rng, p, m, time_constant, delays, has_feedthrough)

    u = draw_inputs(rng, features, length, p, time_constant)
    noise = noise_level * rng.standard_normal((length, m)) + draw_disturbance(rng, features, length, m)
    if "feedback" in kind:
        gain = rng.uniform(0.2, 0.6) / plant.compute_step_response()[-1, 0, 0]
        u = close_loop(plant, u, noise, int(kind == "feedback on one input"), gain)
    y = plant.simulate(u) + noise
    if "quantised sensor" in features:
        step = rng.uniform(0.03, 0.1)
        y = np.round((y - noise * 0.8 * (kind != "combined")) / step) * step
    u_offset, y_offset = (rng.choice([0, 1]) * rng.uniform(-100, 300, size) for size in (p, m))
    u, y = u + u_offset, y + y_offset
    if "outage" in features:
        y[(start := rng.integers(length - 200)) : start + rng.integers(20, 200)] = rng.choice([-9999, 32767, 1e38])
    if "spikes" in features:
        y += (rng.random(y.shape) < 0.005) * rng.choice([-1, 1], y.shape) * np.exp(rng.uniform(0, 7, y.shape))
    if "input on change" in features:
        u[1:][u[1:] == u[:-1]] = np.nan
    if "slow sensors" in features:
        y[np.arange(length) % rng.integers(2, 8) > 0] = np.nan
    if "soft sensor" in features:
        y[np.arange(length) % rng.integers(12, 49) > 0, 1] = np.nan
    excited = np.eye(p)
    if kind == "collinear inputs":
        excited[1, 0] = 2.20462
        excited = np.delete(excited, 1, axis=1)
    return Case(features, plant, lg.Trajectory(u, y), u_offset, y_offset, excited)
