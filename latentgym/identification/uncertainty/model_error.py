"""What a model's order may have left out (model error modelling; Ljung, Modeling, Identification and Control 21, 2000).

The uncertainty of the parameters holds only within the chosen order. A mode that the record hardly shows, as under
feedback, can still decide a loop's stability. So the residuals are regressed on slow averages of all signals.
"""

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, invert_triangular
from latentgym.core.recursion import propagate_state
from latentgym.core.validation import Array
from latentgym.identification.conversion import ModelContext
from latentgym.identification.likelihood.criterion import is_significant
from latentgym.identification.likelihood.realization import Realization
from latentgym.statespace.uncertainty import ModelError

POLES = np.array([0.6, 0.9, 0.97, 0.993])
MIN_TIME_CONSTANTS = 55  # of a pole in the record; with fewer, its coefficients are mostly noise
INPUT_FLOOR = 1e-4  # the least variation assumed in a regressor, relative to the input's
OUTPUT_FLOOR = 0.1  # likewise, relative to the output's innovation
MIN_ROWS_PER_REGRESSOR = 10


def filter_through_lags(signals: Array, state: Array) -> tuple[Array, Array]:
    """Return the past of `signals` (T, d) through the first J `POLES`, (T, J d), and the `state` (J d,) after it."""
    channel_count = signals.shape[1]
    pole_count = len(state) // channel_count
    dynamics = np.diag(np.repeat(POLES[:pole_count], channel_count))
    lags = np.tile(signals, pole_count)
    final_state = propagate_state(dynamics, lags, state)  # overwrites `lags`
    return lags, final_state


def fit_model_error(
    constant: Array,
    lags: Array,
    residuals: Array,
    count: int,
    model: Realization,
    context: ModelContext,
    has_feedback: bool,
) -> ModelError | None:
    """Return the regression of the residuals on the lags. The rows may be those of a triangular factor.

    Args:
        constant: (rows, 1) the column of ones.
        lags: (rows, J (p + m)) from `filter_through_lags`.
        residuals: (rows, m) whitened.
        count: the number of samples behind the rows.
        model: whose residuals they are.
        context: relates its channels to the user's.
        has_feedback: whether the data come from a closed loop.

    Returns:
        None if the record is too short or if, in open loop, the regression is not significant: a mode that leaves no
        trace in the residuals is then small.
    """
    channel_count = model.p + model.m
    max_pole_count = min(count // MIN_ROWS_PER_REGRESSOR, lags.shape[1]) // channel_count
    poles = POLES[count * (1 - POLES) > MIN_TIME_CONSTANTS][:max_pole_count]
    size = len(poles) * channel_count
    if not size:
        return None

    rows = np.hstack([constant, lags[:, :size], residuals])
    # Outputs may share a noise source, so that a combination of them is exact. Its coefficient must stay bounded.
    floors = np.append(np.full(model.p, INPUT_FLOOR), OUTPUT_FLOOR * np.linalg.norm(model.root, axis=1))
    ridge = np.eye(size, rows.shape[1], 1) * np.tile(floors * count**0.5, len(poles))[:, None]
    R = compute_triangular_factor(np.vstack([rows, ridge]))[1:, 1:]
    explained = R[:size, size:]
    variance = np.sum(R[size:, size:] ** 2) / (count * model.m)
    if not has_feedback and not is_significant(np.sum(explained**2) / variance, size * model.m):
        return None

    to_user_weights = np.kron(np.eye(len(poles)), context.from_user.T)
    inverse = to_user_weights @ invert_triangular(R[:size, :size])
    return ModelError(poles, inverse @ explained, inverse * variance**0.5, context.to_outputs @ model.root)
