"""From a fitted realization to the model that the user gets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import invert_triangular
from latentgym.core.validation import Array, Indices
from latentgym.identification.data.dataset import ChannelTransform, Dataset
from latentgym.identification.likelihood.bounds import stabilize_filter
from latentgym.identification.likelihood.objective import Evaluation
from latentgym.identification.likelihood.realization import change_basis, find_principal_axes
from latentgym.statespace.equilibrium import solve_steady_state
from latentgym.statespace.model import InnovationModel

INITIAL_STATE_SCALE = 3.0  # the prior of x[0], in standard deviations of the states on the training data
MAX_OPERATING_POINT_DISTANCE = 3.0  # standard deviations from the data's mean; a farther equilibrium is a trend


class ModelContext(NamedTuple):
    """What a model takes from its data. The arrays have an entry per user input."""

    transform: ChannelTransform
    delays: Indices
    input_correlation: Array
    sample_count: int


def make_context(dataset: Dataset, transform: ChannelTransform, delays: Indices) -> ModelContext:
    correlation = transform.scatter_inputs(dataset.input_correlation, 1)
    return ModelContext(transform, transform.scatter_inputs(delays), correlation, len(dataset))


def convert_to_model(evaluation: Evaluation, context: ModelContext) -> InnovationModel:
    """Return the model in the user's channels and units, on the principal axes of its states.

    With each state's size on an axis of its own, a huge state cannot dominate the others in a controller's weights.
    """
    return convert_with_maps(evaluation, context)[0]


def convert_with_maps(
    evaluation: Evaluation, context: ModelContext
) -> tuple[InnovationModel, Callable[[], tuple[Array, Array]]]:
    """Also return a function for the maps to the model's (x[t+1], y), and from its (1, x, u, e) to (1, x, u, w)."""
    model, sample, transform = evaluation.model, evaluation.sample, context.transform
    n, p, m = model.order, model.p, model.m
    if model.origin is None:
        state, point, drift = _find_operating_point(model.matrix[:, :-m], sample[:, 0] @ sample, n)
    else:
        state, point, drift = np.zeros(n), model.origin, np.zeros(n)
    states = evaluation.states - sample[:, :1] * state
    axes = find_principal_axes(model, states)
    model, states = change_basis(model, axes, axes.T), states @ axes.T
    if model.plant_order is not None:  # an integrating plant needs a gain to forget its start
        model = stabilize_filter(model._replace(plant_order=None), context.sample_count)
    if not n:  # a static model; the public one always has a state
        model, states, axes = (
            change_basis(model, np.zeros((1, 0)), np.zeros((0, 1))),
            np.zeros((1, 1)),
            np.zeros((1, 0)),
        )

    inputs, outputs = slice(0, len(transform.input_names)), slice(len(transform.input_names), None)
    from_u, from_y, to_y = (
        transform.from_user[:p, inputs],
        transform.from_user[p:, outputs],
        transform.to_user[outputs, p:],
    )
    offsets, root = transform.restore_units(point), to_y @ model.root
    core = InnovationModel(
        model.A, model.B @ from_u, to_y @ model.C, to_y @ model.D @ from_u, model.K @ from_y, root @ root.T,
        offsets[inputs], offsets[outputs], axes @ drift, transform.dt, transform.input_names, transform.output_names,
        initial_excess_cov=INITIAL_STATE_SCALE**2 * (states.T @ states) + np.eye(model.order),
        input_std=transform.scale[inputs], input_correlation=context.input_correlation,
    )  # fmt: skip

    def compute_maps() -> tuple[Array, Array]:
        from_signals = block_diag(np.ones((1, 1)), axes.T, from_u, invert_triangular(model.root, lower=True) @ from_y)
        from_signals[1 : 1 + n + p, 0] = np.append(state, point[:p])
        return block_diag(axes, to_y), from_signals

    return core.with_input_delays(context.delays) if context.delays.any() else core, compute_maps


def _find_operating_point(system: Array, mean: Array, n: int) -> tuple[Array, Array, Array]:
    """Return x, (u, y) and the remaining drift at the equilibrium nearest the data, or at their `mean` (1, x, u).

    An integrator's drift goes into the input offset.
    """
    m, p = len(system) - n, len(mean) - 1 - n
    following = system @ mean
    state, drift, point = mean[1 : 1 + n], following[:n] - mean[1 : 1 + n], np.append(mean[1 + n :], following[n:])
    if not n:
        return state, point, drift
    shift = solve_steady_state(system[:, 1:], drift[:, None], np.eye(m + p), -np.roll(point, m)[:, None])[:, 0]
    change = system[:, 1:] @ shift
    moved = point + np.append(shift[n:], change[n:])
    remaining = np.abs(change[:n] - shift[:n] + drift).max()
    if (
        np.abs(moved).max() > MAX_OPERATING_POINT_DISTANCE
        or remaining > 1e-6 * np.abs(drift).max() + 1e-12 * np.abs(shift).max()
    ):
        return state, point, drift
    return state + shift[:n], moved, np.zeros(n)
