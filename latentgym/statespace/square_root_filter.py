"""Exact time-varying gains for a filter with missing samples or an uncertain start.

The state covariance in excess of its steady value is carried as square-root factors, whose rank grows only
with what was missed, until it has decayed. Fitting, batch filtering and the tracker all use these gains.
Reference: Kailath, Sayed and Hassibi, *Linear Estimation* (2000), chapter 12.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentgym.core.runtime import compile_kernel
from latentgym.core.validation import Array, Indices, Mask

LOG_DET_TOLERANCE = 1e-9  # the gains count as steady once log det S changes by less than this for n steps
NEGLIGIBLE_STATE_ERROR = 1e-5  # relative to one step's noise; the gain changes by its square
MAX_TRANSIENT_WORK = 5e8  # a time-varying step costs the cube of the order: this allows 4,000 of them at 50 states
MIN_TRANSIENT_ROWS = 200
COMPRESSION_INTERVAL = 16  # rows between two reductions of the excess covariance to its numerical rank


class Gains(NamedTuple):
    """Gains on the innovation. Sample t uses entry `indices[t]` of each table; entry 0 is the steady state."""

    indices: Indices
    # (entries, n + m, m): to the next state, then to uncorrelated unit residuals. With `corrections`,
    # n + m further rows lead to the expected error of the state and to the expected steady innovation.
    matrices: Array
    log_dets: Array  # (entries,): of the covariance of the observed outputs
    covariances: Array  # (entries, n, n): the excess covariance, if requested


class ExcessCovariance(NamedTuple):
    """P'P - N'N, where P and N are the leading rows of the two factors. `plan_gains` updates it in place."""

    factors: Array  # (2, n, n)
    counts: Indices  # the two ranks; consecutive steps at constant gain; consecutive complete samples

    @property
    def is_zero(self) -> bool:
        return not (self.counts[0] or self.counts[1])

    def copy(self) -> ExcessCovariance:
        return ExcessCovariance(self.factors.copy(), self.counts.copy())

    def transform(self, matrix: Array) -> Array:
        """Return the excess covariance (k, k) of `matrix @ x`."""
        positive, negative = (matrix @ self.factors[k, : self.counts[k]].T for k in (0, 1))
        return np.asarray(positive @ positive.T - negative @ negative.T)

    def compute_variances(self, readout: Array) -> Array:
        """Return the excess variance of each entry of `readout @ x`, for `readout` (..., n)."""
        positive, negative = (np.sum((readout @ self.factors[k, : self.counts[k]].T) ** 2, axis=-1) for k in (0, 1))
        variances: Array = positive - negative
        return variances


def make_excess_covariance(positive: Array, negative: Array | None = None) -> ExcessCovariance:
    """From factors of shape (rank, n)."""
    n, ranks = positive.shape[1], (len(positive), 0 if negative is None else len(negative))
    factors = np.zeros((2, n, n))
    factors[0, : ranks[0]] = positive
    if negative is not None:
        factors[1, : ranks[1]] = negative
    return ExcessCovariance(factors, np.array([*ranks, 0, 0]))


def count_transient_rows(size: int, work: float) -> int:
    """Return the most time-varying steps after a start or a gap, for `size` states and outputs."""
    return max(int(work / size**3), MIN_TRANSIENT_ROWS)


class GainPlanner:
    """Plans the gains of (x', y) = `dynamics` (x, u) + `noise` w, where w is unit white noise.

    `dynamics` is [A B; C D], and `noise` is [K root; root] for a root of the innovation covariance.
    `start` is the excess covariance at the first sample of a run. Once consecutive complete samples
    have taken `transient_work` multiplications, any remaining excess is dropped. So is a source of
    error that moves no state by more than `state_tolerance`, which needs a basis in which states are comparable.
    """

    def __init__(
        self,
        dynamics: Array,
        noise: Array,
        start: ExcessCovariance,
        corrections: bool = False,
        transient_work: float = MAX_TRANSIENT_WORK,
        state_tolerance: float = 0.0,
    ) -> None:
        size, m = noise.shape
        n = size - m
        # Each row is one source of error, by its effect on the next state and the outputs.
        effects = np.concatenate((dynamics, noise), axis=1).T
        if corrections:
            effects = np.hstack([effects, np.zeros((len(effects), size))])
            effects[:n, size : size + n], effects[-m:, size + n :] = np.eye(n), noise[n:].T
        self._effects, self._output_count = np.ascontiguousarray(effects), m
        self._negligible = np.sqrt((noise * noise).sum(axis=1)) * np.repeat((NEGLIGIBLE_STATE_ERROR, 1e-9), (n, m))
        self._negligible[:n] += state_tolerance
        self._max_transient = count_transient_rows(size, transient_work)
        self.start = start

    @cached_property
    def steady_gains(self) -> Array:
        """Entry 0 of `Gains.matrices`."""
        none = np.zeros((0, self._output_count))
        return np.asarray(self.plan_gains(self.start.copy(), none, none, np.zeros(0, dtype=bool)).matrices[0])

    def plan_gains(
        self, excess: ExcessCovariance, y: Array, input_std: Array, restarts: Mask, covariances: bool = False
    ) -> Gains:
        """Return the gains for the next samples, and advance `excess` past them.

        NaN in `y` (T, m) is missing. `input_std` (T, p) is the error of each imputed input; with no rows, all
        are known. At `restarts` (T,) a new run begins.
        """
        gains = self.allocate_gains(len(y), covariances)
        used = self.fill_gains(gains, excess, np.isnan(y, order="C"), input_std, restarts)
        return Gains(gains.indices, gains.matrices[:used], gains.log_dets[:used], gains.covariances[:used])

    def allocate_gains(self, length: int, covariances: bool = False) -> Gains:
        n = self.start.factors.shape[1]
        return Gains(
            np.zeros(length, dtype=np.int64),
            np.empty((length + 1, self._effects.shape[1], self._output_count)),
            np.empty(length + 1),
            np.empty(((length + 1) * covariances, n, n)),
        )

    def fill_gains(
        self, gains: Gains, excess: ExcessCovariance, missing: Mask, input_std: Array, restarts: Mask
    ) -> int:
        """`plan_gains` into existing tables. Return the number of their entries that it used."""
        return _plan_gains(
            self._effects, self._negligible, self._max_transient, *self.start, *excess, missing, input_std, restarts,
            *gains,
        )  # fmt: skip


@compile_kernel
def _eliminate_column(work: Array, top: int, stop: int, column: int, floor: float) -> bool:
    """Reflect rows top..stop-1 so that only `top` has an entry in `column`, unless its norm is below `floor`.

    The last row of `work` is scratch space.
    """
    norm = 0.0
    for i in range(top, stop):
        norm += work[i, column] * work[i, column]
    norm = np.sqrt(norm)
    if not norm > floor:
        return False
    if work[top, column] < 0:
        norm = -norm
    head = work[top, column] + norm
    scratch, width = len(work) - 1, work.shape[1]
    for j in range(width):
        work[scratch, j] = head * work[top, j]
    for i in range(top + 1, stop):
        weight = work[i, column]
        if weight:  # a triangular noise root leaves most rows out
            for j in range(width):
                work[scratch, j] += weight * work[i, j]
    scale = 1 / (norm * head)
    for i in range(top, stop):
        weight = scale * (head if i == top else work[i, column])
        if weight:
            for j in range(width):
                work[i, j] -= weight * work[scratch, j]
    if norm > 0:  # a positive pivot makes the whitening the inverse of the Cholesky factor
        for j in range(width):
            work[top, j] = -work[top, j]
    return True


@compile_kernel
def _find_complete_rows(missing: Mask, input_std: Array) -> Mask:
    """Return (T,) whether a row has every output, and no imputed input."""
    is_complete = np.empty(len(missing), dtype=np.bool_)
    for t in range(len(missing)):
        is_complete[t] = True
    flat = missing.reshape(missing.size)
    for index in range(len(flat)):
        if flat[index]:
            is_complete[index // missing.shape[1]] = False
    for t in range(len(input_std)):
        for i in range(input_std.shape[1]):
            if input_std[t, i] != 0:
                is_complete[t] = False
    return is_complete


@compile_kernel
def _plan_gains(
    effects: Array,
    negligible: Array,
    max_transient: int,
    start_factors: Array,
    start_counts: Indices,
    factors: Array,
    counts: Indices,
    missing: Mask,
    input_std: Array,
    restarts: Mask,
    indices: Indices,
    matrices: Array,
    log_dets: Array,
    covariances: Array,
) -> int:
    """Fill the tables of `Gains` by one square-root array step per time-varying row; return the entries used."""
    is_complete = _find_complete_rows(missing, input_std)
    n, m, width = factors.shape[1], missing.shape[1], effects.shape[1]
    p, negative = len(effects) - n - m, len(effects)  # the rows of N start at `negative`
    work, weights = np.empty((negative + n + 1, width)), np.empty(m)
    entry, reused_until, template, template_length = 0, 0, 0, 0
    # Step -1 has no excess covariance and no missing sample, so it gives the steady entry.
    for t in range(-1, len(missing)):
        rank = negative_rank = 0
        complete = True
        if t >= 0:
            if t < reused_until:
                continue
            if restarts[t]:
                # Complete runs all begin with the same gains, so the longest so far serves the shorter ones.
                stop = t
                while stop < len(missing) and (stop == t or not restarts[stop]):
                    if not is_complete[stop]:
                        break
                    stop += 1
                if t < stop < len(missing) and restarts[stop]:
                    if stop - t <= template_length:
                        for i in range(stop - t):
                            indices[t + i] = indices[template + i]
                        reused_until = stop
                        continue
                    template, template_length = t, stop - t
                for k in range(2):
                    counts[k], counts[2 + k] = start_counts[k], 0
                    for i in range(n):
                        for j in range(n):
                            factors[k, i, j] = start_factors[k, i, j]
            rank, negative_rank, complete = counts[0], counts[1], is_complete[t]
            if complete and rank + negative_rank == 0:
                continue
            indices[t] = entry

        for i in range(n if len(covariances) else 0):
            for j in range(n):
                total = 0.0
                for k in range(rank):
                    total += factors[0, k, i] * factors[0, k, j]
                for k in range(negative_rank):
                    total -= factors[1, k, i] * factors[1, k, j]
                covariances[entry, i, j] = total
        for i in range(rank + negative_rank):
            sign, source = (0, i) if i < rank else (1, i - rank)
            row = source + sign * negative
            for j in range(width):
                work[row, j] = 0.0
            for k in range(n):
                weight = factors[sign, source, k]
                for j in range(width):
                    work[row, j] += weight * effects[k, j]
        stop = rank
        for i in range(p + m):
            weight = 1.0 if i >= p else 0.0 if complete or not len(input_std) else input_std[t, i]
            if weight:
                for j in range(width):
                    work[stop, j] = weight * effects[n + i, j]
                stop += 1

        # Each observed output takes one pivot row, and gives one row of the whitening matrix.
        for i in range(width):
            for j in range(m):
                matrices[entry, i, j] = 0.0
        pivots: int = np.int64(0)  # type: ignore[assignment]  # a literal would compile the helper twice
        log_det = 0.0
        for i in range(m):
            floor = negligible[n + i]  # an output that repeats earlier ones leaves only their rounding error
            for k in range(pivots):
                floor += 1e-13 * abs(work[k, n + i])
            if (t >= 0 and missing[t, i]) or not _eliminate_column(work, pivots, stop, n + i, floor):
                continue
            if _eliminate_column(work, negative, negative + negative_rank, n + i, 0.0):
                ratio = work[negative, n + i] / work[pivots, n + i]  # a hyperbolic rotation subtracts N
                scale = 1 / np.sqrt(max(1 - ratio * ratio, 1e-16))
                for j in range(width):
                    first, second = work[pivots, j], work[negative, j]
                    work[pivots, j] = scale * (first - ratio * second)
                    work[negative, j] = scale * (second - ratio * first)
            log_det += 2 * np.log(abs(work[pivots, n + i]))
            for j in range(m):
                weights[j] = 1.0 if j == i else 0.0
            for k in range(pivots):
                weight = work[k, n + i]
                for j in range(m):
                    weights[j] -= weight * matrices[entry, n + k, j]
            weight = 1 / work[pivots, n + i]
            for j in range(m):
                matrices[entry, n + pivots, j] = weight * weights[j]
            pivots += 1
        for k in range(width):
            for i in range(0 if n <= k < n + m else pivots):
                weight = work[i, k]
                for j in range(m):
                    matrices[entry, k, j] += weight * matrices[entry, n + i, j]
        log_dets[entry] = log_det
        entry += 1
        if t < 0:
            continue

        # Fast modes soon forget their error, but each row keeps a share of the slowest until the rows are combined.
        if stop - pivots > n or counts[3] % COMPRESSION_INTERVAL == COMPRESSION_INTERVAL - 1:
            top = pivots
            for j in range(n):
                top += _eliminate_column(work, top, stop, j, negligible[j] if complete else 0.0)
            stop = top
        constant = complete and abs(log_det - log_dets[0]) < LOG_DET_TOLERANCE
        counts[2] = counts[2] + 1 if constant else 0
        counts[3] = counts[3] + 1 if complete else 0
        for k in range(2):
            kept = 0
            for i in range(negative if k else pivots, negative + negative_rank if k else stop):
                significant = False  # the effect of an old gap decays, and its row is then dropped
                for j in range(n):
                    factors[k, kept, j] = work[i, j]
                    significant |= abs(work[i, j]) > negligible[j]
                kept += significant
            counts[k] = kept if counts[2] <= n and counts[3] < max_transient else 0
    return entry


@compile_kernel
def apply_gains(
    system: Array,
    matrices: Array,
    indices: Indices,
    restarts: Mask,
    state: Array,
    u: Array,
    y: Array,
    regressors: Array,
    innovations: Array,
    residuals: Array,
) -> None:
    """Run the filter of `system` = [drift A B; y_offset C D] under planned gains, advancing `state` (n,).

    Fills `regressors` (T, 1 + n + p) with (1, x[t|t-1], u[t]), `innovations` (T, m), which are 0 where `y` is
    NaN, and `residuals` (T, m), the whitened innovations. The state is 0 at `restarts`.
    """
    n, m, p = len(state), y.shape[1], u.shape[1]
    last = n + m - 1
    mean = np.empty(n + m)  # of (x[t+1], y[t])
    update = np.empty(n + m)  # the correction of x[t+1], then the residuals
    for t in range(len(y)):
        regressors[t, 0] = 1.0
        for i in range(n):
            regressors[t, 1 + i] = 0.0 if restarts[t] else state[i]
        for i in range(p):
            regressors[t, 1 + n + i] = u[t, i]
        # Four rows at a time share each load. Past the end, the last row repeats.
        for i0 in range(0, n + m, 4):
            i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
            sum0 = sum1 = sum2 = sum3 = 0.0
            for j in range(1 + n + p):
                value = regressors[t, j]
                sum0 += system[i0, j] * value
                sum1 += system[i1, j] * value
                sum2 += system[i2, j] * value
                sum3 += system[i3, j] * value
            mean[i0], mean[i1], mean[i2], mean[i3] = sum0, sum1, sum2, sum3
        for i in range(m):
            innovations[t, i] = 0.0 if y[t, i] != y[t, i] else y[t, i] - mean[n + i]
        entry = indices[t]
        for i0 in range(0, n + m, 4):
            i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
            sum0 = sum1 = sum2 = sum3 = 0.0
            for j in range(m):
                value = innovations[t, j]
                sum0 += matrices[entry, i0, j] * value
                sum1 += matrices[entry, i1, j] * value
                sum2 += matrices[entry, i2, j] * value
                sum3 += matrices[entry, i3, j] * value
            update[i0], update[i1], update[i2], update[i3] = sum0, sum1, sum2, sum3
        for i in range(n):
            state[i] = mean[i] + update[i]
        for i in range(m):
            residuals[t, i] = update[n + i]
