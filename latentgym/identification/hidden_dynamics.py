"""A state-space model of any estimator's hidden state, by regressing its dynamics."""

from functools import partial

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_least_squares
from latentgym.core.validation import Array
from latentgym.identification.data.preparation import PreparedData
from latentgym.identification.data.structure import ModelStructure, select_structure
from latentgym.identification.fit import OrderEvidence
from latentgym.identification.likelihood.objective import Evaluation, Objective
from latentgym.identification.likelihood.optimizer import FitResult
from latentgym.identification.likelihood.sample_objective import make_sample_objective
from latentgym.identification.pipeline import Identification, convert_selection
from latentgym.identification.selection import select_only_fit
from latentgym.identification.state_space.method import conclude_fit
from latentgym.identification.state_space.objectives import make_search_objective
from latentgym.identification.state_space.order_search import scan_orders
from latentgym.identification.state_space.subspace import StateMoments, compute_state_moments, compute_subspace_model
from latentgym.statespace.model import InnovationModel


def fit_encoder_dynamics(data: PreparedData, structure: ModelStructure, encoder: Array) -> Identification:
    """Return the model whose state is a linear map of the past.

    Args:
        data: the record.
        structure: the regression on `data.delayed_dataset`.
        encoder: (h, history (p + m)) the map, with the newest sample first.
    """
    objective = make_search_objective(data.delayed_dataset, structure, len(encoder))
    model = compute_subspace_model(compute_state_moments(structure, encoder), len(encoder))
    return _conclude(data, structure, objective, objective.evaluate(model))


def fit_hidden_dynamics(data: PreparedData, states: Array, futures: Array) -> InnovationModel:
    """Return the model on the combinations of `states` (N, h) that best predict the next outputs `futures` (N, k).

    Their number has the best penalised likelihood, as in the linear estimators. `data` must have no dead time.

    Raises:
        ValueError: if the record is too short for so many states.
    """
    dataset = data.dataset
    dataset.require_windows(2, 2 * (states.shape[1] + dataset.signals.shape[1]))
    is_known = ~np.isnan(futures).any(axis=1)
    centered = states - states.mean(axis=0)
    weights = solve_least_squares(centered[is_known], futures[is_known] - futures[is_known].mean(axis=0))[0]
    fitted = centered @ weights.T
    _, singular_values, axes = np.linalg.svd(compute_triangular_factor(fitted))
    units = fitted @ axes[singular_values > 1e-6 * singular_values[0]].T
    unit_count = units.shape[1]

    rows = dataset.find_window_starts(2)
    columns = np.column_stack([np.ones(len(rows)), dataset.signals[rows], units[rows], units[rows + 1]])
    no_feedthrough = np.zeros(dataset.p, dtype=bool)
    moments = StateMoments(compute_triangular_factor(columns), unit_count, len(rows), no_feedthrough, None)
    objective = make_sample_objective(dataset, unit_count)
    starts = scan_orders(objective, partial(compute_subspace_model, moments), unit_count, range(1, unit_count + 1))
    structure = select_structure(dataset, no_feedthrough, history=1)
    return _conclude(data, structure, objective, next(iter(starts.values()))).model


def _conclude(
    data: PreparedData, structure: ModelStructure, objective: Objective, evaluation: Evaluation
) -> Identification:
    evidence = OrderEvidence(structure.history, structure.moments.lags)
    fit = conclude_fit(data.delayed_dataset, data.constraints, structure, objective, FitResult(evaluation), evidence)
    return convert_selection(data, select_only_fit(fit, data.dataset))
