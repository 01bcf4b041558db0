"""One pass over the samples compresses every complete window into a small triangular factor.

Least squares on the rows of that factor equals least squares on all windows. The moments follow from their
shift structure at a fraction of the cost of a QR decomposition, but they square the condition number. Where
that loses too many digits (an unstable plant, noise-free data), the signals are prewhitened first.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
from scipy.linalg import blas

from latentgym.core.limits import MAX_WINDOW_VALUES
from latentgym.core.linalg import compute_cholesky, compute_triangular_factor, invert_triangular, solve_upper
from latentgym.core.recursion import iterate_chunks, view_windows
from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices
from latentgym.identification.data.dataset import Dataset, fill_ranges

MIN_RELATIVE_PIVOT = 1e-4  # a smaller Cholesky pivot keeps fewer than eight digits
CHUNK_VALUES = 2**15


@dataclass(frozen=True, eq=False)
class LaggedMoments:
    """The windows of a dataset, compressed.

    Attributes:
        factor: R of the rows (1, z[t-1], ..., z[t-lags], z[t]), where z = (u, y).
        count: the number of those rows.
        lags: the number of past samples in each.
        p: the number of inputs.
        redundancy: the dataset's.
    """

    factor: Array
    count: int
    lags: int
    p: int
    redundancy: float

    @property
    def channel_count(self) -> int:
        """The number of inputs and outputs, p + m."""
        return (len(self.factor) - 1) // (self.lags + 1)

    @property
    def constant(self) -> Array:
        """(rows, 1): the column of ones."""
        return self.factor[:, :1]

    @cached_property
    def samples(self) -> Array:
        """(rows, lags + 1, p + m): the compressed windows, oldest sample first."""
        blocks = self.factor[:, 1:].reshape(len(self.factor), self.lags + 1, -1)
        return np.concatenate((blocks[:, -2::-1], blocks[:, -1:]), axis=1)

    def truncate(self, lags: int) -> LaggedMoments:
        """Return the moments of the same windows on fewer lags."""
        if lags == self.lags:
            return self
        if lags not in self._truncations:
            d = self.channel_count
            size = 1 + lags * d
            factor = np.zeros((size + d, size + d))
            factor[:size, :size] = self.factor[:size, :size]
            factor[:size, size:] = self.factor[:size, -d:]
            factor[size:, size:] = compute_triangular_factor(self.factor[size:, -d:])
            self._truncations[lags] = LaggedMoments(factor, self.count, lags, self.p, self.redundancy)
        return self._truncations[lags]

    @cached_property
    def _truncations(self) -> dict[int, LaggedMoments]:
        """The results of `truncate`, as several stages ask for the same history."""
        return {}

    @cached_property
    def residual_factors(self) -> Array:
        """(lags + 1, p + m, p + m): the lower Cholesky factors of what 0, 1, ..., `lags` lags leave of z[t]."""
        d = self.channel_count
        return compute_residual_factors(self.factor[1:, -d:], d, self.lags)

    def center(self, origin: Array | None) -> Array:
        """Return `factor` without its constant column, for signals less `origin` or, if None, less their means."""
        if origin is None:
            return self.factor[1:, 1:]
        centered = self.factor[:, 1:].copy()
        centered[0] -= self.factor[0, 0] * np.tile(origin, self.lags + 1)
        return centered


def get_lagged_moments(dataset: Dataset, min_lags: int) -> LaggedMoments:
    """Return moments of at least `min_lags` lags, and keep them in the dataset's cache for the next caller."""
    moments: LaggedMoments | None = dataset.cache.get("moments")
    if moments is None or moments.lags < min_lags:
        moments = compute_lagged_moments(dataset, min_lags)
        dataset.cache["moments"] = moments
    return moments


def compute_residual_factors(columns: Array, block: int, lags: int) -> Array:
    """Return the lower Cholesky factors (lags + 1, k, k) of the residuals of nested regressions.

    Args:
        columns: (rows, k) the targets' columns of a triangular factor.
        block: the number of regressors that each lag adds; they are the factor's leading variables.
        lags: the most blocks. Entry i of the result uses the first i.
    """
    k = columns.shape[1]
    blocks = columns[: lags * block].reshape(lags, block, k)
    remainder = columns[lags * block :]
    contributions = np.concatenate((blocks.mT @ blocks, remainder.T.dot(remainder)[None]))
    grams = np.cumsum(contributions[::-1], axis=0)[::-1]
    return np.asarray(np.linalg.cholesky(grams * (1 + 1e-14 * np.eye(k))))


def compute_lagged_moments(dataset: Dataset, lags: int) -> LaggedMoments:
    """Return the moments of all complete windows of `lags` + 1 samples. No window spans two runs.

    Raises:
        ValueError: if a window has more than `MAX_WINDOW_VALUES` values.
    """
    d = dataset.signals.shape[1]
    length = lags + 1
    if length * d > MAX_WINDOW_VALUES:
        raise ValueError(
            f"A window of {length} samples of {d} channels is past the limit of {MAX_WINDOW_VALUES:,} values; "
            "use a shorter history or horizon."
        )
    # From (1, the window with its oldest sample first) to the order of `LaggedMoments.factor`.
    samples = np.arange(1, 1 + length * d).reshape(length, d)
    columns = np.concatenate(([0], samples[-2::-1].ravel(), samples[-1]))
    factor = _try_direct_factor(dataset, length, columns)
    if factor is None:
        factor = compute_triangular_factor(_compute_prewhitened_factor(dataset, length)[:, columns])
    return LaggedMoments(factor, dataset.count_windows(length), lags, dataset.p, dataset.redundancy)


def _try_direct_factor(dataset: Dataset, length: int, columns: Indices) -> Array | None:
    """Return R of those `columns` of the windows, or None if their Gram matrix keeps too few digits."""
    gram = _compute_gram(dataset, length, None).take(columns, axis=0).take(columns, axis=1)
    try:
        factor = compute_cholesky(gram.T)  # the transpose has LAPACK's layout
    except np.linalg.LinAlgError:
        return None
    return factor if factor.diagonal().min() > MIN_RELATIVE_PIVOT * np.sqrt(gram.diagonal().max()) else None


def _compute_prewhitened_factor(dataset: Dataset, length: int) -> Array:
    """Return R of the windows, oldest sample first.

    Each channel counts as carrying white noise at its resolution, which keeps R regular on noise-free data.
    """
    d = dataset.signals.shape[1]
    size = 1 + length * d
    head = min(len(dataset.short_window_factor), size)
    resolution = np.append(0.0, np.tile(dataset.resolution, length))
    short_rows = np.vstack([dataset.short_window_factor[:head, :head], np.diag(resolution[:head])])
    whitening = invert_triangular(compute_triangular_factor(short_rows))

    # A window becomes its first samples, whitened, and then the innovation at each later sample.
    transform = np.zeros((size, size))
    transform[:head, :head] = whitening
    for stop in range(head + d, size + 1, d):
        transform[0, stop - d : stop] = whitening[0, -d:]
        transform[stop - head + 1 : stop, stop - d : stop] = whitening[1:, -d:]
    noise = transform * resolution[:, None]
    gram = _compute_gram(dataset, length, whitening) + dataset.count_windows(length) * (noise.T @ noise)

    # Cover the rounding error of the moments, which is relative to each channel's largest.
    diagonal = gram.diagonal().copy()
    innovations = diagonal[head - d :].reshape(-1, d)
    innovations[:] = innovations.max(axis=0)
    gram[np.diag_indices(size)] += 1e-13 * np.sqrt(size) * diagonal
    return solve_upper(transform, compute_cholesky(gram).T, transposed=True).T


def _compute_gram(dataset: Dataset, length: int, whitening: Array | None) -> Array:
    """Return the Gram matrix of the rows (1, window), oldest sample first.

    `whitening` acts on (1, a short window). A window then becomes its first short window, whitened, and the last
    p + m whitened values of each later one. None leaves the samples as they are.
    """
    d = dataset.signals.shape[1]
    head = 1 + d if whitening is None else len(whitening)
    short_length = (head - 1) // d
    step_count = length - short_length + 1  # the short windows in a window
    short_windows = view_windows(dataset.signals, short_length)

    def read_rows(rows: slice | Indices) -> Array:
        values = short_windows[rows]
        extended = np.empty((len(values), head), order="F")  # the layout of `correlate_signals`
        extended[:, 0] = 1.0
        extended[:, 1:] = np.where(np.isnan(values), 0.0, values) if dataset.has_gaps else values
        return extended if whitening is None else (whitening.T @ extended.T).T

    # The first block row needs a pass over the samples.
    starts, stops = dataset.get_window_ranges(length)
    is_window_start = fill_ranges(len(dataset), starts, stops) if len(starts) > 1 else None
    gram = np.zeros((1 + length * d, 1 + length * d))
    chunk_length = max(CHUNK_VALUES // head, 8 * step_count)
    for start in range(starts[0], stops[-1], chunk_length):
        stop = min(start + chunk_length, stops[-1])
        rows = read_rows(slice(start, stop + step_count - 1))
        heads = rows[: stop - start]
        if is_window_start is not None:
            heads = heads * is_window_start[start:stop, None]
        gram[:head, : head - d] += heads.T @ rows[: stop - start, : head - d]
        gram[:head, head - d :] += correlate_signals(heads, rows[:, -d:], step_count)
    if step_count == 1:
        return gram
    gram[head:, :head] = gram[:head, head:].T

    # Shifting a moment by one sample changes it only by the rows that enter and leave each range.
    boundaries = np.concatenate((starts, stops))
    signs = np.repeat((-1.0, 1.0), len(starts))
    edge_width = (step_count - 1) * d
    changes = np.zeros((edge_width, edge_width), order="F")
    for chunk in iterate_chunks(len(boundaries), step_count * head):
        edge_rows = boundaries[chunk, None] + np.arange(step_count - 1)
        edges = read_rows(edge_rows.ravel())[:, -d:].reshape(-1, edge_width)
        changes = blas.dgemm(1.0, edges.T * signs[chunk], edges, beta=1.0, c=changes, overwrite_c=True)
    for offset in range(0, edge_width, d):  # `changes` is symmetric, and its transpose has contiguous rows
        top = head + offset
        np.add(gram[top - d : top, head - d : -d], changes.T[offset : offset + d], out=gram[top : top + d, head:])
    return gram


def correlate_signals(first: Array, second: Array, lag_count: int) -> Array:
    """Return the sums over t of first[t]' second[t + k] for k < `lag_count`, side by side: (a, lag_count b).

    `first` is (T, a). `second` (at most T + lag_count - 1, b) counts as zero past its end.
    """
    padded_lag_count = 4 * ceil(lag_count / 4)
    padded = np.zeros((second.shape[1], len(first) + padded_lag_count))
    padded[:, : len(second)] = second.T
    sums = np.empty((first.shape[1], padded_lag_count, second.shape[1]))
    _sum_lagged_products(np.ascontiguousarray(first.T), padded, sums)
    return sums[:, :lag_count].reshape(len(sums), -1)


@compile_kernel
def _sum_lagged_products(first: Array, second: Array, sums: Array) -> None:
    """Fill sums[i, k, j] with the sum over t of first[i, t] second[j, t + k], for a multiple of four lags k.

    Three channels at four lags share their loads, which is several times faster than BLAS on so few channels.
    """
    last = len(first) - 1
    for j in range(len(second)):
        for a in range(0, len(first), 3):
            b, c = min(a + 1, last), min(a + 2, last)  # past the end, the last channel repeats
            for k in range(0, sums.shape[1], 4):
                later = second[j, k:]
                a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = 0.0
                for t in range(first.shape[1]):
                    s0, s1, s2, s3 = later[t], later[t + 1], later[t + 2], later[t + 3]
                    x, y, z = first[a, t], first[b, t], first[c, t]
                    a0, a1, a2, a3 = a0 + x * s0, a1 + x * s1, a2 + x * s2, a3 + x * s3
                    b0, b1, b2, b3 = b0 + y * s0, b1 + y * s1, b2 + y * s2, b3 + y * s3
                    c0, c1, c2, c3 = c0 + z * s0, c1 + z * s1, c2 + z * s2, c3 + z * s3
                sums[a, k, j], sums[a, k + 1, j], sums[a, k + 2, j], sums[a, k + 3, j] = a0, a1, a2, a3
                sums[b, k, j], sums[b, k + 1, j], sums[b, k + 2, j], sums[b, k + 3, j] = b0, b1, b2, b3
                sums[c, k, j], sums[c, k + 1, j], sums[c, k + 2, j], sums[c, k + 3, j] = c0, c1, c2, c3
