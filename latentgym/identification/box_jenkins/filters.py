"""The compiled filters of the Box-Jenkins fit.

Signals are rows, so that products along time vectorise. `bounds` (runs + 1,) holds the first column of each run and
then the end, and every filter starts each run from zero.
"""

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices

UNDERFLOW_GUARD = 1e-30  # keeps a decaying state above the subnormal numbers, on which arithmetic is slow
NEGLIGIBLE_RESPONSE = 1e-10  # of its start, at which a free response is cut off
MIN_INDEPENDENT_SHARE = 1e-14  # of a free response's energy that the earlier ones do not explain


def filter_signal(signal: Array, bounds: Indices, coefficients: Array, delay: float = 0.0) -> Array:
    """Return s^k / F(s) of `signal` (T,), late by a real `delay`, for k = 0 to n: (n + 1, T).

    `coefficients` (n,) are those of F, lowest power first. A negative `delay` looks ahead.
    """
    whole, fraction = divmod(delay, 1)
    return _run_filter(signal, bounds, coefficients, int(whole), 1 - fraction, fraction)


def differentiate_by_delay(signal: Array, bounds: Indices, coefficients: Array, delay: float) -> Array:
    """Return the derivative of `filter_signal` by `delay`, from the right."""
    return _run_filter(signal, bounds, coefficients, int(delay // 1), -1.0, 1.0)


def _run_filter(signal: Array, bounds: Indices, coefficients: Array, lag: int, early: float, late: float) -> Array:
    states = np.empty((len(coefficients) + 1, len(signal)))
    _interpolate_signal(signal, bounds, lag, early, late, states[-1])
    _integrate_states(coefficients, bounds, 0.0, states)
    return states


@compile_kernel
def _interpolate_signal(signal: Array, bounds: Indices, lag: int, early: float, late: float, result: Array) -> None:
    """Fill `result[t]` with `early * signal[t - lag] + late * signal[t - lag - 1]`; 0 outside the run."""
    for run in range(len(bounds) - 1):
        source = signal[bounds[run] : bounds[run + 1]]
        target = result[bounds[run] : bounds[run + 1]]
        previous = source[-lag - 1] if 0 < -lag <= len(source) else 0.0
        for t in range(len(target)):
            current = source[t - lag] if 0 <= t - lag < len(source) else 0.0
            target[t] = early * current + late * previous + UNDERFLOW_GUARD
            previous = current


@compile_kernel
def _integrate_states(coefficients: Array, bounds: Indices, initial: float, states: Array) -> None:
    """Replace the input in the last row of `states` (n + 1, T) by its s^k / F(s) in each row k.

    Row k + 1 is the increment of row k, and row n - 1 starts at `initial`. Each order has a loop of its own, so that
    its state stays in registers.
    """
    n = len(coefficients)
    top = states[n]
    for run in range(len(bounds) - 1):
        x0, x1, x2 = initial * (n == 1), initial * (n == 2), initial * (n == 3)
        rows = range(np.uint64(bounds[run]), np.uint64(bounds[run + 1]))
        if n == 1:
            a0 = coefficients[0]
            for t in rows:
                drive = top[t]
                states[0, t] = x0
                top[t] = drive - a0 * x0
                x0 = (1 - a0) * x0 + drive
        elif n == 2:
            a0, a1 = coefficients[0], coefficients[1]
            for t in rows:
                increment = top[t] - a0 * x0 - a1 * x1
                states[0, t], states[1, t], top[t] = x0, x1, increment
                x0, x1 = x0 + x1, x1 + increment
        elif n == 3:
            a0, a1, a2 = coefficients[0], coefficients[1], coefficients[2]
            for t in rows:
                increment = top[t] - a0 * x0 - a1 * x1 - a2 * x2
                states[0, t], states[1, t], states[2, t], top[t] = x0, x1, x2, increment
                x0, x1, x2 = x0 + x1, x1 + x2, x2 + increment


def compute_free_responses(coefficients: Array, starts: Indices, length: int) -> Array:
    """Return (n, `length`): a basis of the free responses of 1 / F(s), from each of `starts` until the next."""
    states = np.zeros((len(coefficients) + 1, length))
    states[-1] = UNDERFLOW_GUARD
    _integrate_states(coefficients, np.append(starts, length), 1.0, states)
    return states[:-1]


@compile_kernel
def filter_rows(rows: Array, bounds: Indices, numerator: Array, denominator: Array, filtered: Array) -> None:
    """Fill `filtered` with each of `rows` (k, T) through a ratio of monic polynomials in 1 / q, without their 1."""
    for row in range(len(rows)):
        for run in range(len(bounds) - 1):
            source = rows[row, bounds[run] : bounds[run + 1]]
            target = filtered[row, bounds[run] : bounds[run + 1]]
            for t in range(len(source)):
                target[t] = source[t] + UNDERFLOW_GUARD
            for lag in range(1, min(len(numerator) + 1, len(source))):
                later, weight = target[lag:], numerator[lag - 1]
                for t in range(len(later)):
                    later[t] += weight * source[t]
            _divide_by_polynomial(denominator, target)


@compile_kernel
def _divide_by_polynomial(denominator: Array, signal: Array) -> None:
    """Filter `signal` in place. The two newest values stay in registers, as each step has to wait for them."""
    first = denominator[0]
    second = denominator[1] if len(denominator) > 1 else 0.0
    newest = older = 0.0
    for t in range(len(signal)):
        total = signal[t] - second * older
        for lag in range(3, min(len(denominator), t) + 1):
            total -= denominator[lag - 1] * signal[np.uint64(t - lag)]
        older = newest
        newest = total - first * newest
        signal[t] = newest


@compile_kernel
def _compute_product(first: Array, second: Array) -> float:
    total = 0.0
    for t in range(len(first)):
        total += first[t] * second[t]
    return total


@compile_kernel
def _subtract_projection(unit: Array, row: Array) -> None:
    """Remove from `row` its component along the unit vector `unit`, which may be shorter."""
    weight = _compute_product(unit, row)
    for t in range(len(unit)):
        row[t] -= weight * unit[t]


@compile_kernel
def orthonormalize_responses(responses: Array, bounds: Indices, stops: Indices) -> None:
    """Make `responses` (k, T) orthonormal within each run, and fill `stops` (runs, k) with where each has decayed.

    One that the earlier ones explain gets its run's start as its stop.
    """
    for run in range(len(bounds) - 1):
        start = bounds[run]
        for i in range(len(responses)):
            response = responses[i, start : bounds[run + 1]]
            energy = _compute_product(response, response)
            for j in range(i):
                _subtract_projection(responses[j, start : stops[run, j]], response)
            remainder = _compute_product(response, response)
            length = len(response) if remainder > MIN_INDEPENDENT_SHARE * energy + 1e-40 else 0
            while length and response[length - 1] ** 2 < NEGLIGIBLE_RESPONSE**2 * remainder:
                length -= 1
            scale = 1 / np.sqrt(remainder)
            for t in range(length):
                response[t] *= scale
            stops[run, i] = start + length


@compile_kernel
def remove_responses(responses: Array, bounds: Indices, stops: Indices, rows: Array) -> None:
    """Remove from each of `rows`, run by run, its projection on the orthonormal `responses`."""
    for run in range(len(bounds) - 1):
        for i in range(len(responses)):
            for k in range(len(rows)):
                _subtract_projection(responses[i, bounds[run] : stops[run, i]], rows[k, bounds[run] :])
