"""Chooses the horizon and the width that were left out."""

from functools import partial
from math import log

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
SPARE_UNITS = 2


def choose_sizes(
    dataset: Dataset,
    structure: ModelStructure,
    to_targets: Array,
    origin: Array | None,
    horizon: int | None,
    hidden: int | None,
) -> tuple[int, int]:
    """Return the pair whose hidden state has the best dynamics, by penalised one-step likelihood.

    The training loss cannot choose: at the optimum it never rises with the width.
    """
    history, m = structure.history, dataset.m
    guess = hidden or compute_encoder(structure).significant_order
    max_width = hidden or guess + SPARE_UNITS
    horizons = [horizon or -(-(hidden or 1) // m)]
    if horizon is None:
        required = max(dataset.count_windows(history + 1) / 2, 2 * history * m)
        longest = max(horizons + [H for H in range(max_width + 3) if dataset.count_windows(history + H) >= required])
        horizons = sorted({horizons[0], longest, *(H for H in HORIZONS if horizons[0] < H < longest)})
    dataset.require_windows(history + horizons[-1], history * (dataset.p + m) + 2)
    moments = structure.moments
    if moments.lags < history + horizons[-1] - 1:
        moments = compute_lagged_moments(dataset, history + horizons[-1] - 1)
    objective = make_search_objective(dataset, structure, hidden)
    # Unweighted targets make the units noisy, so spare ones gain more than AIC allows for: hence the BIC.
    unit_penalty = (2 * m + dataset.p) * log(objective.count)
    scores = {(horizons[0], hidden or 1): float("inf")}
    for H in horizons:
        encoder = make_regression(moments, history, H, to_targets, origin).solve().encoder[:max_width]
        build = partial(compute_subspace_model, compute_state_moments(structure, encoder))
        try:
            starts = scan_orders(objective, build, min(guess, len(encoder)), range(hidden or 1, len(encoder) + 1))
        except NotStabilisableError:
            continue
        scores |= {(H, width): start.cost + width * unit_penalty for width, start in starts.items()}
    return min(scores, key=scores.__getitem__)
