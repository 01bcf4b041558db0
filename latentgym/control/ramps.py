"""Recognises a ramp in successive set points, so that it can be followed without a lag."""

import numpy as np

from latentgym.core.validation import Array

RAMP_LENGTH = 4  # set points
RAMP_TOLERANCE = 0.2  # of the latest increment


def estimate_slope(setpoints: Array) -> Array:
    """Return the slope (m,) per sample of `setpoints` (RAMP_LENGTH, m), oldest first.

    It fades to zero as the increments differ, so that neither a step nor a noisy set point is taken for a ramp.
    """
    increments = np.diff(setpoints, axis=0)
    differences = np.abs(np.diff(increments, axis=0)).max(axis=0)
    size = np.maximum(np.abs(increments[-1]) - differences / RAMP_TOLERANCE, 0.0)
    return np.asarray(np.copysign(size, increments[-1]))


class RampDetector:
    """Holds the latest set points. `is_idle` says that they are all equal, so that the slope stays zero."""

    def __init__(self) -> None:
        self._earlier: Array | None = None
        self._latest: Array | None = None
        self.is_idle = False

    def take_setpoint(self, setpoint: Array) -> Array:
        """Take this sample's set point (m,), and return its slope. A second call replaces the first."""
        earlier = np.tile(setpoint, (RAMP_LENGTH - 1, 1)) if self._earlier is None else self._earlier
        self._latest = np.vstack([earlier, setpoint])
        self.is_idle = bool((earlier == setpoint).all())
        return estimate_slope(self._latest)

    def advance(self) -> None:
        """End the sample."""
        if self._latest is not None:
            self._earlier = self._latest[1:]
