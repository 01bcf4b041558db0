"""What models and systems share: validated, read-only matrices, and named channels."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.validation import Array, as_matrix
from latentgym.data.time_units import TimeAxis, make_time_axis
from latentgym.data.trajectory import Trajectory

SAMPLE_TIME_TOLERANCE = 0.02  # relative


class NamedChannels:
    """A model with named inputs and outputs, and a sample time."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    dt: float | None
    time_unit: str

    @property
    def time_axis(self) -> TimeAxis:
        """The sample time in `time_unit`, with that unit's name; in samples if `dt` is None."""
        return make_time_axis(self.dt, self.time_unit)

    def select_signals(self, data: Trajectory) -> tuple[Array, Array]:
        """Return `u` (T, p) and `y` (T, m) of a Trajectory, in the order of this model's channels."""
        if not isinstance(data, Trajectory):
            raise ValueError(f"Expected one Trajectory, not {type(data).__name__}; use lg.Trajectory(u=u, y=y).")
        return data.select(self.input_names, self.output_names)

    def check_sample_time(self, dt: float | None) -> None:
        """Raise if data with the sample time `dt` do not suit this model."""
        if self.dt and dt and abs(dt / self.dt - 1) > SAMPLE_TIME_TOLERANCE:
            raise ValueError(
                f"The model's sample time is {self.dt:g} s, but that of the data is {dt:g} s; resample them."
            )


class Immutable:
    """A dataclass whose copies and pickles go through the constructor, so they are validated and read-only too."""

    def __reduce__(self: Any) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


def as_dynamics(A: ArrayLike, B: ArrayLike | None, C: ArrayLike, D: ArrayLike | None) -> dict[str, Array]:
    """Return validated A, B, C and D by name. B = None means no inputs, and D = None no feedthrough."""
    n = len(as_matrix(A, "A"))
    B = as_matrix(np.zeros((n, 0)) if B is None else B, "B", rows=n)
    C = as_matrix(C, "C", columns=n)
    shape = len(C), B.shape[1]
    D = as_matrix(np.zeros(shape) if D is None else D, "D", *shape)
    return {"A": as_matrix(A, "A", n, n), "B": B, "C": C, "D": D}
