"""The dead time of each input-output pair, as far as a model's step response shows it."""

import numpy as np

from latentgym.core.validation import Array, Indices, Mask
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.responses import compute_step_response
from latentgym.statespace.uncertainty import Estimate, ModelUncertainty

MIN_RESPONSE_SCORE = 4.0  # standard deviations
MIN_EARLY_SCORE = 1.5
MIN_RESPONSE_SHARE = 1e-9  # of the largest value; a smaller one is rounding
MIN_GRADUAL_RATIO = 1.02  # of successive rises
EXTRA_STEPS = 50  # in which a slow response becomes significant


def measure_dead_time(model: InnovationModel, uncertainty: ModelUncertainty) -> Estimate:
    """Return the samples for which each step response is not significant, beyond the one of a sampled plant.

    Returns:
        `.mean` and `.std`, each (m, p); NaN for a pair whose response never is significant. The deviation counts the
        sampling, and the samples in which the response may already have begun.
    """
    step_count = int(model.taps.lags.max(initial=0)) + model.core.order + EXTRA_STEPS
    with np.errstate(over="ignore", invalid="ignore"):
        response, std = compute_step_response(model, uncertainty, step_count)
        size = np.abs(response)
        std = np.fmax(std, MIN_RESPONSE_SHARE * size[: step_count - EXTRA_STEPS + 1].max(axis=0))
        is_significant = size > MIN_RESPONSE_SCORE * std
        onsets = is_significant.argmax(axis=0)
        is_before_onset = np.arange(step_count)[:, None, None] < onsets
        early_counts = np.sum((size > MIN_EARLY_SCORE * std) & is_before_onset, axis=0)
        fractions, is_gradual = _inspect_onsets(size, std, onsets)
        # If the first sample is barely significant, the one before it may have been missed.
        threshold_ratios = MIN_RESPONSE_SCORE * std / size.clip(1e-300)
        onset_ratios = np.take_along_axis(threshold_ratios, onsets[None], axis=0)[0]
        miss_chances = np.where(onsets > 1, onset_ratios, 0.0)
    has_response = is_significant.any(axis=0)
    mean = (onsets - 1).clip(0) + fractions
    variance = 1 / 12 + early_counts**2 + np.where(is_gradual, 1 / 3, 0.0) + miss_chances**2 / 2
    return Estimate(np.where(has_response, mean, np.nan), np.where(has_response, np.sqrt(variance), np.nan))


def _inspect_onsets(size: Array, std: Array, onsets: Indices) -> tuple[Array, Mask]:
    """Return (m, p) the fraction of a sample by which each response starts late, and whether it starts gradually.

    A fraction makes the first rise smaller than the second. So does a further lag, but then the third is larger still,
    and an earlier sample may be too small to show.
    """
    rows = np.minimum(onsets + np.arange(3)[:, None, None], len(size) - 1)
    first, second, third = np.diff(np.take_along_axis(size, rows, axis=0), axis=0, prepend=0.0)
    is_gradual = (onsets > 0) & (third > MIN_GRADUAL_RATIO * second)
    # With the fraction f and the decay d, the first two rises are in the ratio 1 - f to f + d (1 - f).
    decay = (third / second.clip(1e-300)).clip(0, 1)
    late_part = second - decay * first
    is_late = (onsets > 0) & ~is_gradual & (late_part > MIN_RESPONSE_SCORE * np.take_along_axis(std, rows, axis=0)[1])
    return np.where(is_late, late_part / (first + late_part).clip(1e-300), 0.0), is_gradual
