"""Chooses the horizon and the width of the network, where they are not given."""

from functools import partial
from math import ceil, inf, log

from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array
from latentgym.estimators.two_layer.exact import make_regression
from latentgym.identification import (
    Dataset,
    ModelStructure,
    compute_encoder,
    compute_lagged_moments,
    compute_state_moments,
    compute_subspace_model,
    make_search_objective,
    scan_orders,
)

HORIZONS = (1, 2, 3, 5, 8, 13, 21, 34, 55)
EXTRA_UNITS = 2  # tried beyond the first estimate of the order
EXTRA_HORIZON = 2  # tried beyond the maximum width


def choose_sizes(
    dataset: Dataset,
    structure: ModelStructure,
    to_targets: Array,
    origin: Array | None,
    *,
    horizon: int | None,
    hidden: int | None,
) -> tuple[int, int]:
    """Return the horizon and the width whose hidden state has the best dynamics, by penalised one-step likelihood.

    The training loss cannot choose: at the optimum it never rises with the width.

    Args:
        dataset: the training data.
        structure: their one-step regression, which fixes the history.
        to_targets: as for `make_regression`.
        origin: as for `make_regression`.
        horizon: the given horizon, or None to choose it.
        hidden: the given width, or None to choose it.
    """
    history = structure.history
    initial_width = hidden or compute_encoder(structure).significant_order
    min_width = hidden or 1
    max_width = hidden or initial_width + EXTRA_UNITS
    horizons = [horizon] if horizon else _list_horizons(dataset, history, min_width, max_width)
    window_length = history + horizons[-1]
    dataset.require_windows(window_length, history * (dataset.p + dataset.m) + 2)
    moments = structure.moments
    if moments.lags < window_length - 1:
        moments = compute_lagged_moments(dataset, window_length - 1)

    objective = make_search_objective(dataset, structure, hidden)
    # Unweighted targets make the units noisy, so redundant ones gain more than the AIC allows for: hence the BIC.
    unit_penalty = (2 * dataset.m + dataset.p) * log(objective.count)
    scores = {(horizons[0], min_width): inf}  # the result if no candidate has a filter
    for candidate_horizon in horizons:
        regression = make_regression(moments, history, candidate_horizon, to_targets, origin)
        encoder = regression.solve().encoder[:max_width]
        build_model = partial(compute_subspace_model, compute_state_moments(structure, encoder))
        widths = range(min_width, len(encoder) + 1)
        try:
            fits = scan_orders(objective, build_model, min(initial_width, len(encoder)), widths)
        except NotStabilisableError:
            continue
        for width, fit in fits.items():
            scores[candidate_horizon, width] = fit.cost + width * unit_penalty
    return min(scores, key=scores.__getitem__)


def _list_horizons(dataset: Dataset, history: int, min_width: int, max_width: int) -> list[int]:
    """Return ascending horizons, from the first with `min_width` targets to the last that leaves enough windows."""
    shortest = ceil(min_width / dataset.m)
    min_window_count = max(dataset.count_windows(history + 1) / 2, 2 * history * dataset.m)
    feasible = [
        horizon
        for horizon in range(max_width + EXTRA_HORIZON + 1)
        if dataset.count_windows(history + horizon) >= min_window_count
    ]
    longest = max([shortest, *feasible])
    intermediate = [horizon for horizon in HORIZONS if shortest < horizon < longest]
    return sorted({shortest, *intermediate, longest})
