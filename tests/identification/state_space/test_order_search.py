from types import SimpleNamespace

import numpy as np
import pytest
from scipy.signal import lfilter

import latentgym as lg
from latentgym.core.riccati import NotStabilisableError
from latentgym.identification import FitResult, compute_encoder, make_search_objective, make_subspace_builder
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.data.structure import select_structure
from latentgym.identification.likelihood.optimizer import minimize_prediction_error
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.identification.state_space.order_search import OrderSearch, scan_orders, search_adjacent_orders


def make_objective(compute_score):
    """An objective whose models are their orders. An infinite score stands for an unstable filter."""
    return SimpleNamespace(
        try_evaluate=lambda build, order: build(order) if np.isfinite(compute_score(order)) else None,
        compute_score=lambda order: np.inf if order is None else compute_score(order),
    )


@pytest.mark.parametrize(("guess", "best"), [(5, 5), (5, 1), (3, 9), (40, 7), (20, 26), (58, 60)])
def test_the_scan_finds_the_minimum_of_a_convex_score(guess, best):
    orders = list(scan_orders(make_objective(lambda order: abs(order - best)), int, guess, range(1, 61)))
    assert orders[0] == best
    assert orders == sorted(orders, key=lambda order: abs(order - best))
    assert len(orders) <= 20


def test_a_right_guess_takes_three_evaluations():
    assert set(scan_orders(make_objective(lambda order: abs(order - 5)), int, 5, range(1, 61))) == {4, 5, 6}


def test_the_scan_skips_unstable_filters():
    orders = list(scan_orders(make_objective(lambda order: -order if order < 5 else np.inf), int, 10, range(1, 20)))
    assert orders[0] == max(orders) == 4
    with pytest.raises(NotStabilisableError, match="No order from 1 to 19"):
        scan_orders(make_objective(lambda order: np.inf), int, 10, range(1, 20))


def start_search(order):
    """The search from the refined model of that order, on a plant of order 3; its builder; and its orders."""
    u, noise = np.random.default_rng(0).standard_normal((2, 3000))
    y = lfilter([0, 1, 0.5], np.poly([0.7, 0.3 + 0.6j, 0.3 - 0.6j]), u) + 0.2 * noise
    dataset = preprocess_data([lg.Trajectory(u, y)]).dataset
    structure = select_structure(dataset, np.array([False]))
    objective = make_search_objective(dataset, structure, None)
    build, orders = make_subspace_builder(structure, compute_encoder(structure, 6), 6)
    fit = minimize_prediction_error(objective, objective.evaluate(build(order)), work_limit=WorkLimit(1e9))
    return OrderSearch(objective, FitResult(fit.evaluation), {}).add_fit(fit), build, orders


@pytest.mark.parametrize("first_order", [1, 3, 5])
def test_the_adjacent_search_reaches_the_true_order(first_order):
    search = search_adjacent_orders(*start_search(first_order), WorkLimit(1e9), {})
    assert search.fit.model.order == min(search.scores, key=search.scores.get) == 3
    assert search.scores.keys() >= {2, 3, 4}


def test_a_reached_work_limit_ends_the_search():
    work_limit = WorkLimit(0)
    work_limit.try_spend(1)
    assert list(search_adjacent_orders(*start_search(1), work_limit, {}).scores) == [1]
