"""The compiled square-root array algorithm behind `GainPlanner`.

The state covariance is the steady one plus an excess P'P - N'N. One step fills a work array whose rows are independent
unit sources of error, and whose columns are their effects on the next state (n) and on the outputs (m). Orthogonal
and hyperbolic transformations then make its output columns triangular:

```text
               x[t+1]   y[t]                x[t+1]  y[t]
excess       [ P A'     P C' ]            [ G       R ]     R'R = S, the covariance of the observed outputs
input error  [ s B'     s D' ]     -->    [ P_next  0 ]     gain = G' R^-T
noise        [ L'K'     L'   ]            [ 0       0 ]     L L' = the steady innovation covariance
negative     [ N A'     N C' ]            [ N_next  0 ]
```

The work array has n + p + m rows for the first three blocks, then n rows for N, then one scratch row.
Reference: Kailath, Sayed and Hassibi, *Linear Estimation* (2000), chapter 12.
"""

import numpy as np

from latentgym.core.runtime import compile_kernel, compile_step
from latentgym.core.validation import Array, Indices, Mask

LOG_DET_TOLERANCE = 1e-9  # the gains count as steady once log det S changes by less than this for n steps
COMPRESSION_INTERVAL = 16  # rows between two reductions of the excess covariance to its numerical rank
PIVOT_ROUNDING_ERROR = 1e-13  # relative to an output's entries in the earlier pivot rows

# The entries of `ExcessCovariance.counts`. The first two also index its `factors`.
POSITIVE = 0  # the rank of P
NEGATIVE = 1  # the rank of N
CONSTANT_STEPS = 2  # consecutive steps at a constant gain
COMPLETE_STEPS = 3  # consecutive complete samples


@compile_kernel
def fill_gain_tables(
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
    """Fill the tables of `Gains`, with one array step for each row whose gain is not the steady one.

    The tuples arrive unpacked, because numba dispatches on plain arrays several times faster.

    Args:
        effects: (n + p + m, width) the effect of each unit state, input and noise on the columns of the work array.
        negligible: (n + m,) the size below which an effect on a state or an output counts as zero.
        max_transient: the number of consecutive complete samples after which the excess is dropped.
        start_factors: `factors` at a restart.
        start_counts: `counts` at a restart.
        factors: (2, n, n) of the `ExcessCovariance`, advanced in place.
        counts: (4,) likewise.
        missing: (T, m) whether each output is missing.
        input_std: (T, p) the error of each imputed input, or no rows.
        restarts: (T,) whether a run begins.
        indices: the zeroed `Gains.indices`.
        matrices: receives `Gains.matrices`.
        log_dets: receives `Gains.log_dets`.
        covariances: receives `Gains.covariances`, unless it is empty.

    Returns:
        The number of table entries used.
    """
    n = factors.shape[1]
    m = missing.shape[1]
    zero: int = np.int64(0)  # type: ignore[assignment]  # a literal argument would compile each step twice
    negative_start = len(effects)
    work = np.empty((negative_start + n + 1, effects.shape[1]))
    is_complete = _find_complete_rows(missing, input_std)
    entry = zero
    template_start = template_length = reused_stop = 0
    # A step before the first sample, without excess covariance or missing outputs, gives the steady entry 0.
    for t in range(-1, len(missing)):
        is_sample = t >= 0
        stop = negative_rank = zero
        if is_sample:
            if t < reused_stop:
                continue
            if restarts[t]:
                # Complete runs all begin with the same gains, so the longest so far serves the shorter ones.
                run_length = _measure_complete_run(is_complete, restarts, t)
                if 0 < run_length <= template_length:
                    for i in range(run_length):
                        indices[t + i] = indices[template_start + i]
                    reused_stop = t + run_length
                    continue
                if run_length:
                    template_start = t
                    template_length = run_length
                _reset_excess(factors, counts, start_factors, start_counts)
            if is_complete[t] and counts[POSITIVE] + counts[NEGATIVE] == 0:
                continue
            indices[t] = entry
            negative_rank = counts[NEGATIVE]
            stop = _load_excess_rows(work, factors, counts, effects)
            if len(input_std):
                stop = _load_input_rows(work, stop, effects, n, input_std, t)
        if len(covariances):
            _expand_excess(factors, counts[POSITIVE] if is_sample else zero, negative_rank, covariances, entry)
        stop = _load_noise_rows(work, stop, effects, m)

        # Each observed output takes one pivot row, unless it follows exactly from earlier outputs. This loop is
        # not a step of its own, because numba would then update reference counts at every sample.
        pivot_count = zero
        log_det = 0.0
        _clear_entry(matrices, entry)
        for output in range(m):
            if is_sample and missing[t, output]:
                continue
            column = n + output
            threshold = negligible[column] + _estimate_rounding_error(work, pivot_count, column)
            if not _eliminate_column(work, pivot_count, stop, column, threshold):
                continue
            if negative_rank and _eliminate_column(work, negative_start, negative_start + negative_rank, column, 0.0):
                _rotate_hyperbolically(work, pivot_count, negative_start, column)
            log_det += 2 * np.log(abs(work[pivot_count, column]))
            _append_whitening_row(matrices, entry, work, pivot_count, n, output)
            pivot_count += 1
        _complete_gain_matrix(matrices, entry, work, pivot_count, n)
        log_dets[entry] = log_det
        entry += 1
        if not is_sample:
            continue

        # Fast modes soon forget their error, but each row keeps a share of the slowest until the rows are combined.
        if stop - pivot_count > n or counts[COMPLETE_STEPS] % COMPRESSION_INTERVAL == COMPRESSION_INTERVAL - 1:
            stop = _compress_rows(work, pivot_count, stop, n, negligible, is_complete[t])
        _store_excess(factors, counts, work, pivot_count, stop, negligible)
        is_constant = abs(log_det - log_dets[0]) < LOG_DET_TOLERANCE
        counts[CONSTANT_STEPS] = counts[CONSTANT_STEPS] + 1 if is_complete[t] and is_constant else 0
        counts[COMPLETE_STEPS] = counts[COMPLETE_STEPS] + 1 if is_complete[t] else 0
        if counts[CONSTANT_STEPS] > n or counts[COMPLETE_STEPS] >= max_transient:
            counts[POSITIVE] = 0
            counts[NEGATIVE] = 0
    return entry


@compile_step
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


@compile_step
def _measure_complete_run(is_complete: Mask, restarts: Mask, start: int) -> int:
    """Return the length of the run that begins at `start`; 0 if it has a gap, or if no restart ends it."""
    for t in range(start, len(restarts) - 1):
        if not is_complete[t]:
            break
        if restarts[t + 1]:
            return t + 1 - start
    return 0


@compile_step
def _reset_excess(factors: Array, counts: Indices, start_factors: Array, start_counts: Indices) -> None:
    """Set the excess covariance to that of the first sample of a run."""
    n = factors.shape[1]
    for sign in range(2):
        counts[sign] = start_counts[sign]
        for i in range(n):
            for j in range(n):
                factors[sign, i, j] = start_factors[sign, i, j]
    counts[CONSTANT_STEPS] = 0
    counts[COMPLETE_STEPS] = 0


@compile_step
def _expand_excess(factors: Array, positive_rank: int, negative_rank: int, covariances: Array, entry: int) -> None:
    """Set `covariances[entry]` (n, n) to P'P - N'N."""
    n = factors.shape[1]
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(positive_rank):
                total += factors[POSITIVE, k, i] * factors[POSITIVE, k, j]
            for k in range(negative_rank):
                total -= factors[NEGATIVE, k, i] * factors[NEGATIVE, k, j]
            covariances[entry, i, j] = total


@compile_step
def _load_excess_rows(work: Array, factors: Array, counts: Indices, effects: Array) -> int:
    """Write the rows P [A' C'] and N [A' C'] into their blocks of `work`, and return the number of the former."""
    width = work.shape[1]
    for sign in range(2):
        first_row = len(effects) if sign == NEGATIVE else 0
        for i in range(counts[sign]):
            row = first_row + i
            for j in range(width):
                work[row, j] = 0.0
            for k in range(factors.shape[2]):
                weight = factors[sign, i, k]
                for j in range(width):
                    work[row, j] += weight * effects[k, j]
    row_count: int = counts[POSITIVE]
    return row_count


@compile_step
def _load_input_rows(work: Array, stop: int, effects: Array, n: int, input_std: Array, t: int) -> int:
    """Append a row s [B' D'] at `stop` for each input with an error s at sample `t`, and return the new stop."""
    for i in range(input_std.shape[1]):
        deviation = input_std[t, i]
        if deviation:
            for j in range(work.shape[1]):
                work[stop, j] = deviation * effects[n + i, j]
            stop += 1
    return stop


@compile_step
def _load_noise_rows(work: Array, stop: int, effects: Array, m: int) -> int:
    """Append the m rows L' [K' I] at `stop`, and return the new stop."""
    first_source = len(effects) - m
    for i in range(m):
        for j in range(work.shape[1]):
            work[stop + i, j] = effects[first_source + i, j]
    return stop + m


@compile_step
def _clear_entry(matrices: Array, entry: int) -> None:
    """Set `matrices[entry]` to zero."""
    for i in range(matrices.shape[1]):
        for j in range(matrices.shape[2]):
            matrices[entry, i, j] = 0.0


@compile_step
def _estimate_rounding_error(work: Array, pivot_count: int, column: int) -> float:
    """Return the size of what the earlier pivots leave in `column` if its output repeats their outputs."""
    error = 0.0
    for pivot in range(pivot_count):
        error += PIVOT_ROUNDING_ERROR * abs(work[pivot, column])
    return error


@compile_step
def _eliminate_column(work: Array, top: int, stop: int, column: int, threshold: float) -> bool:
    """Reflect rows top..stop-1 so that only `top` has an entry in `column`, unless its norm is below `threshold`.

    The Householder reflection is I - v v' / (norm v[0]), where v is the column with its norm added to the first entry.
    Return whether it was applied.
    """
    norm = 0.0
    for i in range(top, stop):
        norm += work[i, column] * work[i, column]
    norm = np.sqrt(norm)
    if not norm > threshold:
        return False
    if work[top, column] < 0:
        norm = -norm
    head = work[top, column] + norm
    scratch = len(work) - 1  # receives v' work
    width = work.shape[1]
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


@compile_step
def _rotate_hyperbolically(work: Array, positive_row: int, negative_row: int, column: int) -> None:
    """Zero `column` in `negative_row`, and preserve a'a - b'b for the positive row a and the negative row b."""
    ratio = work[negative_row, column] / work[positive_row, column]
    scale = 1 / np.sqrt(max(1 - ratio * ratio, 1e-16))  # rounding can take the ratio of a singular pair past 1
    for j in range(work.shape[1]):
        positive = work[positive_row, j]
        negative = work[negative_row, j]
        work[positive_row, j] = scale * (positive - ratio * negative)
        work[negative_row, j] = scale * (negative - ratio * positive)


@compile_step
def _append_whitening_row(matrices: Array, entry: int, work: Array, pivot: int, n: int, output: int) -> None:
    """Write row `pivot` of R^-T into the zero row `n + pivot` of `matrices[entry]`, by forward substitution."""
    m = matrices.shape[2]
    column = n + output
    inverse_pivot = 1 / work[pivot, column]
    for j in range(m):
        total = 1.0 if j == output else 0.0
        for k in range(pivot):
            total -= work[k, column] * matrices[entry, n + k, j]
        matrices[entry, n + pivot, j] = inverse_pivot * total


@compile_step
def _complete_gain_matrix(matrices: Array, entry: int, work: Array, pivot_count: int, n: int) -> None:
    """Write the gain G' R^-T into the rows of `matrices[entry]` before and after the m rows that hold R^-T."""
    m = matrices.shape[2]
    for row in range(work.shape[1]):
        if n <= row < n + m:
            continue
        for pivot in range(pivot_count):
            weight = work[pivot, row]
            for j in range(m):
                matrices[entry, row, j] += weight * matrices[entry, n + pivot, j]


@compile_step
def _compress_rows(work: Array, top: int, stop: int, n: int, negligible: Array, is_truncated: bool) -> int:
    """Reduce rows top..stop-1 to at most n by a QR decomposition of the state columns, and return the new stop.

    If `is_truncated`, a column whose remainder is negligible takes no row.
    """
    for column in range(n):
        threshold = negligible[column] if is_truncated else 0.0
        if _eliminate_column(work, top, stop, column, threshold):
            top += 1
    return top


@compile_step
def _store_excess(factors: Array, counts: Indices, work: Array, start: int, stop: int, negligible: Array) -> None:
    """Copy the next P from rows start..stop-1 of `work`, and the next N from its block, without negligible rows."""
    n = factors.shape[1]
    for sign in range(2):
        if sign == NEGATIVE:
            start = len(work) - 1 - n
            stop = start + counts[NEGATIVE]
        rank = 0
        for row in range(start, stop):
            is_significant = False
            for j in range(n):
                factors[sign, rank, j] = work[row, j]
                is_significant |= abs(work[row, j]) > negligible[j]
            if is_significant:
                rank += 1
        counts[sign] = rank
