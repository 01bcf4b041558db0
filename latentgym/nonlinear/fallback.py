"""Decides when the linear model's predictions replace the network's.

A network can be far worse than the linear model in conditions that it was not trained on, and no test on the training
record can rule those out. Both filters therefore run side by side. The evidence is a moving average of the network's
squared one-step errors less `ERROR_MARGIN` times the linear model's. Where it is positive, the linear model predicts.
"""

import numpy as np
lazy from scipy.signal import lfilter

from latentgym.core.validation import Array, Mask

ERROR_MARGIN = 1.3  # a network that ties at one step is usually far better at several
AVERAGING_RATE = 0.03  # per sample
INITIAL_EVIDENCE = -1.0
WARM_UP_ROWS = 20  # in which both filters still search for the state


def select_fallback(network_errors: Array, linear_errors: Array, weights: Array) -> Mask:
    """Return whether the linear model predicts row t (T + 1,), from the rows before t.

    The errors are (T, m), with NaN for a gap, and `weights` (m,) are their inverse variances.
    """
    samples = np.nan_to_num(network_errors**2 - ERROR_MARGIN * linear_errors**2) @ weights
    samples[:WARM_UP_ROWS] = 0.0
    memory = 1 - AVERAGING_RATE
    evidence = lfilter([AVERAGING_RATE], [1, -memory], samples, zi=[memory * INITIAL_EVIDENCE])[0]
    return np.append(False, evidence > 0)


class FallbackSelector:
    """`select_fallback` on one sample at a time. The linear model predicts while `evidence` is positive."""

    def __init__(self, weights: Array) -> None:
        self.evidence = INITIAL_EVIDENCE
        self._weights = weights.tolist()
        self._sample_count = 0

    def add_sample(self, network_errors: Array, linear_errors: Array) -> None:
        """Take both filters' errors (m,), with 0 for a gap. On so few values, Python is faster than NumPy."""
        sample = 0.0
        if self._sample_count >= WARM_UP_ROWS:
            for weight, network, linear in zip(
                self._weights, network_errors.tolist(), linear_errors.tolist(), strict=False
            ):
                sample += weight * (network * network - ERROR_MARGIN * linear * linear)
        self._sample_count += 1
        self.evidence += AVERAGING_RATE * (sample - self.evidence)
