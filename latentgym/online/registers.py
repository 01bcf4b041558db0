"""Turns a model that reads several taps of an input into one that reads only the earliest."""

import numpy as np

from latentgym.identification import Realization
from latentgym.statespace.delays import Taps


def absorb_taps(model: Realization, taps: Taps) -> Realization:
    """Return the same plant with one input per channel, late by `taps.delays`. The later taps become states.

    The lagged moments of two taps of one signal repeat each other, so the learner cannot keep them as inputs.
    """
    relative = taps.with_delays(0)
    lengths = relative.register_lengths
    count, n, p = int(lengths.sum()), model.order, len(lengths)
    # The new signals are (1, registers, x, u, w), so that the registers join the states that the inputs drive.
    signals = np.eye(1 + count + n + p + model.m)
    sources = np.vstack([signals[1 : 1 + count], signals[1 + count + n : -model.m]])
    old_signals = np.vstack(
        [signals[:1], signals[1 + count : 1 + count + n], sources[relative.source_indices], signals[-model.m :]]
    )
    channels = np.repeat(np.arange(p), lengths)
    previous_lags = np.arange(count) - (np.cumsum(lengths) - lengths)[channels]
    shifted = sources[np.where(previous_lags > 0, np.arange(count) - 1, count + channels)]
    origin = None if model.origin is None else np.append(model.origin[taps.first_indices], model.origin[model.p :])
    matrix = np.vstack([shifted, model.matrix @ old_signals])
    if origin is not None:  # the registers hold deviations from the operating point
        matrix[:, 0] += matrix[:, 1 : 1 + count] @ origin[channels]
        matrix[:count, 0] -= origin[channels]
    plant_order = None if model.plant_order is None else model.plant_order + count
    return Realization(matrix, count + n, model.feedthrough[taps.first_indices], origin, plant_order)
