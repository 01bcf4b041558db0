"""A state-space model from any estimator's hidden state, by regressing its dynamics."""

from functools import partial

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, solve_least_squares
from latentgym.core.validation import Array
from latentgym.identification.budget import WorkBudget
from latentgym.identification.candidates import Candidate
from latentgym.identification.data.dataset import ChannelTransform, Dataset
from latentgym.identification.data.structure import select_structure
from latentgym.identification.likelihood.optimizer import FitResult
from latentgym.identification.likelihood.sample_objective import SampleObjective, choose_burn_in
from latentgym.identification.options import FitOptions
from latentgym.identification.pipeline import finalize_candidate
from latentgym.identification.state_space.order_search import Selection, scan_orders
from latentgym.identification.state_space.subspace import StateMoments, compute_subspace_model
from latentgym.statespace.model import InnovationModel


def fit_hidden_dynamics(
    dataset: Dataset, transform: ChannelTransform, states: Array, futures: Array
) -> InnovationModel:
    """Return the model on the combinations of `states` (N, h) that best predict the next outputs `futures` (N, k).

    Their number has the best penalised likelihood, as in the linear estimators.
    """
    known, centered = ~np.isnan(futures).any(axis=1), states - states.mean(axis=0)
    dataset.require_windows(2, 2 * (states.shape[1] + dataset.signals.shape[1]))
    fitted = centered @ solve_least_squares(centered[known], futures[known] - futures[known].mean(axis=0))[0].T
    _, singular_values, axes = np.linalg.svd(compute_triangular_factor(fitted))
    units = fitted @ axes[singular_values > 1e-6 * singular_values[0]].T
    rows, no_feedthrough = dataset.find_window_starts(2), np.zeros(dataset.p, dtype=bool)
    factor = compute_triangular_factor(
        np.column_stack([np.ones(len(rows)), dataset.signals[rows], units[rows], units[rows + 1]])
    )
    build = partial(compute_subspace_model, StateMoments(factor, units.shape[1], len(rows), no_feedthrough, None))
    objective = SampleObjective(dataset, choose_burn_in(dataset, units.shape[1]), WorkBudget(dataset.signals.size))
    fit = FitResult(next(iter(scan_orders(objective, build, units.shape[1], range(1, units.shape[1] + 1)).values())))
    structure = select_structure(dataset, 1, no_feedthrough, intercept=True)
    delays, selection = np.zeros(dataset.p, dtype=np.int64), Selection(objective, fit, {}, singular_values)
    return finalize_candidate(
        FitOptions(), Candidate(dataset, dataset, delays, structure, selection, objective, fit), transform
    ).model
