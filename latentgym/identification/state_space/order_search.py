"""The order of the joint model: a scan of unrefined subspace models, then refinement of the best and its neighbours."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from latentgym.core.limits import MAX_ORDER
from latentgym.core.riccati import NotStabilisableError
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.objective import Evaluation, Objective
from latentgym.identification.likelihood.optimizer import FitResult, minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization, change_basis, find_principal_axes
from latentgym.identification.likelihood.work_limit import WorkLimit

MAX_LOCAL_SCAN_ORDER = 12  # above this, the score is too noisy in the order for a local search alone
GRID_RATIO = 1.4
MAX_COST_INCREASE = 500.0  # a lower order that starts this far behind is not refined: a spare state costs little

type ModelBuilder = Callable[[int], Realization]


@dataclass(frozen=True, eq=False)
class OrderSearch:
    """The best model so far under `objective`, and the penalised cost of each order tried."""

    objective: Objective
    fit: FitResult
    scores: dict[int, float]

    @property
    def best_score(self) -> float:
        """The penalised cost of `fit`."""
        return self.objective.compute_score(self.fit.evaluation)

    def add_fit(self, fit: FitResult) -> OrderSearch:
        """Return the search with the score of `fit`, which becomes the best model if it scores better."""
        score = self.objective.compute_score(fit.evaluation)
        best = fit if score <= self.best_score else self.fit
        return replace(self, fit=best, scores=self.scores | {fit.model.order: score})


def scan_orders(objective: Objective, build: ModelBuilder, guess: int, orders: range) -> dict[int, Evaluation]:
    """Return unrefined models near the best of `orders`, best first.

    If `guess` does not beat its neighbours, a geometric grid and then bisection find the best.

    Raises:
        NotStabilisableError: if no order gives a stable filter.
    """
    evaluations: dict[int, Evaluation | None] = {}
    pending = {order for order in (guess - 1, guess, guess + 1) if order in orders} or {orders[0]}
    has_grid = False
    while pending:
        evaluations |= {order: objective.try_evaluate(build, order) for order in pending}
        scores = {order: objective.compute_score(evaluations[order]) for order in sorted(evaluations)}
        best = min(scores, key=scores.__getitem__)
        below = max((order for order in scores if order < best), default=orders[0] - 1)
        above = min((order for order in scores if order > best), default=min(best + 1, orders[-1]))
        pending = {(below + best) // 2, (best + above + 1) // 2}
        if not has_grid and (best < guess or guess > MAX_LOCAL_SCAN_ORDER or np.isinf(scores[best])):
            pending |= {round(guess / GRID_RATIO**step) for step in range(1, 20)}
            has_grid = True
        pending = {order for order in pending if order in orders} - scores.keys()
    usable = {order: each for order in sorted(scores, key=scores.__getitem__) if (each := evaluations[order])}
    if not usable:
        raise NotStabilisableError(f"No order from {orders[0]} to {orders[-1]} gives a stable filter on these data.")
    return usable


def search_adjacent_orders(
    search: OrderSearch, build: ModelBuilder, orders: range, work_limit: WorkLimit, starts: dict[int, Evaluation]
) -> OrderSearch:
    """Refine lower orders, and else higher ones, for as long as each scores better.

    Args:
        search: whose best model is refined.
        build: gives a start. The best model less its weakest state is a further one.
        orders: those that `build` takes.
        work_limit: ends the search.
        starts: models of `build` that are already evaluated, by order.
    """
    objective = search.objective
    first_order = search.fit.model.order
    for direction in (-1, 1):
        while not work_limit.is_reached:
            order = search.fit.model.order + direction
            start = _find_start(search, order, build, orders, starts) if 0 < order <= MAX_ORDER else None
            if start is None:
                break
            target_cost = search.best_score - objective.compute_penalty(start)
            if direction < 0 and start.cost > target_cost + MAX_COST_INCREASE:
                search = search.add_fit(FitResult(start))
            else:
                search = search.add_fit(minimize_prediction_error(objective, start, target_cost, work_limit=work_limit))
            if search.fit.model.order != order:
                break
        if search.fit.model.order != first_order:
            break
    return replace(search, fit=search.fit._replace(status=Status.WORK_LIMIT)) if work_limit.is_reached else search


def _find_start(
    search: OrderSearch, order: int, build: ModelBuilder, orders: range, starts: dict[int, Evaluation]
) -> Evaluation | None:
    """Return the best unrefined model of that order."""
    objective, best = search.objective, search.fit.evaluation
    candidates: list[Evaluation | None] = [starts.get(order)]
    if order in orders and order not in starts:
        candidates.append(objective.try_evaluate(build, order))
    if order < best.model.order:
        # The variance of the weakest state bounds the cost per sample of dropping it.
        weakest_variance = np.linalg.svdvals(best.states)[-1] ** 2
        if weakest_variance * objective.count < 100 * MAX_COST_INCREASE:
            candidates.append(objective.try_evaluate(_drop_weakest_state, best, objective.count))
    return min(candidates, key=objective.compute_score)


def _drop_weakest_state(evaluation: Evaluation, sample_count: int) -> Realization:
    """Return the balanced truncation by one state."""
    axes = find_principal_axes(evaluation.model, evaluation.states)[:-1]
    return stabilize_filter(change_basis(evaluation.model, axes, axes.T), sample_count)
