"""What a model does without measurements: its free run, its forecast and its responses."""

from typing import Any, NamedTuple

import numpy as np

from latentgym.core.linalg import compute_observability
from latentgym.core.recursion import propagate_state
from latentgym.core.validation import Array, as_count, as_signal
from latentgym.statespace.delays import shift_inputs
from latentgym.statespace.filtering import run_filter
from latentgym.statespace.missing_inputs import impute_inputs
from latentgym.statespace.square_root_filter import ExcessCovariance
lazy from latentgym.statespace.model import InnovationModel


class Forecast(NamedTuple):
    """The outputs after the end of a run.

    Attributes:
        mean: (steps, m) their expected values.
        std: (steps, m) their standard deviations.
    """

    mean: Array
    std: Array


def run_open_loop(model: InnovationModel, u: Array, start: Array) -> Array:
    """Return the outputs (T, m) from the core's state `start`, under inputs as `prepare_inputs` gives them."""
    core = model.core
    states = u @ core.B.T + core.drift
    propagate_state(core.A, states, start)
    return model.compute_outputs(states, u)


def as_simulated_inputs(u: Any, input_count: int) -> Array:
    """Return the inputs (T, p) of a free run. Without inputs, `u` may be the number of steps."""
    if not input_count and np.ndim(u) == 0:
        return np.zeros((as_count(u, "the number of steps"), 0))
    return as_signal(u, "u", input_count)


def as_future_inputs(past_u: Array, u_offset: Array, u: Any, steps: int | None) -> Array:
    """Return the inputs (steps, p) of a forecast: `u`, or else the last known value of each column of `past_u`."""
    input_count = past_u.shape[1]
    if u is None:
        held_deviations = impute_inputs(past_u - u_offset, np.zeros(input_count), np.ones(input_count))[0]
        u = np.repeat(held_deviations[-1:] + u_offset, as_count(steps, "steps (or give the future inputs u)"), axis=0)
    future_u = as_signal(u, "u", input_count)
    if steps not in (None, len(future_u)):
        raise ValueError(f"steps is {steps}, but u has {len(future_u)} rows; give one or the other.")
    return future_u


def compute_forecast(model: InnovationModel, past_u: Array, past_y: Array, future_u: Array) -> Forecast:
    """Filter the past samples, then run the model under `future_u` (steps, p). All are in the user's units."""
    past_count = len(past_y)
    u, input_std = model.prepare_inputs(np.vstack([past_u, future_u]))
    past = run_filter(model.filter_matrices, model.initial_mean, u[:past_count], input_std[:past_count], past_y)
    mean = run_open_loop(model, u[past_count:], past.final_state)
    return Forecast(mean, _compute_forecast_std(model, past.final_covariance, len(future_u)))


def _compute_forecast_std(model: InnovationModel, excess: ExcessCovariance, steps: int) -> Array:
    """Return (steps, m) the root of the diagonal of `S + sum over j < k of H[j] S H[j]' + C A^k excess (C A^k)'`.

    Here S is the innovation covariance, and `H[j] = C A^j K`.
    """
    core = model.core
    state_responses = compute_observability(core.A, core.C, steps)
    noise_responses = state_responses @ (core.K @ model.noise_root)
    step_variances = np.sum(noise_responses**2, axis=2)
    variances = np.diag(model.innovation_cov) + np.cumsum(step_variances, axis=0) - step_variances
    variances += excess.compute_variances(state_responses)
    return np.asarray(np.sqrt(variances.clip(0)))


def compute_impulse_response(model: InnovationModel, steps: int) -> Array:
    """Return (steps, m, p): the core's response D, C B, C A B, ... to each tap, delayed and summed by input."""
    core = model.core
    m, tap_count = core.D.shape
    through_states = compute_observability(core.A, core.C, steps - 1) @ core.B
    response = np.concatenate([core.D[None], through_states]).reshape(steps, m * tap_count)
    delayed = shift_inputs(response, np.tile(model.taps.lags, m), fill_value=0.0)
    return model.taps.sum_by_input(delayed.reshape(steps, m, tap_count))


def evaluate_transfer(model: InnovationModel, points: Array) -> Array:
    """Return the transfer matrix (N, m, p), dead time included, at z = `points` (N,)."""
    core = model.core
    identity = np.eye(core.order)
    # One point at a time, so that the memory does not grow as N n^2.
    gains = np.array([core.C @ np.linalg.solve(z * identity - core.A, core.B) for z in points])
    return model.taps.combine_responses(gains + core.D, points)
