"""The evidence behind a verdict."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ModelChecks:
    """What the training data say about a model as a whole. NaN or an empty tuple means that nothing is known.

    Attributes:
        whiteness_p_value: of the hypothesis that earlier one-step errors do not predict later ones.
        input_p_value: likewise for earlier inputs.
        nonlinearity_p_value: likewise for nonlinear functions of the inputs and the predictions.
        nonlinear_share: the RMS effect of those functions, relative to that of the inputs and the noise.
        change_sample: near which the plant changes, if it does.
        persistence_ratios: for each output, the held-out one-step error over that of repeating the last sample.
        held_out_ratios: for each output, that error over the one on the training rows.
        step_sizes: for each input that only switches between two levels, their distance; NaN for any other.
        ambiguous_inputs: the indices of those that may act on the outputs within a sample, or react to them.
        feedback_inputs: the indices of those that react to the outputs.
        confounded_inputs: the indices of those whose only step a random walk in the outputs could imitate.
        periodic_inputs: the indices of those whose dead time was not given, and may exceed their half period.
    """

    whiteness_p_value: float = np.nan
    input_p_value: float = np.nan
    nonlinearity_p_value: float = np.nan
    nonlinear_share: float = np.nan
    change_sample: int | None = None
    persistence_ratios: tuple[float, ...] = ()
    held_out_ratios: tuple[float, ...] = ()
    step_sizes: tuple[float, ...] = ()
    ambiguous_inputs: tuple[int, ...] = ()
    feedback_inputs: tuple[int, ...] = ()
    confounded_inputs: tuple[int, ...] = ()
    periodic_inputs: tuple[int, ...] = ()
