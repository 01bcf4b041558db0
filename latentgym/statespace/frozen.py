"""What `InnovationModel` and `LinearSystem` share: validated, read-only matrices."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from latentgym.core.validation import Array, as_matrix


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
