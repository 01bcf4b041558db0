"""A state basis that outlives the model which defined it.

A state stands for the outputs that follow from it at a constant input. Another model's state is expressed in the
basis by fitting those outputs, weighted by the inverse covariance of the first model's noise. The fit is always to
that first model, so the basis does not drift over many updates.
"""

from dataclasses import dataclass, replace

import numpy as np

from latentgym.core.linalg import compute_observability, symmetrize
from latentgym.core.validation import Array
from latentgym.statespace.model import InnovationModel


@dataclass(frozen=True, eq=False)
class StateBasis:
    """The outputs that each state stands for, over H samples. Dead time is the same in every model, so it is left out.

    Attributes:
        whitening: (H m, H m) makes the first model's noise on the outputs white.
        responses: (H m, size) the whitened outputs for each unit state; zero for a spare state.
        rest_response: (H m,) the outputs from the zero state.
        u_offset: (p,) the constant input.
    """

    whitening: Array
    responses: Array
    rest_response: Array
    u_offset: Array


def make_state_basis(model: InnovationModel, size: int, horizon: int) -> StateBasis:
    """Return the basis of `model.core`, with spare states up to `size`."""
    core = model.core
    m, n = core.C.shape
    F, _, K, _ = core.get_predictor()
    whitening = model.filter_matrices.planner.steady_gains[n:]
    responses = compute_observability(F, whitening @ core.C, horizon)
    # The whitening is block Toeplitz, with the filter's response at each lag. Index -1 is the zero block.
    blocks = np.concatenate([whitening[None], -responses[:-1] @ K, np.zeros((1, m, m))])
    lags = np.subtract.outer(np.arange(horizon), np.arange(horizon)).clip(-1)
    return StateBasis(
        blocks[lags].transpose(0, 2, 1, 3).reshape(horizon * m, -1),
        np.pad(responses.reshape(-1, n), ((0, 0), (0, size - n))),
        _compute_responses(core, core.u_offset, horizon)[:, -1],
        core.u_offset,
    )


def _compute_responses(core: InnovationModel, u: Array, horizon: int) -> Array:
    """Return the outputs (H m, n + 1) under the constant input `u`, as a matrix on (x[0], 1)."""
    n = core.order
    deviation = u - core.u_offset
    A = np.eye(n + 1)
    A[:n, :n] = core.A
    A[:n, n] = core.B @ deviation + core.drift
    C = np.column_stack([core.C, core.D @ deviation + core.y_offset])
    return compute_observability(A, C, horizon).reshape(-1, n + 1)


def fit_state_map(model: InnovationModel, basis: StateBasis) -> tuple[Array, StateBasis]:
    """Return the matrix (size, n + 1) from (state of `model.core`, 1) to `basis`, and the basis.

    Where the model has more states than the basis uses, the basis gives them spare ones.
    """
    horizon = len(basis.whitening) // len(model.C)
    responses = _compute_responses(model.core, basis.u_offset, horizon)
    responses[:, -1] -= basis.rest_response
    responses = basis.whitening @ responses
    is_used = basis.responses.any(axis=0)
    mapping = np.zeros((len(is_used), responses.shape[1]))
    mapping[is_used] = np.linalg.lstsq(basis.responses[:, is_used], responses)[0]
    spare = np.flatnonzero(~is_used)[: max(model.core.order - int(is_used.sum()), 0)]
    if not len(spare):
        return mapping, basis
    null_directions = np.linalg.svd(mapping[:, :-1]).Vh[-len(spare) :]
    extended = basis.responses.copy()
    extended[:, spare] = responses[:, :-1] @ null_directions.T
    mapping[spare] = np.linalg.lstsq(extended[:, spare], responses)[0]
    return mapping, replace(basis, responses=extended)


def express_in_basis(model: InnovationModel, basis: StateBasis) -> tuple[InnovationModel, StateBasis]:
    """Return `model` with the state and the input offset of `basis`; `drift` and `y_offset` make up for them."""
    mapping, basis = fit_state_map(model, basis)
    core = model.core
    forward = mapping[:, :-1]
    shift = mapping[:, -1]
    backward = np.linalg.pinv(forward)
    deviation = basis.u_offset - model.u_offset
    A = forward @ core.A @ backward
    B = forward @ core.B
    C = core.C @ backward
    excess = core.initial_excess_cov
    expressed = replace(
        core,
        A=A,
        B=B,
        C=C,
        K=forward @ core.K,
        u_offset=basis.u_offset,
        y_offset=core.y_offset + core.D @ deviation - C @ shift,
        drift=forward @ core.drift + B @ deviation + shift - A @ shift,
        initial_mean=forward @ core.initial_mean + shift,
        initial_excess_cov=None if excess is None else symmetrize(forward @ excess @ forward.T),
    )
    return expressed.with_input_delays(model.input_delays), basis
