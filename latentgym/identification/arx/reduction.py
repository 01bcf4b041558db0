"""From the ARX model to a state-space model of low order."""

import numpy as np

from latentgym.core.limits import MAX_ORDER
from latentgym.core.linalg import compute_cholesky, compute_triangular_factor, invert_triangular
from latentgym.core.validation import Array, Mask
from latentgym.identification.arx.regression import ArxModel
from latentgym.identification.likelihood.realization import Realization, anchor_to_origin, change_basis

MAX_TRUNCATION_SHARE = 0.05  # of the cost that estimation error adds anyway


def reduce_arx_model(
    arx: ArxModel, feedthrough: Mask, origin: Array | None, order: int | None
) -> tuple[Realization, Array]:
    """Return the model on the principal components of the ARX model's state.

    Block k of that state is what the past adds to the whitened prediction k samples ahead. Its principal components
    are the optimum of the two-layer network, and dropping one adds about its energy to -2 log-likelihood. The
    predictor stays stable, as an orthogonal projection of a shift is a contraction.

    Args:
        arx: the weights.
        feedthrough: (p,) the inputs with a weight at lag 0.
        origin: (p + m,) a fixed operating point, or None.
        order: the number of states; by default the lowest that loses nothing.

    Returns:
        The model, and the singular values of the state, relative to the level that noise alone reaches.
    """
    m, length, channel_count = arx.weights.shape
    p, lags = channel_count - m, length - 1
    root = compute_cholesky(arx.covariance).T
    whitened = np.tensordot(invert_triangular(root, lower=True), arx.weights[:, 1:], axes=1)
    padded = np.pad(whitened, ((0, 0), (0, lags), (0, 0)))
    hankel = np.vstack([padded[:, ahead : ahead + lags].reshape(m, -1) for ahead in range(lags)])
    center = arx.windows[:, 1].mean(axis=0) if origin is None else origin
    states = (arx.windows[:, 1:] - center).reshape(len(arx.windows), -1) @ hankel.T
    _, singular_values, axes = np.linalg.svd(compute_triangular_factor(states))
    energies = singular_values**2 * arx.row_count / len(states)
    if order is None:
        dropped_energies = np.cumsum(energies[::-1])
        order = int(np.clip(np.sum(dropped_energies > MAX_TRUNCATION_SHARE * arx.parameter_count), 1, MAX_ORDER))

    # The observer form, with its state measured from the one that the constant signals `center` give.
    from_inputs, K = np.split(whitened.transpose(1, 0, 2).reshape(-1, channel_count), [p], axis=1)
    C = root @ np.eye(m, m * lags)
    D = arx.weights[:, 0, :p]
    B = from_inputs + K @ D
    y_offset = arx.constants + arx.weights[:, 1:].sum(axis=1) @ center
    drift = K @ (y_offset - center[p:]) - from_inputs @ center[:p]
    matrix = np.block([[drift[:, None], np.eye(m * lags, k=m) + K @ C, B, K @ root], [y_offset[:, None], C, D, root]])
    full = Realization(matrix, m * lags, feedthrough, origin)
    reduced = anchor_to_origin(change_basis(full, axes[:order], axes[:order].T))
    return reduced, np.sqrt(energies / max(arx.parameter_count, 1))
