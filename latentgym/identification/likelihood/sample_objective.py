"""The exact likelihood on the samples, for slow predictors, short runs and gaps.

It runs the same filter as a fitted model does. Each run starts from a diffuse state, and its first rows serve
only to determine that state, so neither a transient nor the start is taken for dynamics.
"""

from bisect import bisect
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from latentgym.core.limits import MAX_ORDER
from latentgym.core.linalg import compute_cholesky, compute_triangular_factor, invert_triangular
from latentgym.core.recursion import iterate_chunks
from latentgym.core.validation import Array, Mask
from latentgym.identification.budget import WorkBudget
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
MAX_PASS_SHARE = 0.015
MIN_BURN_IN = 8
SAMPLE_ROWS = 1000
MAX_INFORMATION_WORK = 4e7  # past this, the information matrix comes from a few blocks of rows; the gradient never does
INFORMATION_BLOCKS = 4
MIN_INFORMATION_ROWS = 1000
MAX_SCALE_MISMATCH = 0.2  # with gaps, a noise level that is further off is corrected before the optimiser's step
ROW_OVERHEAD = 150  # multiplications that the loop over one row is worth


class FilterSegment(NamedTuple):
    """The filter's pass over consecutive rows."""

    rows: slice
    gains: Gains
    input_std: Array
    regressors: Array  # (T, 1 + n + p): (1, x[t|t-1], u[t])
    innovations: Array  # (T, m); 0 where missing
    residuals: Array  # (T, m): uncorrelated, with unit variance


class SampleObjective(Objective):
    """`burn_in` rows with outputs at the start of each run are not scored."""

    def __init__(self, dataset: Dataset, burn_in: int, budget: WorkBudget) -> None:
        self.dataset, self.burn_in, self.budget = dataset, burn_in, budget
        missing_share = np.isnan(dataset.signals).any(axis=1).mean() if dataset.has_gaps else 0.0
        self.has_free_covariance = bool(missing_share > MAX_NEGLIGIBLE_GAP_SHARE)
        length = len(dataset)
        self.restarts: Mask = dataset.restarts.copy()
        self.redundancy = dataset.redundancy
        self._boundaries = [*_split_rows(dataset), length]
        self.restarts[self._boundaries[:-1]] = True
        self.scored: Mask = ~np.isnan(dataset.y).all(axis=1) if dataset.has_gaps else np.ones(length, dtype=bool)
        if dataset.has_gaps:
            starts, stops = find_true_ranges(~self.scored)
            self.restarts[stops[(stops - starts >= MIN_RESTART_PAUSE) & (stops < length)]] = True
            measured = np.append(np.flatnonzero(self.scored), length - 1)
            first = np.searchsorted(measured, np.flatnonzero(self.restarts))[:, None] + np.arange(burn_in)
            first = measured[first.clip(max=len(measured) - 1)]
        else:
            first = np.minimum(np.flatnonzero(self.restarts)[:, None] + np.arange(burn_in), length - 1)
        self.scored[first] = False
        self.count = int(np.count_nonzero(self.scored))
        # Integrating out a diffuse state rewards a plant pole for hiding behind a noise pole, so in long runs the
        # state is maximised out instead. In short runs that would bias the noise model (Neyman and Scott, 1948).
        # In many runs it would reward each spare state with a free parameter per run.
        self._is_profiled = not self.has_free_covariance and self.count >= MIN_PROFILED_RUN_LENGTH * len(first)
        self._is_profiled &= len(first) <= MAX_PROFILED_RUNS
        self._first_outputs = np.nan_to_num(dataset.y[first[:, :2].ravel()])

    def run_filter(self, model: Realization, covariances: bool = False) -> Iterator[FilterSegment]:
        """Yield the pass of an output-normal `model` over the dataset, in segments."""
        n, p, m, dataset = model.order, model.p, model.m, self.dataset
        system = np.ascontiguousarray(model.matrix[:, :-m])
        distance = np.abs(invert_triangular(model.root, lower=True).dot((self._first_outputs - system[n:, 0]).T)).max()
        start = make_excess_covariance(DIFFUSE_SCALE * (1 + distance) * np.eye(n))
        planner = GainPlanner(system[:, 1:], model.noise, start, transient_work=MAX_TRANSIENT_WORK)
        for first, stop in zip(self._boundaries, self._boundaries[1:], strict=False):
            rows = slice(first, stop)
            restarts, y = self.restarts[rows], np.ascontiguousarray(dataset.y[rows])
            u, input_std = impute_inputs(dataset.u[rows], np.ones(p), dataset.input_correlation, restarts)
            gains = planner.plan_gains(start.copy(), y, input_std, restarts, covariances)
            regressors, innovations, residuals = run_planned_filter(system, gains, np.zeros(n), u, y, restarts)
            varying_work = len(gains.log_dets) * ((n + m) ** 2 * (n + 4 * m) + 4 * ROW_OVERHEAD)
            self.budget.spend(len(y) * (2 * model.matrix.size + ROW_OVERHEAD) + varying_work * (1 + 4 * covariances), n)
            yield FilterSegment(rows, gains, input_std, regressors, innovations, residuals)

    def compute_cost(self, model: Realization) -> tuple[float, Array, int, Array]:
        """Return the sum of log det S, the residuals' Gram matrix (m, m), their number, and `Evaluation.sample`."""
        log_det, gram, value_count, samples = 0.0, np.zeros((model.m, model.m)), 0, []
        for segment in self.run_filter(model):
            scored = np.flatnonzero(self.scored[segment.rows])
            residuals = segment.residuals.take(scored, axis=0)
            log_det += float(segment.gains.log_dets[segment.gains.indices[scored] * (not self._is_profiled)].sum())
            gram += residuals.T @ residuals
            value_count += residuals.size
            if self.dataset.has_gaps:  # the residuals of the measured outputs come first in each row
                missing = np.sort(np.isnan(self.dataset.y[segment.rows][scored]), axis=1).sum(axis=0)
                value_count -= int(missing.sum())
                gram += np.diag(missing * (not self.has_free_covariance))
            samples.append(segment.regressors[scored[:: max(self.count // SAMPLE_ROWS, 1)]])
        sample = np.concatenate(samples)
        return log_det, gram, value_count, compute_triangular_factor(sample) / len(sample) ** 0.5

    def evaluate(self, model: Realization) -> Evaluation:
        model = normalize_basis(model, len(self.dataset))
        resolution = self.dataset.resolution[model.p :]
        for may_rescale in (True, False):
            log_det, gram, value_count, sample = self.compute_cost(model)
            floor = invert_triangular(model.root, lower=True) * resolution
            gram += self.count * floor.dot(floor.T)
            if not self.has_free_covariance:
                scale = compute_cholesky(gram / self.count).T
                cost = log_det + 2 * self.count * float(np.log(scale.diagonal()).sum())
                return Evaluation(scale_noise(model, scale), cost, sample)
            mismatch = gram.trace() / value_count
            if not may_rescale or abs(np.log(mismatch)) < MAX_SCALE_MISMATCH:
                break
            model = scale_noise(model, mismatch**0.5 * np.eye(model.m))
        return Evaluation(model, log_det + float(gram.trace()) - value_count, sample)

    def linearize(self, directions: Directions) -> Linearization:
        model, k = directions.model, directions.size
        n, m, length = model.order, model.m, len(self.dataset)
        left, right = directions.flatten()
        row_work = k * ((n + m) ** 2 + (model.matrix.shape[1] + m * k / 2) / 3) + ROW_OVERHEAD
        row_work += k * (n + m) ** 2 * (2 * n + 6) * self.has_free_covariance
        block = max(int(MAX_INFORMATION_WORK / row_work), 20 * k // m, MIN_INFORMATION_ROWS) // INFORMATION_BLOCKS
        block_starts = np.linspace(0, max(length - block, 0), INFORMATION_BLOCKS).astype(np.int64)
        used = fill_ranges(length, block_starts, block_starts + block + 1)
        gradient, information = np.zeros(model.matrix.shape), np.zeros((k, k))
        for segment in self.run_filter(model, covariances=True):
            weighted = self._weight_innovations(segment, n)
            gradient += self._compute_gradient(model, segment, weighted)
            self.budget.spend(4.0 * (n + m) ** 3 * np.count_nonzero(segment.gains.indices), n)  # the gains' adjoint
            for start, stop in zip(*find_true_ranges(used[segment.rows]), strict=True):
                information += self._compute_information(model, segment, weighted, slice(start, stop), left, right)
        self.budget.spend(row_work * int(used.sum()), n)
        if self.has_free_covariance:  # the resolution's share of the cost
            whitening = invert_triangular(model.root, lower=True)
            floor = whitening * self.dataset.resolution[model.p :]
            gradient[n:, -m:] -= self.count * whitening.T @ floor @ floor.T
        share = np.count_nonzero(used & self.scored) / self.count
        return Linearization(directions, directions.project_gradient(gradient), information / max(share, 1e-9))

    @staticmethod
    def _weight_innovations(segment: FilterSegment, n: int) -> Array:
        """Return S^-1 v (T, m), where S is the covariance of the innovation v."""
        gains, varying = segment.gains, np.flatnonzero(segment.gains.indices)
        weighted: Array = segment.residuals @ gains.matrices[0, n:]
        weighted[varying] = np.einsum(
            "ti,tij->tj", segment.residuals[varying], gains.matrices[gains.indices[varying], n:]
        )
        return weighted

    def _compute_gradient(self, model: Realization, segment: FilterSegment, weighted: Array) -> Array:
        """Return the derivative of half the cost by each entry of `model.matrix`."""
        n, m, gains, scored = model.order, model.m, segment.gains, self.scored[segment.rows]
        adjoints, gradient = np.empty((len(weighted), n + m)), np.zeros(model.matrix.shape)
        accumulate_gradient(
            np.ascontiguousarray(model.matrix), gains.matrices, gains.covariances, gains.indices,
            self.restarts[segment.rows], scored, not self._is_profiled, segment.input_std, weighted, adjoints, gradient,
        )  # fmt: skip
        gradient[:, :-m] += adjoints.T @ segment.regressors
        # At the steady gain, the derivative through J has a closed form.
        steady = gains.indices == 0
        gradient[:, -m:] += adjoints.T @ ((weighted * steady[:, None]) @ model.root)
        gradient[n:, -m:] += (
            np.count_nonzero((steady | self._is_profiled) & scored) * invert_triangular(model.root, lower=True).T
        )
        return gradient

    def _compute_information(
        self, model: Realization, segment: FilterSegment, weighted: Array, block: slice, left: Array, right: Array
    ) -> Array:
        """Return Fisher's information from the rows `block` of a segment."""
        n, m, k, gains = model.order, model.m, left.shape[1], segment.gains
        matrix, restarts, scored = (
            np.ascontiguousarray(model.matrix),
            self.restarts[segment.rows],
            self.scored[segment.rows],
        )
        dynamics = np.ascontiguousarray(matrix[:, 1 : 1 + n])
        information, state, covariance_change = np.zeros((k, k)), np.zeros((n, k)), np.zeros((n, n, k))
        for chunk in iterate_chunks(block.stop - block.start, (n + m) * k):
            rows = slice(block.start + chunk.start, block.start + chunk.stop)
            indices, count = gains.indices[rows], rows.stop - rows.start
            signals, jacobian = segment.regressors[rows] @ right[:-m], np.empty((count, m, k))
            forcing = np.empty((count * self.has_free_covariance, n, k))
            if self.has_free_covariance:
                variances = np.empty((count, m, m, k))
                propagate_gain_sensitivities(
                    matrix, gains.matrices, gains.covariances, indices, restarts[rows], segment.input_std[rows],
                    segment.residuals[rows], left, right, covariance_change, forcing, variances,
                )  # fmt: skip
                variances = variances[scored[rows]].reshape(-1, k)
                information += variances.T @ variances / 2
            else:
                # Without gaps, the gains' own change matters only in each run's transient, and is left out.
                signals += weighted[rows] @ (model.root @ right[-m:])
            propagate_sensitivities(
                dynamics, gains.matrices, indices, restarts[rows], left, signals, forcing, state, jacobian
            )
            jacobian[~scored[rows]] = 0.0
            information += jacobian.reshape(-1, k).T @ jacobian.reshape(-1, k)
        return information


def _split_rows(dataset: Dataset) -> list[int]:
    """Return the first row of each segment. A segment ends between runs where it can."""
    boundaries = [0]
    while len(dataset) - boundaries[-1] > SEGMENT_ROWS * 1.25:
        limit = boundaries[-1] + SEGMENT_ROWS
        run_start = int(dataset.run_starts[np.searchsorted(dataset.run_starts, limit, side="right") - 1])
        boundaries.append(run_start if run_start > boundaries[-1] else limit)
    return boundaries


def choose_burn_in(dataset: Dataset, order: int) -> int:
    """Return enough rows to determine the state of a model near that order, but at most a third of a typical run."""
    typical_length = int(np.median(dataset.run_stops - dataset.run_starts))
    return max(min(max(-(-order // dataset.m) + 4, MIN_BURN_IN), typical_length // 3), 1)


def estimate_evaluation_work(dataset: Dataset, order: int) -> float:
    """Return the multiplications in one pass of a model with a slow predictor."""
    size = order + dataset.m
    varying_rows = min(len(dataset), count_transient_rows(size, MAX_TRANSIENT_WORK) * min(len(dataset.run_starts), 8))
    return len(dataset) * (2 * size * (size + dataset.p) + ROW_OVERHEAD) + varying_rows * size**3


def get_affordable_order(dataset: Dataset, budget: WorkBudget) -> int:
    """Return the highest order at which one pass takes a small share of the budget."""
    return (
        bisect(range(1, MAX_ORDER + 1), MAX_PASS_SHARE * budget.total, key=partial(estimate_evaluation_work, dataset))
        or 1
    )
