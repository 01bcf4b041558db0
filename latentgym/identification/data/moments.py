"""Stage 2: one pass over the samples compresses every complete window into a small triangular factor.

Least squares on the rows of that factor equals least squares on all windows. The moments follow from their
shift structure at a fraction of the cost of a QR decomposition, but they square the condition number. Where
that loses too many digits (an unstable plant, noise-free data), the signals are prewhitened first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latentgym.core.limits import MAX_WINDOW_VALUES
from latentgym.core.linalg import compute_cholesky, compute_triangular_factor, invert_triangular, solve_upper
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array
from latentgym.identification.data.dataset import Dataset, fill_ranges

MIN_RELATIVE_PIVOT = 1e-4  # a smaller Cholesky pivot keeps fewer than eight digits
CHUNK_VALUES = 2**15
BLOCK_WIDTH = 40  # rows are grouped into blocks of about this many values, for an efficient matrix product


@dataclass(frozen=True, eq=False)
class LaggedMoments:
    """R of the rows (1, z[t-1], ..., z[t-lags], z[t]), where z = (u, y), over `count` windows."""

    factor: Array
    count: int
    lags: int
    p: int
    redundancy: float  # the dataset's

    @property
    def channel_count(self) -> int:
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
        d = self.channel_count
        size = 1 + lags * d
        factor = np.zeros((size + d, size + d))
        factor[:size, :size], factor[:size, size:] = self.factor[:size, :size], self.factor[:size, -d:]
        factor[size:, size:] = compute_triangular_factor(self.factor[size:, -d:])
        return LaggedMoments(factor, self.count, lags, self.p, self.redundancy)

    def center(self, origin: Array | None) -> Array:
        """Return `factor` without its constant column, for signals less `origin` or, if None, less their means."""
        if origin is None:
            return self.factor[1:, 1:]
        centered = self.factor[:, 1:].copy()
        centered[0] -= self.factor[0, 0] * np.tile(origin, self.lags + 1)
        return centered


def compute_lagged_moments(dataset: Dataset, lags: int) -> LaggedMoments:
    """Return the moments of all complete windows of `lags` + 1 samples. No window spans two runs."""
    d, length = dataset.signals.shape[1], lags + 1
    if length * d > MAX_WINDOW_VALUES:
        raise ValueError(
            f"A window of {length} samples of {d} channels is past the limit of {MAX_WINDOW_VALUES:,} values; "
            "use a shorter history or horizon."
        )
    blocks = np.arange(1, 1 + length * d).reshape(length, d)
    order, count = np.concatenate(([0], blocks[-2::-1].ravel(), blocks[-1])), dataset.count_windows(length)
    gram = _compute_gram(dataset, length, None)
    gram = np.where(np.tri(len(gram), dtype=bool), gram.T, gram)[order][:, order]
    try:
        factor = compute_cholesky(gram)
        if factor.diagonal().min() > MIN_RELATIVE_PIVOT * np.sqrt(gram.diagonal().max()):
            return LaggedMoments(factor, count, lags, dataset.p, dataset.redundancy)
    except np.linalg.LinAlgError:
        pass
    factor = compute_triangular_factor(_compute_prewhitened_factor(dataset, length)[:, order])
    return LaggedMoments(factor, count, lags, dataset.p, dataset.redundancy)


def _compute_prewhitened_factor(dataset: Dataset, length: int) -> Array:
    """Return R of the windows, oldest sample first.

    Each channel counts as carrying white noise at its resolution, which keeps R regular on noise-free data.
    """
    d, short = dataset.signals.shape[1], dataset.short_window_factor
    size, head = 1 + length * d, min(len(short), 1 + length * d)
    resolution = np.append(0.0, np.tile(dataset.resolution, length))
    whitening = invert_triangular(
        compute_triangular_factor(np.vstack([short[:head, :head], np.diag(resolution[:head])]))
    )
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
    """Return the upper triangle of the Gram matrix of the rows (1, window), transformed by `whitening`."""
    d = dataset.signals.shape[1]
    head = 1 + d if whitening is None else len(whitening)
    short = (head - 1) // d
    steps, short_windows = length - short + 1, view_windows(dataset.signals, short)

    def whiten(rows: Array) -> Array:
        white = np.ones((len(rows), head))
        white[:, 1:] = np.nan_to_num(rows) if dataset.has_gaps else rows
        return white if whitening is None else white @ whitening

    starts, stops = dataset.get_window_ranges(length)
    valid = fill_ranges(len(dataset), starts, stops) if len(starts) > 1 else None
    gram, chunk_rows = np.zeros((1 + length * d,) * 2), max(CHUNK_VALUES // head, 8 * steps)
    for start in range(starts[0], stops[-1], chunk_rows):
        stop = min(start + chunk_rows, stops[-1])
        white = whiten(short_windows[start : stop + steps - 1])
        heads = white[: stop - start] if valid is None else white[: stop - start] * valid[start:stop, None]
        gram[:head, : head - d] += heads.T @ white[: stop - start, : head - d]
        gram[:head, head - d :] += correlate_signals(heads, white[:, -d:], steps)
    # Shifting a moment by one sample changes it only by the rows that enter and leave each range.
    edges = np.zeros(((steps - 1) * d,) * 2)
    for first in range(0, len(starts) if steps > 1 else 0, chunk_rows // steps):
        for sign, boundaries in ((-1, starts), (1, stops)):
            rows = (boundaries[first : first + chunk_rows // steps, None] + np.arange(steps - 1)).ravel()
            edge = whiten(short_windows[rows])[:, -d:].reshape(-1, len(edges))
            edges += (sign * edge.T) @ edge
    for offset in range(0, len(edges), d):
        top = head + offset
        gram[top : top + d, top:] = gram[top - d : top, top - d : -d] + edges[offset : offset + d, offset:]
    return gram


def correlate_signals(first: Array, second: Array, lag_count: int) -> Array:
    """Return the sums over t of first[t]' second[t + k] for k < `lag_count`, side by side: (a, lag_count b).

    `first` is (T, a). `second` (at most T + lag_count - 1, b) counts as zero past its end.
    """
    a, b = first.shape[1], second.shape[1]
    block = max(min(BLOCK_WIDTH // a, lag_count), 1)
    row_count = -(-len(first) // block) * block
    left, right = np.zeros((row_count, a)), np.zeros((row_count + lag_count - 1, b))
    left[: len(first)], right[: len(second)] = first, second
    products = left.reshape(-1, block * a).T @ view_windows(right, lag_count + block - 1)[::block].copy()
    total: Array = products[:a, : lag_count * b].copy()
    for row in range(1, block):
        total += products[row * a : (row + 1) * a, row * b : (row + lag_count) * b]
    return total
