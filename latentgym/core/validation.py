"""Converts user input to validated arrays, counts and choices."""

import difflib
from collections.abc import Iterable
from math import isfinite
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latentgym.core.limits import MAX_VALUES

Array = NDArray[Any]  # always float64; NumPy's stubs lose that through linear algebra
Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]


def require_value_count(count: int, source: str) -> None:
    """Raise ValueError if `source`, with `count` values, is past the limit."""
    if count > MAX_VALUES:
        raise ValueError(f"{source} is past the limit of {MAX_VALUES:,} values (rows x channels).")


def as_floats(value: Any, name: str, *, missing_ok: bool = False) -> Array:
    """Return `value` as a C-ordered float64 array, copied only if needed."""
    if type(value) in (float, int) and isfinite(value):
        return np.array(value, dtype=float)
    if (
        type(value) is np.ndarray
        and value.dtype == np.float64
        and value.size < 1000
        and isfinite(np.vdot(value, value))
    ):
        return np.asarray(value, order="C")  # the usual case, at a fraction of the checks' cost
    try:
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        raw = np.asarray(value)
        if value is None or raw.dtype.kind in "cmM":
            raise TypeError(f"got {'None' if value is None else raw.dtype}")
        if raw.dtype == object and hasattr(value, "to_numpy"):
            raw = value.to_numpy(dtype=float, na_value=np.nan)
        array = np.asarray(raw, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold real numbers in rows of equal length ({error}).") from None
    if missing_ok and np.isinf(array).any():
        raise ValueError(f"{name} holds an infinite value; mark missing samples with NaN.")
    if not missing_ok and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or an infinite value; every entry must be finite.")
    return array


def as_signal(value: Any, name: str, channels: int | None = None, *, missing_ok: bool = True) -> Array:
    """Return a (T, channels) array; a flat array is one channel."""
    array = as_floats(value, name, missing_ok=missing_ok)
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or channels not in (None, array.shape[1]):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, not (T, {'channels' if channels is None else channels}): "
            "time is axis 0, with one column per channel."
        )
    return array


def as_vector(value: Any, name: str, size: int, *, missing_ok: bool = False) -> Array:
    """Return one sample, of shape (size,)."""
    array = as_floats(() if value is None and size == 0 else value, name, missing_ok=missing_ok)
    if array.size != size:
        raise ValueError(f"{name} must have {size} value(s), but has shape {array.shape}.")
    return array.reshape(size)


def as_sample(value: Any, name: str, size: int) -> Array:
    """Return `as_vector` with NaN allowed. On a few values that need no conversion, it takes a fifth of the time."""
    is_array = type(value) is np.ndarray and value.shape == (size,) and value.dtype == np.float64
    if is_array and value.flags.c_contiguous and isfinite(sum(value.tolist())):
        return np.asarray(value)
    return as_vector(value, name, size, missing_ok=True)


def as_per_channel(value: Any, name: str, size: int) -> Array:
    """Return a read-only copy with one value for each channel; a scalar is broadcast."""
    array = as_floats(() if value is None and size == 0 else value, name)
    vector = np.full(size, array) if array.ndim == 0 else as_vector(array, name, size).copy()
    vector.flags.writeable = False
    return vector


def as_matrix(value: Any, name: str, rows: int | None = None, columns: int | None = None) -> Array:
    """Return a read-only copy of the given shape; a flat array fills the dimension that is left open."""
    array = np.array(as_floats(value, name))
    if array.ndim < 2:
        is_column = columns == 1 or (columns is None and rows == array.size)
        array = array.reshape((-1, 1) if is_column else (1, -1))
    if array.ndim != 2 or rows not in (None, array.shape[0]) or columns not in (None, array.shape[1]):
        expected = ", ".join("any" if size is None else str(size) for size in (rows, columns))
        raise ValueError(f"{name} must have shape ({expected}), but has shape {np.shape(value)}.")
    array.flags.writeable = False
    return array


def as_symmetric(value: Any, name: str, size: int, *, indefinite_ok: bool = False) -> Array:
    """Return a covariance or a weight, from a number (times the identity), a diagonal or a matrix."""
    if np.ndim(value) < 2:
        eigenvalues = as_per_channel(value, name, size)
        matrix = np.diag(eigenvalues)
    else:
        matrix = as_matrix(value, name, size, size)
        asymmetry = matrix - matrix.T
        if np.count_nonzero(asymmetry):
            if np.abs(asymmetry).max() > 1e-9 * np.abs(matrix).max():
                raise ValueError(f"{name} must be symmetric.")
            matrix = (matrix + matrix.T) / 2
        eigenvalues = np.zeros(0) if indefinite_ok else np.linalg.eigvalsh(matrix)
    if not indefinite_ok and size and eigenvalues.min() < 0 and eigenvalues.min() < -1e-9 * np.abs(matrix).max():
        raise ValueError(f"{name} must be positive semidefinite, but has a negative eigenvalue.")
    matrix.flags.writeable = False
    return matrix


def as_count(value: Any, name: str, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} is {int(value):,}, past the limit of {maximum:,}; use a smaller value.")
    return int(value)


def as_size(value: Any, name: str, maximum: int) -> int | None:
    """Return a count up to `maximum`, or None for one that is to be chosen from the data."""
    return None if value is None else as_count(value, name, maximum=maximum)


def as_positive(value: Any, name: str, *, zero_ok: bool = False) -> float:
    """Return a finite number above zero, or at least zero with `zero_ok`."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf or (value == 0 and not zero_ok):
        raise ValueError(f"{name} must be a {'non-negative' if zero_ok else 'positive'} number, not {value!r}.")
    return float(value)


class Limits(NamedTuple):
    """The lower and the upper bound of each channel, named as in `scipy.optimize.Bounds`."""

    lb: Array
    ub: Array

    def clip(self, values: Array) -> Array:
        """Return `values` (..., channels) within the bounds. It is several times faster than `np.clip` on few."""
        clipped: Array = np.minimum(np.maximum(values, self.lb), self.ub)
        return clipped


def as_bounds(limit: Any, size: int, name: str = "action_limit") -> Limits:
    """Return read-only bounds from None, a magnitude (for all or per input), a Box or SciPy's Bounds."""
    bounds = np.array(_parse_bounds(limit, size, name))
    bounds.flags.writeable = False
    return Limits(*bounds)


def _parse_bounds(limit: Any, size: int, name: str) -> tuple[Array, Array]:
    """Return the lower and the upper bounds, each (size,), for any form that `as_bounds` accepts."""
    if limit is None:
        return np.full(size, -np.inf), np.full(size, np.inf)
    if hasattr(limit, "lb"):
        low, high = (np.array(side, dtype=float).ravel() for side in (limit.lb, limit.ub))
        if len(low) not in (1, size) or not (low <= high).all():
            raise ValueError(f"{name} must have 1 or {size} lower bounds, each at most its upper bound; got {limit!r}.")
        return low * np.ones(size), high * np.ones(size)
    if hasattr(limit, "low"):
        low, high = (np.asarray(side, dtype=float).ravel() for side in (limit.low, limit.high))
        if len(low) != size:
            raise ValueError(f"{name} bounds {len(low)} channel(s), but there are {size}.")
        return low, high
    high = np.asarray(limit, dtype=float)
    if high.shape not in ((), (size,)) or not (high > 0).all():
        raise ValueError(f"{name} must be one positive magnitude, {size} of them, a Box or a Bounds; got {limit!r}.")
    return -high * np.ones(size), high * np.ones(size)


def as_choice(value: Any, kind: str, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`; otherwise raise an error that lists them."""
    names = list(choices)
    if value not in names:
        close = difflib.get_close_matches(str(value), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown {kind} {value!r}.{hint} Valid names: {', '.join(names)}.")
    return str(value)


def as_optional_flag(value: Any, name: str) -> bool | None:
    """Return True, False, or None for a choice that is left to the data."""
    if value is not None and not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)
