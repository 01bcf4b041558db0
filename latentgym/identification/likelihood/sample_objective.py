"""The exact likelihood on the samples, for slow predictors, short runs and gaps.

It runs the same filter as a fitted model does. Each run starts from a diffuse state, and its first rows serve
only to determine that state, so neither a transient nor the start is taken for dynamics.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_cholesky, compute_triangular_factor, invert_triangular
from latentgym.core.recursion import iterate_chunks
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset, fill_ranges, find_true_ranges
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.objective import Evaluation, Linearization, Objective
from latentgym.identification.likelihood.realization import Realization, normalize_basis, scale_noise
from latentgym.identification.likelihood.sensitivities import (
    accumulate_gradient,
    propagate_gain_sensitivities,
    propagate_sensitivities,
)
from latentgym.statespace.filtering import run_planned_filter
from latentgym.statespace.missing_inputs import impute_inputs
from latentgym.statespace.square_root_filter import (
    ExcessCovariance,
    GainPlanner,
    Gains,
    count_transient_rows,
    make_excess_covariance,
)

SEGMENT_ROWS = 2**15  # a longer run is filtered in parts, each from a diffuse state, which bounds the memory
MIN_RESTART_PAUSE = 200  # rows without any output, after which the state is diffuse again
DIFFUSE_SCALE = 100.0  # the prior's deviation, relative to the distance of the first outputs from the offset
MAX_NEGLIGIBLE_GAP_SHARE = 0.04  # of the rows; up to this, the innovation covariance has its closed form
MIN_PROFILED_RUN_LENGTH = 100
MAX_PROFILED_RUNS = 5
MAX_TRANSIENT_WORK = 2e7  # per run, in each of the search's many passes
# In output-normal form, an error of the state adds about its square to the cost. A smaller one is dropped.
STATE_TOLERANCE = 1e-3
TYPICAL_TRANSIENT_ROWS = 300
MIN_BURN_IN = 8
SAMPLE_ROWS = 1000
MAX_INFORMATION_WORK = 4e7  # past this, the information matrix comes from a few blocks of rows; the gradient never does
INFORMATION_BLOCKS = 4
MIN_INFORMATION_ROWS = 1000
INFORMATION_ROWS_PER_PARAMETER = 20
MAX_SCALE_MISMATCH = 0.2  # with gaps, a noise level that is further off is corrected before the optimiser's step
ROW_OVERHEAD = 150  # multiplications that the loop over one row is worth


class FilterSegment(NamedTuple):
    """The filter's pass over consecutive rows.

    Attributes:
        rows: the T rows of the dataset.
        gains: the gain at each of them.
        input_std: (T, p) the error of each imputed input; without rows if none is imputed.
        regressors: (T, 1 + n + p) holds (1, x[t|t-1], u[t]).
        innovations: (T, m), with 0 where an output is missing.
        residuals: (T, m) uncorrelated, with unit variance. Those of the measured outputs come first in each row.
    """

    rows: slice
    gains: Gains
    input_std: Array
    regressors: Array
    innovations: Array
    residuals: Array


class CostTerms(NamedTuple):
    """Sums over the scored rows.

    Attributes:
        log_det: of the covariances of the innovations.
        gram: (m, m) of the residuals.
        value_count: the number of residuals.
        sample: see `Evaluation`.
    """

    log_det: float
    gram: Array
    value_count: int
    sample: Array


class SampleObjective(Objective):
    """The likelihood of `dataset`, given the first `burn_in` rows with outputs after each restart.

    Attributes:
        restarts: (N,) the rows at which the state is diffuse.
        scored: (N,) the rows that count in the cost.
    """

    def __init__(self, dataset: Dataset, burn_in: int) -> None:
        self.dataset = dataset
        self.burn_in = burn_in
        self.redundancy = dataset.redundancy
        self._boundaries = [*_split_rows(dataset), len(dataset)]
        self.restarts: Mask = dataset.restarts.copy()
        self.restarts[self._boundaries[:-1]] = True
        self.scored: Mask = np.ones(len(dataset), dtype=bool)
        if dataset.has_gaps:
            self.has_free_covariance = bool(1 - dataset.count_windows(1) / len(dataset) > MAX_NEGLIGIBLE_GAP_SHARE)
            self.scored = ~np.isnan(dataset.y).all(axis=1)
            self.restarts[_find_pause_ends(self.scored, self.restarts)] = True
        burn_in_rows = _find_burn_in_rows(self.scored, self.restarts & self.scored, burn_in)
        self.scored[burn_in_rows] = False
        self.count = int(np.count_nonzero(self.scored))
        # Integrating out a diffuse state rewards a plant pole for hiding behind a noise pole, so in long runs the
        # state is maximised out instead. In short runs that would bias the noise model (Neyman and Scott, 1948).
        # In many runs it would reward each spare state with a free parameter per run.
        run_count = len(burn_in_rows)
        has_few_long_runs = run_count <= MAX_PROFILED_RUNS and self.count >= MIN_PROFILED_RUN_LENGTH * run_count
        self._is_profiled = has_few_long_runs and not self.has_free_covariance
        first_outputs = dataset.y[burn_in_rows[:, :2].ravel()]
        self._first_outputs = np.where(np.isnan(first_outputs), 0.0, first_outputs)

    def run_filter(self, model: Realization, covariances: bool = False) -> Iterator[FilterSegment]:
        """Yield the pass of an output-normal `model` in segments, with `Gains.covariances` if `covariances`."""
        dataset = self.dataset
        system = np.ascontiguousarray(model.matrix[:, : -model.m])
        start = self._make_diffuse_prior(model)
        planner = GainPlanner(
            system[:, 1:], model.noise, start, transient_work=MAX_TRANSIENT_WORK, state_tolerance=STATE_TOLERANCE
        )
        for first, stop in pairwise(self._boundaries):
            rows = slice(first, stop)
            restarts = self.restarts[rows]
            u, y = dataset.contiguous_u[rows], dataset.contiguous_y[rows]
            u, input_std = impute_inputs(u, np.ones(model.p), dataset.input_correlation, restarts)
            gains = planner.plan_gains(start.copy(), y, input_std, restarts, covariances)
            signals = run_planned_filter(system, gains, np.zeros(model.order), u, y, restarts)
            yield FilterSegment(rows, gains, input_std, *signals)

    def _make_diffuse_prior(self, model: Realization) -> ExcessCovariance:
        """Return a prior of the state that is wide enough to explain the first outputs of every run."""
        deviations = self._first_outputs - model.matrix[model.order :, 0]
        distance = np.abs(invert_triangular(model.root, lower=True).dot(deviations.T)).max()
        return make_excess_covariance(DIFFUSE_SCALE * (1 + distance) * np.eye(model.order))

    def fill_gaps(self, model: Realization) -> Array:
        """Return the dataset's signals (N, p + m), with the expectations of `model` where they are missing."""
        signals = self.dataset.signals.copy()
        if not self.dataset.has_gaps:
            return signals
        for segment in self.run_filter(model):
            outputs = segment.regressors @ model.matrix[model.order :, : -model.m].T
            expected = np.hstack([segment.regressors[:, 1 + model.order :], outputs])
            np.copyto(signals[segment.rows], expected, where=np.isnan(signals[segment.rows]))
        return signals

    @cached_property
    def _missing_counts(self) -> Indices:
        """(m,): the scored rows that lack each residual."""
        if not self.dataset.has_gaps:
            return np.zeros(self.dataset.m, dtype=np.int64)
        # The residuals of the measured outputs come first in each row.
        is_missing = np.sort(np.isnan(self.dataset.y[self.scored]), axis=1)
        return np.asarray(is_missing.sum(axis=0))

    def compute_cost(self, model: Realization) -> CostTerms:
        """Return the terms of the cost of an output-normal `model`."""
        log_det = 0.0
        gram = np.zeros((model.m, model.m))
        samples = []
        stride = max(self.count // SAMPLE_ROWS, 1)
        for segment in self.run_filter(model):
            scored = np.flatnonzero(self.scored[segment.rows])
            if self._is_profiled:
                log_det += len(scored) * float(segment.gains.log_dets[0])
            else:
                log_det += float(segment.gains.log_dets[segment.gains.indices[scored]].sum())
            residuals = segment.residuals.take(scored, axis=0)
            gram += residuals.T @ residuals
            samples.append(segment.regressors.take(scored[::stride], axis=0))
        if not self.has_free_covariance:  # the closed form counts a missing residual at its expected square
            gram += np.diag(self._missing_counts)
        value_count = self.count * model.m - int(self._missing_counts.sum())
        sample = np.concatenate(samples)
        return CostTerms(log_det, gram, value_count, compute_triangular_factor(sample) / len(sample) ** 0.5)

    def _whiten_resolution(self, model: Realization) -> Array:
        """Return a root (m, m) of what the outputs' resolution adds to the covariance of the residuals."""
        return np.asarray(invert_triangular(model.root, lower=True) * self.dataset.resolution[model.p :])

    def _compute_floored_cost(self, model: Realization) -> CostTerms:
        """Return `compute_cost` with noise at the outputs' resolution, which keeps it finite on noise-free data."""
        terms = self.compute_cost(model)
        floor = self._whiten_resolution(model)
        return terms._replace(gram=terms.gram + self.count * floor.dot(floor.T))

    def evaluate(self, model: Realization) -> Evaluation:
        """See `Objective.evaluate`."""
        model = normalize_basis(model, len(self.dataset))
        terms = self._compute_floored_cost(model)
        if not self.has_free_covariance:
            scale = compute_cholesky(terms.gram / self.count).T
            cost = terms.log_det + 2 * self.count * float(np.log(scale.diagonal()).sum())
            return Evaluation(scale_noise(model, scale), cost, terms.sample)
        mismatch = terms.gram.trace() / terms.value_count
        if abs(np.log(mismatch)) >= MAX_SCALE_MISMATCH:
            model = scale_noise(model, mismatch**0.5 * np.eye(model.m))
            terms = self._compute_floored_cost(model)
        return Evaluation(model, terms.log_det + float(terms.gram.trace()) - terms.value_count, terms.sample)

    def linearize(self, directions: Directions) -> Linearization:
        """See `Objective.linearize`."""
        model = directions.model
        n, m, k = model.order, model.m, directions.size
        left, right = directions.flatten()
        is_used = self._select_information_rows(n, k)
        gradient = np.zeros(model.matrix.shape)
        information = np.zeros((k, k))
        for segment in self.run_filter(model, covariances=True):
            weighted = self._weight_innovations(segment, n)
            gradient += self._compute_gradient(model, segment, weighted)
            for start, stop in zip(*find_true_ranges(is_used[segment.rows]), strict=True):
                information += self._compute_information(model, segment, weighted, slice(start, stop), left, right)
        if self.has_free_covariance:  # the resolution's share of the cost
            floor = self._whiten_resolution(model)
            gradient[n:, -m:] -= self.count * invert_triangular(model.root, lower=True).T @ floor @ floor.T
        used_share = np.count_nonzero(is_used & self.scored) / self.count
        return Linearization(directions, directions.project_gradient(gradient), information / max(used_share, 1e-9))

    def _select_information_rows(self, order: int, parameter_count: int) -> Mask:
        """Return (N,) the rows behind the information matrix: evenly spaced blocks, which may cover all."""
        length = len(self.dataset)
        block_length = self._count_information_rows(order, parameter_count) // INFORMATION_BLOCKS
        starts = np.linspace(0, max(length - block_length, 0), INFORMATION_BLOCKS).astype(np.int64)
        return fill_ranges(length, starts, starts + block_length + 1)

    def estimate_step_work(self, order: int) -> float:
        """See `Objective.estimate_step_work`."""
        dataset = self.dataset
        size = order + dataset.m
        parameter_count = order * (2 * dataset.m + dataset.p) + dataset.m
        transient_rows = min(count_transient_rows(size, MAX_TRANSIENT_WORK), TYPICAL_TRANSIENT_ROWS)
        varying_rows = len(dataset) if dataset.has_gaps else transient_rows * min(len(dataset.run_starts), 8)
        pass_work = len(dataset) * (2 * size * (size + dataset.p) + ROW_OVERHEAD)
        pass_work += min(varying_rows, len(dataset)) * (3 * size**3 + 4 * ROW_OVERHEAD)
        information_rows = min(self._count_information_rows(order, parameter_count), len(dataset))
        return 4 * pass_work + information_rows * self._estimate_row_work(order, parameter_count)

    def _estimate_row_work(self, order: int, parameter_count: int) -> float:
        """Return the multiplications that one row adds to the information matrix."""
        m = self.dataset.m
        size = order + m
        work = size**2 + (1 + size + self.dataset.p + m * parameter_count / 2) / 3
        if self.has_free_covariance:
            work += size**2 * (2 * order + 6)
        return parameter_count * work + ROW_OVERHEAD

    def _count_information_rows(self, order: int, parameter_count: int) -> int:
        affordable = int(MAX_INFORMATION_WORK / self._estimate_row_work(order, parameter_count))
        return max(affordable, INFORMATION_ROWS_PER_PARAMETER * parameter_count // self.dataset.m, MIN_INFORMATION_ROWS)

    @staticmethod
    def _weight_innovations(segment: FilterSegment, n: int) -> Array:
        """Return S^-1 v (T, m), where S is the covariance of the innovation v."""
        gains = segment.gains
        weighted: Array = segment.residuals @ gains.matrices[0, n:]
        varying = np.flatnonzero(gains.indices)
        whitenings = gains.matrices[gains.indices[varying], n:]
        weighted[varying] = np.einsum("ti,tij->tj", segment.residuals[varying], whitenings)
        return weighted

    def _compute_gradient(self, model: Realization, segment: FilterSegment, weighted: Array) -> Array:
        """Return the derivative of half the cost by each entry of `model.matrix`."""
        n, m = model.order, model.m
        gains = segment.gains
        scored = self.scored[segment.rows]
        adjoints = np.empty((len(weighted), n + m))
        gradient = np.zeros(model.matrix.shape)
        accumulate_gradient(
            np.ascontiguousarray(model.matrix),
            gains.matrices,
            gains.covariances,
            gains.indices,
            self.restarts[segment.rows],
            scored,
            not self._is_profiled,
            segment.input_std,
            weighted,
            adjoints,
            gradient,
        )
        gradient[:, :-m] += adjoints.T @ segment.regressors
        # At the steady gain, the derivative through J has a closed form.
        is_steady = gains.indices == 0
        steady_weighted = np.where(is_steady[:, None], weighted, 0.0)
        gradient[:, -m:] += (adjoints.T @ steady_weighted) @ model.root
        steady_log_det_count = np.count_nonzero(scored if self._is_profiled else scored & is_steady)
        gradient[n:, -m:] += steady_log_det_count * invert_triangular(model.root, lower=True).T
        return gradient

    def _compute_information(
        self, model: Realization, segment: FilterSegment, weighted: Array, block: slice, left: Array, right: Array
    ) -> Array:
        """Return Fisher's information (k, k) from the rows `block` of a segment, along `Directions.flatten()`."""
        n, m, k = model.order, model.m, left.shape[1]
        gains = segment.gains
        matrix = np.ascontiguousarray(model.matrix)
        dynamics = np.ascontiguousarray(matrix[:, 1 : 1 + n])
        restarts = self.restarts[segment.rows]
        scored = self.scored[segment.rows]
        information = np.zeros((k, k))
        state_change = np.zeros((n, k))
        covariance_change = np.zeros((n, n, k))
        for chunk in iterate_chunks(block.stop - block.start, (n + m) * k):
            rows = slice(block.start + chunk.start, block.start + chunk.stop)
            row_count = rows.stop - rows.start
            indices = gains.indices[rows]
            signals = segment.regressors[rows] @ right[:-m]
            if self.has_free_covariance:
                forcing = np.empty((row_count, n, k))
                variance_jacobian = np.empty((row_count, m, m, k))
                propagate_gain_sensitivities(
                    matrix,
                    gains.matrices,
                    gains.covariances,
                    indices,
                    restarts[rows],
                    segment.input_std[rows],
                    segment.residuals[rows],
                    left,
                    right,
                    covariance_change,
                    forcing,
                    variance_jacobian,
                )
                information += _compute_scored_gram(variance_jacobian, scored[rows]) / 2
            else:
                # Without gaps, the gains' own change matters only in each run's transient, and is left out.
                forcing = np.empty((0, n, k))
                signals += weighted[rows] @ (model.root @ right[-m:])
            jacobian = np.empty((row_count, m, k))
            propagate_sensitivities(
                dynamics, gains.matrices, indices, restarts[rows], left, signals, forcing, state_change, jacobian
            )
            information += _compute_scored_gram(jacobian, scored[rows])
        return information


def _compute_scored_gram(jacobian: Array, scored: Mask) -> Array:
    """Return the Gram matrix (k, k) of the `scored` rows of `jacobian` (T, ..., k), and set the others to zero."""
    jacobian[~scored] = 0.0
    rows = jacobian.reshape(-1, jacobian.shape[-1])
    return np.asarray(rows.T @ rows)


def _find_pause_ends(is_measured: Mask, restarts: Mask) -> Indices:
    """Return the first measured row after each pause that is long, or in which a diffuse state would have decayed."""
    starts, stops = find_true_ranges(~is_measured, restarts)
    needs_restart = (stops - starts >= MIN_RESTART_PAUSE) | restarts[starts]
    return stops[needs_restart & (stops < len(is_measured))]


def _find_burn_in_rows(is_measured: Mask, restarts: Mask, burn_in: int) -> Indices:
    """Return (restarts, burn_in) the first measured rows from each restart on. Past the end, the last row repeats."""
    measured_rows = np.concatenate((np.flatnonzero(is_measured), [len(is_measured) - 1]))
    positions = np.searchsorted(measured_rows, np.flatnonzero(restarts))[:, None] + np.arange(burn_in)
    return np.asarray(measured_rows.take(positions, mode="clip"))


def _split_rows(dataset: Dataset) -> list[int]:
    """Return the first row of each segment. A segment ends between runs where it can."""
    boundaries = [0]
    while len(dataset) - boundaries[-1] > SEGMENT_ROWS * 1.25:
        limit = boundaries[-1] + SEGMENT_ROWS
        run_start = int(dataset.run_starts[np.searchsorted(dataset.run_starts, limit, side="right") - 1])
        boundaries.append(run_start if run_start > boundaries[-1] else limit)
    return boundaries


def make_sample_objective(dataset: Dataset, order: int) -> SampleObjective:
    """Return the objective whose burn-in determines about `order` states, but is at most a third of a typical run."""
    lengths = np.sort(dataset.run_stops - dataset.run_starts)
    typical_length = int(lengths[(len(lengths) - 1) // 2])
    required = max(ceil(order / dataset.m) + 4, MIN_BURN_IN)
    return SampleObjective(dataset, max(min(required, typical_length // 3), 1))
