"""The recursion x[t+1] = F x[t] + drive[t], and chunked views of long signals."""

from collections.abc import Iterator

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices

_CHUNK_VALUES = 2**16


def iterate_chunks(length: int, width: int) -> Iterator[slice]:
    """Yield row ranges that keep a `width`-column work array within the processor's cache."""
    rows = max(64, _CHUNK_VALUES // max(width, 1))
    return (slice(start, min(start + rows, length)) for start in range(0, length, rows))


def view_windows(rows: Array, length: int) -> Array:
    """Return a view (T - length + 1, length * channels) of every `length` consecutive rows, oldest first."""
    rows = np.ascontiguousarray(rows)
    shape = max(len(rows) - length + 1, 0), length * rows.shape[1]
    return np.ndarray(shape, rows.dtype, rows, strides=(rows.shape[1] * rows.itemsize, rows.itemsize))


@compile_kernel
def _propagate_vector(F: Array, rows: Array, state: Array) -> None:
    """Replace each row of `rows` (T, n), which holds `drive[t]`, by `x[t]`, and advance `state` from x[0] to x[T]."""
    n = len(state)
    for t in range(len(rows)):
        for i in range(n):  # the row receives x[t], and the state drive[t]
            rows[t, i], state[i] = state[i], rows[t, i]
        for i in range(n):  # x[t+1] = drive[t] + F x[t]
            total = state[i]
            for j in range(n):
                total += F[i, j] * rows[t, j]
            state[i] = total


@compile_kernel
def propagate_ranges(F: Array, rows: Array, starts: Indices, stops: Indices, states: Array) -> None:
    """Run `propagate_state` on each `rows[start:stop]`, from its row of `states` (ranges, n)."""
    for index in range(len(starts)):
        _propagate_vector(F, rows[starts[index] : stops[index]], states[index])


def propagate_state(F: Array, drive: Array, start: Array) -> Array:
    """Overwrite `drive` (T, n) with x[0..T-1], from x[0] = `start`, and return x[T]."""
    state = np.array(start)
    _propagate_vector(np.array(F, order="C"), drive, state)
    return state


def propagate_ahead(F: Array, states: Array, drive: Array, lead: int) -> Array:
    """Return (T, n) each state as the recursion predicts it from row t - `lead` of `states`, or from row 0.

    ```text
    result[t] = F^lead states[t - lead] + sum over k < lead of F^k drive[t - 1 - k]
    ```

    Each binary digit of `lead` advances all rows by its power of two, so the cost grows as log(lead).
    """
    result = states.copy()
    span = 1
    power = F  # F^span
    span_drives = drive.copy()  # row t is what the `span` drives from t on add to the state after them
    while span <= lead and span < len(states):
        if lead & span:
            result[span:] = result[:-span] @ power.T + span_drives[:-span]
        if 2 * span <= lead:
            span_drives[:-span] = span_drives[:-span] @ power.T + span_drives[span:]
            power = power @ power
        span *= 2
    result[:lead] = drive[:lead]
    propagate_state(F, result[:lead], states[0])
    return result


def compute_powers(F: Array, count: int) -> Array:
    """Return F^0, ..., F^(count - 1) as (count, n, n), by doubling."""
    n = len(F)
    stacked = np.eye(count * n, n)
    known = n
    power = F  # takes the first of the `known` rows to the next ones
    while known < len(stacked):
        added = min(known, len(stacked) - known)
        stacked[:added].dot(power, out=stacked[known : known + added])
        known += added
        power = power.dot(power)
    return stacked.reshape(count, n, n)


@compile_kernel
def propagate_batch(F: Array, states: Array) -> None:
    """Add `F @ states[t - 1]` to each `states[t]` (n, k), in order: k recursions at once, in place."""
    for t in range(1, len(states)):
        for i in range(len(F)):
            for j in range(len(F)):
                weight = F[i, j]
                for k in range(states.shape[2]):
                    states[t, i, k] += weight * states[t - 1, j, k]
