"""White noise of unit variance. Each sampler gives the same values in one block as in one call per sample."""

from collections.abc import Callable

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array

type Shape = int | tuple[int, int]


def draw_gaussian(rng: np.random.Generator, shape: Shape) -> Array:
    """Return `rng.standard_normal(shape)`. numba draws a block three times as fast, but has a high cost per call."""
    if isinstance(shape, int):
        return rng.standard_normal(shape)
    values = np.empty(shape)
    _fill_gaussian(rng, values.ravel())
    return values


@compile_kernel
def _fill_gaussian(rng: np.random.Generator, values: Array) -> None:
    """Overwrite the flat array `values` with standard normal samples."""
    for i in range(len(values)):
        values[i] = rng.standard_normal()


def _draw_uniform(rng: np.random.Generator, shape: Shape) -> Array:
    """Return samples that are uniform between -sqrt(3) and sqrt(3)."""
    return rng.uniform(-np.sqrt(3), np.sqrt(3), shape)


def _draw_rademacher(rng: np.random.Generator, shape: Shape) -> Array:
    """Return -1 and 1 with equal probability."""
    return np.where(rng.random(shape) < 0.5, -1.0, 1.0)


def _draw_student_t(rng: np.random.Generator, shape: Shape) -> Array:
    """Return Student's t with 3 degrees of freedom, divided by its standard deviation."""
    samples: Array = rng.standard_t(3, shape) / np.sqrt(3)
    return samples


NOISE_SAMPLERS: dict[str, Callable[[np.random.Generator, Shape], Array]] = {
    "gaussian": draw_gaussian,
    "uniform": _draw_uniform,
    "rademacher": _draw_rademacher,
    "student-t": _draw_student_t,
}
