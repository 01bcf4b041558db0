"""White noise of unit variance. Each kind takes the same numbers from the stream in bulk as one at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array


@compile_kernel
def _fill_gaussian(rng: np.random.Generator, values: Array) -> None:
    for i in range(len(values)):
        values[i] = rng.standard_normal()


def gaussian(rng: np.random.Generator, shape: int | tuple[int, int]) -> Array:
    """`rng.standard_normal(shape)`. numba draws a block three times as fast, but is slow to start on one sample."""
    if isinstance(shape, int):
        return rng.standard_normal(shape)
    values = np.empty(shape)
    _fill_gaussian(rng, values.ravel())
    return values


NOISES: dict[str, Callable[[np.random.Generator, Any], Array]] = {
    "gaussian": gaussian,
    "uniform": lambda rng, shape: rng.uniform(-np.sqrt(3), np.sqrt(3), shape),
    "rademacher": lambda rng, shape: np.where(rng.random(shape) < 0.5, -1.0, 1.0),
    "student-t": lambda rng, shape: rng.standard_t(3, shape) / np.sqrt(3),
}
