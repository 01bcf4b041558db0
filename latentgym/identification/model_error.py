"""What a model's order may have left out (model error modelling; Ljung, Modeling, Identification and Control 21, 2000).

The uncertainty of the parameters holds only within the chosen order. A mode that the record hardly shows, as under
feedback, can still decide a loop's stability. So the residuals are regressed on slow averages of all signals.
"""

import numpy as np

from latentgym.core.linalg import compute_triangular_factor, invert_triangular
from latentgym.core.recursion import propagate_state
from latentgym.core.validation import Array
from latentgym.identification.data.dataset import ChannelTransform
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
    lags = np.tile(signals, pole_count := len(state) // signals.shape[1])
    return lags, propagate_state(np.diag(np.repeat(POLES[:pole_count], signals.shape[1])), lags, state)


def fit_model_error(
    constant: Array, lags: Array, residuals: Array, count: int, model: Realization, transform: ChannelTransform,
    has_feedback: bool,
) -> ModelError | None:  # fmt: skip
    """Return the regression of whitened `residuals` (rows, m) on `lags`. The rows may be those of a factor.

    In open loop, a mode that leaves no trace in the residuals is small, and the result is then None.
    """
    d = model.p + model.m
    poles = POLES[count * (1 - POLES) > MIN_TIME_CONSTANTS][: min(count // MIN_ROWS_PER_REGRESSOR, lags.shape[1]) // d]
    if not (size := len(poles) * d):
        return None
    rows = np.hstack([constant, lags[:, :size], residuals])
    # Outputs may share a noise source, so that a combination of them is exact. Its coefficient must stay bounded.
    floors = np.append(np.full(model.p, INPUT_FLOOR), OUTPUT_FLOOR * np.linalg.norm(model.root, axis=1)) * count**0.5
    R = compute_triangular_factor(np.vstack([rows, np.eye(size, rows.shape[1], 1) * np.resize(floors, size)[:, None]]))[
        1:, 1:
    ]
    variance = np.sum(R[size:, size:] ** 2) / (count * model.m)
    if not (has_feedback or is_significant(np.sum(R[:size, size:] ** 2) / variance, size * model.m)):
        return None
    inverse = np.kron(np.eye(len(poles)), transform.from_user.T) @ invert_triangular(R[:size, :size])
    to_outputs = transform.to_user[len(transform.input_names) :, model.p :] @ model.root
    return ModelError(
        poles,
        inverse @ R[:size, size:],
        inverse * variance**0.5,
        to_outputs,
    )
