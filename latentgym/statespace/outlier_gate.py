"""Finds gross measurement errors in a running filter."""

import numpy as np

from latentgym.core.resumable import Resumable
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Mask

MAX_GATED_SAMPLES = 2  # in a row; a longer departure is a real change
WARM_UP_SAMPLES = 10
FORGETTING = 0.95


class OutlierGate(Resumable):
    """Compares each innovation with the model's variance plus that of the recent ones, which includes model error."""

    running = ("_memory",)

    def __init__(self, variances: Array, deviations: float) -> None:
        self.variances, self._ratio = np.array(variances), deviations**2
        self._is_gross = np.zeros((1, len(variances)), dtype=bool)
        self.reset()

    def reset(self) -> None:
        self._memory = np.zeros((3, len(self.variances)))  # recent variance, samples gated in a row, samples seen

    def find_outliers(self, innovation: Array) -> Mask | None:
        """Return the outputs (m,) to discard, or None."""
        return None if self.find_first_outlier(innovation[None], self._is_gross) else self.gated_mask

    def find_first_outlier(self, innovations: Array, is_gross: Mask) -> int:
        """Take rows (T, m) up to the first that has outputs to discard, and return its index; T if there is none.

        `is_gross` (T, m) receives the large innovations, including those that last too long to be discarded.
        """
        return _find_first_outlier(innovations, self.variances, self._ratio, self._memory, is_gross)

    @property
    def recent_variances(self) -> Array:
        """(m,) the mean square of the latest innovations that were kept."""
        return np.asarray(self._memory[0])

    @property
    def gated_mask(self) -> Mask:
        return np.asarray(self._memory[1] > 0)


@compile_kernel
def _find_first_outlier(innovations: Array, variances: Array, ratio: float, memory: Array, is_gross: Mask) -> int:
    for t in range(len(innovations)):
        has_outliers = False
        for i in range(len(variances)):
            square = innovations[t, i] * innovations[t, i]
            memory[2, i] += 1
            is_gross[t, i] = square > ratio * (variances[i] + memory[0, i]) and memory[2, i] > WARM_UP_SAMPLES
            if is_gross[t, i] and memory[1, i] < MAX_GATED_SAMPLES:
                memory[1, i], has_outliers = memory[1, i] + 1, True
            elif square:  # a missing sample has no innovation, and ends nothing
                memory[1, i], memory[0, i] = 0, FORGETTING * memory[0, i] + (1 - FORGETTING) * square
        if has_outliers:
            return t
    return len(innovations)
