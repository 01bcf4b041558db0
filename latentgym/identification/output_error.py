"""Candidates for records that no linear model fits exactly, judged on held-out rows.

The likelihood then favours the frequencies that the noise model leaves unweighted, and may buy a high order or a
poor free run for a slightly better next sample. The output-error candidate fits its plant to the free run and its
noise model afterwards, and competes on held-out errors at one step and at many.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.identification.box_jenkins import MAX_PLANT_ORDER, StartFactory, extract_noise_model, fit_noise_models
from latentgym.identification.conversion import convert_to_model, make_context
from latentgym.identification.data.dataset import make_identity_transform
from latentgym.identification.data.imputation import impute_gaps
from latentgym.identification.likelihood.objective import Evaluation
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.sample_objective import SampleObjective, estimate_evaluation_work
from latentgym.identification.plant import Plant, balance_plant, extract_plant, truncate_plant
from latentgym.identification.state_space.order_search import MIN_REFINEMENT_PASSES
from latentgym.statespace.holdout import HoldoutSplit, simulate_run
from latentgym.statespace.model import InnovationModel

HOLDOUT = 1 / 3
MIN_HELD_OUT_ROWS = 50
FORECAST_COUNT = 6
MAX_FORECAST_ROWS = 3000  # of the past, and of the future
ORDERS = (1, 2, 3, 4, 6, 8, 11, 15, 20, 28, MAX_PLANT_ORDER)
MAX_WORSE_ORDERS = 3
MAX_ITERATIONS = 25
MIN_ORDER_GAIN = 0.05  # of the held-out error, for a higher order
# The likelihood is the more efficient estimator wherever it is right, so its competitor must be clearly better,
# or else have a smaller plant.
MIN_GAIN = 0.15
ERROR_PER_STATE = 1e-3  # relative to the outputs: below this, further states only follow a nonlinearity's harmonics
MAX_ERROR_AGAINST_UNSTABLE = 0.5  # an unstable model has no free run to compare with
MAX_PREDICTION_LOSS = 0.005  # relative to the outputs, for a smaller plant alone to win
MIN_SCAN_PASSES = 1000
ADEQUATE_ERROR = 0.1  # an incumbent this good is not challenged at great cost
MAX_START_LOSS = 0.4  # in log variance
RELATIVE_ERROR_PER_STATE = 0.01
MAX_HELD_OUT_VARIANCE_RATIO = 2.0  # of the one-step errors, over that on the training rows


@dataclass(frozen=True, eq=False)
class HeldOutRows:
    """The last third of an objective's rows, and an objective on the rest."""

    objective: SampleObjective

    @cached_property
    def head(self) -> SampleObjective:
        dataset = self.objective.dataset.take_head(self._cut)
        return SampleObjective(dataset, self.objective.burn_in, self.objective.budget)

    @property
    def _cut(self) -> int:
        return int((1 - HOLDOUT) * len(self.objective.dataset))

    @property
    def is_usable(self) -> bool:
        scored = self.objective.scored
        return bool(min(scored[: self._cut].sum(), scored[self._cut :].sum()) >= MIN_HELD_OUT_ROWS)

    @cached_property
    def _split(self) -> HoldoutSplit:
        dataset = self.objective.dataset
        bounds = zip(dataset.run_starts, dataset.run_stops, strict=True)
        return HoldoutSplit(
            [Trajectory(dataset.u[start:stop], dataset.y[start:stop]) for start, stop in bounds], HOLDOUT
        )

    def refit_head(self, fit: FitResult) -> FitResult:
        work = MIN_REFINEMENT_PASSES * estimate_evaluation_work(self.head.dataset, fit.model.order)
        if fit.model.effective_parameters is not None or work > self.head.budget.remaining:
            return fit
        return _refine(self.head, self.head.try_evaluate(lambda: fit.model)) or fit

    def compute_prediction_error(self, fit: FitResult) -> float:
        return _average_error(self._split.tail.y - self._split.stack_tail(self._convert(fit).predict))

    def compute_multi_step_error(self, fit: FitResult) -> float:
        """Return the mean of two errors: of the free run from each run's start, and of long forecasts."""
        model, split, errors = self._convert(fit), self._split, []
        origins = [
            (run, row)
            for run, first in split.scored_runs
            for row in np.linspace(first, len(run), 2 * FORECAST_COUNT, endpoint=False, dtype=int)[:FORECAST_COUNT]
        ]
        with np.errstate(over="ignore", invalid="ignore"):
            for run, row in origins[:: len(origins) // FORECAST_COUNT]:
                future = run[row : row + min(max(len(split.tail) // 2, 1), MAX_FORECAST_ROWS)]
                errors.append(future.y - model.forecast(run[max(row - MAX_FORECAST_ROWS, 0) : row], future.u).mean)
            free_run = split.tail.y - split.stack_tail(lambda run: simulate_run(model, run))
            return (_average_error(free_run) + _average_error(np.vstack(errors))) / 2

    def _convert(self, fit: FitResult) -> InnovationModel:
        dataset = self.objective.dataset
        return convert_to_model(
            fit.evaluation, make_context(dataset, make_identity_transform(dataset), np.zeros(dataset.p, dtype=np.int64))
        )


def _penalize(error: float, fit: FitResult) -> float:
    order = len(extract_plant(fit.model).A)
    return error * (1 + RELATIVE_ERROR_PER_STATE * order) + ERROR_PER_STATE * order


def _average_error(errors: Array) -> float:
    """Return the mean magnitude, scaled to a Gaussian's deviation: a few spikes must not decide a comparison."""
    return float(1.25 * (np.nansum(np.abs(errors), axis=0) / np.sum(~np.isnan(errors), axis=0).clip(1)).mean())


def _refine(objective: SampleObjective, start: Evaluation | None, free_plant: bool = True) -> FitResult | None:
    return start and minimize_prediction_error(objective, start, np.inf, True, MAX_ITERATIONS, free_plant)


def add_noise_model(objective: SampleObjective, fit: FitResult | None) -> FitResult | None:
    """Return the plant of `fit`, unchanged, with a model of its output error that adds no trend of its own."""
    if fit is None:
        return None
    factory, plant = (
        StartFactory(objective, impute_gaps(objective.dataset), fit.model.feedthrough),
        extract_plant(fit.model),
    )
    noise = fit_noise_models(objective, factory.dataset, plant)
    factories = noise.get_factories(noise.best_order)
    factories.append(partial(noise.get_model, 2 * fit.model.m))

    def make_noise(build: Callable[[], Realization]) -> Realization:
        return extract_noise_model(build(), noise.errors)

    starts = [factory.evaluate(plant, partial(make_noise, each)) for each in factories]
    if (own := extract_noise_model(fit.model, noise.errors)).order:
        own.matrix[: own.order, 0] = fit.model.matrix[fit.model.noise_states, 0]  # a trend that the plant's fit found
        starts.append(factory.evaluate(plant, lambda: own))
    return _refine(objective, min(starts, key=objective.compute_score), free_plant=False)


def fit_output_error(rows: HeldOutRows, incumbent: FitResult, joint: Realization) -> FitResult | None:
    """Return the output-error fit on all rows, if on the held-out ones it clearly beats the `incumbent`."""
    objective, head, budget = rows.objective, rows.head, rows.objective.budget
    factory = StartFactory(head, impute_gaps(head.dataset), incumbent.model.feedthrough)

    def compute_error(fit: FitResult) -> float:
        return _penalize(rows.compute_prediction_error(fit) + rows.compute_multi_step_error(fit), fit)

    with budget.reserve(0.9):
        is_stable = compute_spectral_radius(incumbent.model.A) <= 1
        reference = rows.refit_head(incumbent)
        reference_error = compute_error(reference) if is_stable else MAX_ERROR_AGAINST_UNSTABLE
    is_costly = MIN_SCAN_PASSES * estimate_evaluation_work(head.dataset, incumbent.model.order // 2) > budget.remaining
    if is_costly and reference_error < _penalize(ADEQUATE_ERROR, incumbent):
        return None
    best, best_error, worse_count = None, np.inf, 0
    with budget.reserve(0.35):
        starts = _make_starts(factory, [extract_plant(incumbent.model), extract_plant(joint)])
        for start in starts:
            with budget.reserve(0.5 * (len(starts) > 1)):
                fit = _refine(head, start)
            error = np.inf if fit is None else _penalize(rows.compute_multi_step_error(fit), fit)
            if error < (1 - MIN_ORDER_GAIN) * best_error:
                best, best_error, worse_count = fit, error, 0
            else:
                worse_count += 1
            if worse_count == MAX_WORSE_ORDERS or budget.remaining <= 0:
                break
    with budget.reserve(0.85):
        candidate = add_noise_model(head, best)
    if best is None or candidate is None:
        return None
    is_simpler = best.model.order < len(extract_plant(incumbent.model).A) - 1
    is_simpler &= (
        rows.compute_prediction_error(candidate) < rows.compute_prediction_error(reference) + MAX_PREDICTION_LOSS
    )
    if not compute_error(candidate) < (1.0 if is_simpler else 1 - MIN_GAIN) * reference_error:
        return None
    with budget.reserve(0.2):
        final = _refine(objective, objective.try_evaluate(lambda: best.model))
    return add_noise_model(objective, final)


def fit_held_out_noise(rows: HeldOutRows, fit: FitResult) -> FitResult | None:
    """Return `fit` with a noise model of out-of-sample errors, if those are much larger than its own.

    A plant fitted to a few steps follows them more closely than it will follow new ones, and the filter's gain
    would then be too low.
    """
    objective, on_head = rows.objective, rows.refit_head(fit)
    in_sample = float(np.linalg.norm(on_head.model.root, axis=1).mean())
    if rows.compute_prediction_error(on_head) ** 2 < MAX_HELD_OUT_VARIANCE_RATIO * in_sample**2:
        return None
    factory = StartFactory(objective, impute_gaps(objective.dataset), fit.model.feedthrough)
    noise = fit_noise_models(objective, factory.dataset, extract_plant(on_head.model))
    evaluation = factory.evaluate(extract_plant(fit.model), lambda: noise.get_model(max(noise.best_order, fit.model.m)))
    return evaluation and fit._replace(evaluation=evaluation)


def _fit_white_noise(factory: StartFactory, plant: Plant) -> Realization:
    return fit_noise_models(factory.objective, factory.dataset, plant, white=True).get_model(0)


def _make_starts(factory: StartFactory, sources: list[Plant]) -> list[Evaluation]:
    """Return, for each order, the best truncation of the sources and of the lag bank.

    If the budget cannot refine them all, only the smallest that is near the best is returned.
    """
    dataset, objective = factory.dataset, factory.objective
    plants = {each.A.tobytes(): each for each in (*sources, factory.fit_bank(dataset.y)) if each is not None}
    balanced = [balance_plant(each, dataset, np.eye(dataset.m), 0.0) for each in plants.values()]
    starts = []
    for order in ORDERS:
        truncated = [truncate_plant(each, order) for each in balanced if len(each.A) >= order]
        evaluations = (factory.evaluate(plant, partial(_fit_white_noise, factory, plant)) for plant in truncated)
        if start := min(evaluations, key=objective.compute_score, default=None):
            starts.append(start)
    best = min(starts, key=objective.compute_score, default=None)
    if (
        best is None
        or MIN_SCAN_PASSES * estimate_evaluation_work(dataset, best.model.order // 2) < objective.budget.remaining
    ):
        return starts
    return [next(start for start in starts if start.cost < best.cost + MAX_START_LOSS * objective.count * dataset.m)]
