"""The Kalman filter of a model whose inputs carry unknown loads, which are random walks.

At rest, a load d acts like a constant innovation b = M d with the state moved by -Z d, where Z is the error that it
leaves in the model's own filter. So one further state per output, the bias b, stands for loads at any number of inputs
and for disturbances at the outputs alike. Where they enter decides only the filter's gain.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import replace_zero_scales, symmetrize
from latentgym.core.riccati import solve_riccati
from latentgym.core.validation import Array, Mask
from latentgym.statespace.model import InnovationModel

MIN_FILTER_DECAY = 1e-7  # per sample; it keeps Z finite if the model's filter never forgets
MAX_BIAS_RATE = 0.03  # per sample, at which a disturbance that no load explains is estimated
BIAS_RATE_SHARE = 0.25  # of the loads' rate
FREQUENCY_SMOOTHING = 0.3  # keeps a resonance or a notch from deciding a load's variance


class LoadFilter(NamedTuple):
    """The steady filter of a model's core and its bias.

    Attributes:
        adaptation: the rate per sample at which it estimates a load.
        gain: (n + m, m) the predictor gain.
        innovation_cov: (m, m).
    """

    adaptation: float
    gain: Array
    innovation_cov: Array


def design_load_filter(model: InnovationModel, loaded_inputs: Mask, adaptation: float) -> LoadFilter:
    """Return the filter for loads at the `loaded_inputs` (p,), each as large as the noise at that frequency.

    Args:
        model: the plant and its noise.
        loaded_inputs: those at which a load may enter. It enters after the dead time, as a delayed walk is a walk.
        adaptation: in rad/sample. The filter follows a load up to about this frequency.
    """
    core = model.core
    m, n = core.C.shape
    F, from_taps, K, _ = core.get_predictor()
    from_loads = model.taps.sum_by_input(from_taps)[:, loaded_inputs]
    D = model.D[:, loaded_inputs]
    noise_cov = _regularize_noise(model)

    def compute_filter_errors(point: complex) -> tuple[Array, Array]:
        """Return the responses of the model's own state error and innovation to the loads, at z = `point`."""
        state_errors = np.linalg.solve(point * np.eye(n) - F, from_loads)
        return state_errors, core.C @ state_errors + D

    response = compute_filter_errors(np.exp(adaptation * (FREQUENCY_SMOOTHING + 1j)))[1]
    powers = np.vecdot(response.T, np.linalg.solve(noise_cov, response).T).real
    load_steps = adaptation / np.sqrt(np.where(powers > 0, powers, np.inf))
    Z, M = compute_filter_errors(1 + MIN_FILTER_DECAY)
    from_load_steps = np.vstack([-Z, M]) * load_steps

    from_noise = np.pad(K, ((0, m), (0, 0)))
    bias_rate = min(BIAS_RATE_SHARE * adaptation, MAX_BIAS_RATE)
    process_cov = from_noise @ noise_cov @ from_noise.T + from_load_steps @ from_load_steps.T
    process_cov[n:, n:] += bias_rate**2 * noise_cov
    A, C = _append_bias(core)

    # The solver's regularisation needs states of like size, whatever the units of the outputs.
    scales = np.sqrt(np.append(np.ones(n) / _measure_visibility(core, noise_cov), noise_cov.diagonal()))
    scaled = solve_riccati(
        (A * scales / scales[:, None]).T,
        (C * scales).T,
        symmetrize(process_cov / np.outer(scales, scales)),
        noise_cov,
        from_noise @ noise_cov / scales[:, None],
    )
    return LoadFilter(adaptation, scales[:, None] * scaled.gain.T, symmetrize(scaled.hessian))


def append_bias_states(model: InnovationModel, load_filter: LoadFilter) -> InnovationModel:
    """Return the model whose core has the bias as its last m states, and whose own filter is `load_filter`."""
    core = model.core
    m = len(model.C)
    A, C = _append_bias(core)
    excess = core.initial_excess_cov
    extended = replace(
        core,
        A=A,
        B=np.pad(core.B, ((0, m), (0, 0))),
        C=C,
        K=load_filter.gain,
        innovation_cov=load_filter.innovation_cov,
        drift=np.pad(core.drift, (0, m)),
        initial_mean=np.pad(core.initial_mean, (0, m)),
        initial_excess_cov=None if excess is None else np.pad(excess, (0, m)),
    )
    return model.with_core(extended)


def _append_bias(core: InnovationModel) -> tuple[Array, Array]:
    """Return A and C for the state (x, b)."""
    m = len(core.C)
    A = block_diag(core.A, np.eye(m))
    A[: core.order, core.order :] = core.K
    return A, np.hstack([core.C, np.eye(m)])


def _regularize_noise(model: InnovationModel) -> Array:
    """Return the innovation covariance, with a little independent noise on each output, so that it is invertible."""
    return np.asarray(model.innovation_cov + np.diag(1e-6 * replace_zero_scales(model.innovation_cov.diagonal())))


def _measure_visibility(core: InnovationModel, noise_cov: Array) -> float:
    """Return the largest squared effect of a unit state on the whitened outputs."""
    return float(np.vecdot(core.C.T, np.linalg.solve(noise_cov, core.C).T).max()) or 1.0
