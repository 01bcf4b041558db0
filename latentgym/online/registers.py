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
    register_count = int(lengths.sum())
    order = register_count + model.order

    # The new signals are (1, registers, x, u, w), so that the registers join the states that the inputs drive.
    # Each row of the identity selects one of them.
    selectors = np.eye(1 + order + len(lengths) + model.m)
    constant, registers, states, inputs, noise = np.split(selectors, [1, 1 + register_count, 1 + order, -model.m])
    sources = np.vstack([registers, inputs])
    old_signals = np.vstack([constant, states, sources[relative.source_indices], noise])

    # The first register of a channel reads the input, and each other one reads the register before it.
    channels = np.repeat(np.arange(len(lengths)), lengths)
    indices = np.arange(register_count)
    first_indices = np.cumsum(lengths) - lengths
    is_first = indices == first_indices[channels]
    next_registers = sources[np.where(is_first, register_count + channels, indices - 1)]
    matrix = np.vstack([next_registers, model.matrix @ old_signals])

    origin = None
    if model.origin is not None:  # the registers hold deviations from the operating point
        origin = np.append(model.origin[taps.first_indices], model.origin[model.p :])
        matrix[:, 0] += matrix[:, 1 : 1 + register_count] @ origin[channels]
        matrix[:register_count, 0] -= origin[channels]
    plant_order = None if model.plant_order is None else model.plant_order + register_count
    return Realization(matrix, order, model.feedthrough[taps.first_indices], origin, plant_order)
