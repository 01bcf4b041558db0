"""The dead time of each input-output pair, as far as a model's step response shows it."""

import numpy as np

from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import Estimate, ModelUncertainty, compute_step_response

MIN_RESPONSE_SCORE = 4.0  # standard deviations
MIN_HINT_SCORE = 1.5
MIN_RESPONSE_SHARE = 1e-9  # of the largest value; a smaller one is rounding
EXTRA_STEPS = 50  # in which a slow response becomes significant


def measure_dead_time(model: InnovationModel, uncertainty: ModelUncertainty) -> Estimate:
    """Return the whole samples for which each step response is not significant, beyond the one of a sampled plant.

    Returns:
        `.mean` and `.std`, each (m, p); NaN for a pair whose response never is significant. The deviation counts the
        rounding to whole samples, and the samples before that in which the response may already have begun.
    """
    step_count = int(model.taps.lags.max(initial=0)) + model.core.order + EXTRA_STEPS
    with np.errstate(over="ignore", invalid="ignore"):
        response, std = compute_step_response(model, uncertainty, step_count)
        size = np.abs(response)
        std = np.fmax(std, MIN_RESPONSE_SHARE * size[: step_count - EXTRA_STEPS + 1].max(axis=0))
        is_significant = size > MIN_RESPONSE_SCORE * std
        onsets = is_significant.argmax(axis=0)
        hint_counts = np.sum((size > MIN_HINT_SCORE * std) & (np.arange(step_count)[:, None, None] < onsets), axis=0)
    mean = np.where(is_significant.any(axis=0), (onsets - 1).clip(0), np.nan)
    return Estimate(mean, np.sqrt(1 / 12 + hint_counts**2) + 0 * mean)
