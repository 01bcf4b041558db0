"""Finds gross measurement errors in a running filter."""

import numpy as np

from latentgym.core.resumable import Resumable
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask

MAX_GATED_SAMPLES = 2  # consecutive ones; a longer deviation is a real change
WARM_UP_SAMPLES = 10
FORGETTING = 0.95


class OutlierGate(Resumable):
    """Compares each innovation with the model's variance plus that of the recent ones, which includes model error.

    Args:
        variances: The model's innovation variances (m,).
        deviations: The number of standard deviations beyond which an innovation is gross.

    Attributes:
        recent_variances: The exponentially weighted mean square (m,) of the innovations that were kept.
    """

    saved_fields = {
        "recent_variances": "recent_variances",
        "consecutive_outlier_counts": "_gated_counts",
        "sample_count": "_sample_count",
    }

    def __init__(self, variances: Array, deviations: float) -> None:
        self.variances = np.array(variances)
        self._variance_ratio = deviations**2
        self.reset()

    def reset(self) -> None:
        """Discard the statistics of all earlier samples."""
        self.recent_variances = np.zeros(len(self.variances))
        self._gated_counts = np.zeros(len(self.variances), dtype=np.int64)
        self._sample_count = 0

    @property
    def gated_mask(self) -> Mask:
        """The outputs (m,) whose latest measurement is to be discarded."""
        return self._gated_counts > 0

    def find_outliers(self, innovation: Array) -> Mask | None:
        """Process one `innovation` (m,), and return the outputs (m,) to discard, or None."""
        has_outliers = _gate_sample(
            innovation,
            self.variances,
            self._variance_ratio,
            self._sample_count,
            self.recent_variances,
            self._gated_counts,
        )
        self._sample_count += 1
        return self.gated_mask if has_outliers else None

    def find_first_outlier(self, innovations: Array, is_gross: Mask) -> int:
        """Process rows (T, m) up to the first that has outputs to discard, and return its index; T if there is none.

        `is_gross` (T, m) receives the large innovations, including those that last too long to be discarded.
        """
        index = _find_first_outlier(
            innovations,
            self.variances,
            self._variance_ratio,
            self._sample_count,
            self.recent_variances,
            self._gated_counts,
            is_gross,
        )
        self._sample_count += min(index + 1, len(innovations))
        return index


@compile_kernel
def _find_first_outlier(
    innovations: Array,
    variances: Array,
    variance_ratio: float,
    sample_count: int,
    recent_variances: Array,
    gated_counts: Indices,
    is_gross: Mask,
) -> int:
    """Return the index of the first row with an outlier. The last three arguments are updated in place."""
    for t in range(len(innovations)):
        has_outliers = False
        for i in range(len(variances)):
            square = innovations[t, i] * innovations[t, i]
            is_gross[t, i] = _is_gross(square, variances[i] + recent_variances[i], variance_ratio, sample_count + t)
            is_outlier, gated_counts[i], recent_variances[i] = _update_statistics(
                square, is_gross[t, i], gated_counts[i], recent_variances[i]
            )
            has_outliers |= is_outlier
        if has_outliers:
            return t
    return len(innovations)


@compile_kernel
def _gate_sample(
    innovation: Array,
    variances: Array,
    variance_ratio: float,
    sample_count: int,
    recent_variances: Array,
    gated_counts: Indices,
) -> bool:
    """Return whether one `innovation` (m,) has an outlier. It is cheaper to call than `_find_first_outlier`."""
    has_outliers = False
    for i in range(len(variances)):
        square = innovation[i] * innovation[i]
        is_gross = _is_gross(square, variances[i] + recent_variances[i], variance_ratio, sample_count)
        is_outlier, gated_counts[i], recent_variances[i] = _update_statistics(
            square, is_gross, gated_counts[i], recent_variances[i]
        )
        has_outliers |= is_outlier
    return has_outliers


@compile_kernel
def _is_gross(square: float, variance: float, variance_ratio: float, sample_count: int) -> bool:
    """Return whether a squared innovation exceeds its limit, once `sample_count` earlier samples end the warm-up."""
    return sample_count >= WARM_UP_SAMPLES and square > variance_ratio * variance


@compile_kernel
def _update_statistics(square: float, is_gross: bool, gated_count: int, variance: float) -> tuple[bool, int, float]:
    """Return whether to discard an innovation, and its output's next `gated_count` and recent `variance`."""
    if is_gross and gated_count < MAX_GATED_SAMPLES:
        return True, gated_count + 1, variance
    if square == 0:  # a missing output has a zero innovation, and must not end a series of outliers
        return False, gated_count, variance
    return False, 0, FORGETTING * variance + (1 - FORGETTING) * square
