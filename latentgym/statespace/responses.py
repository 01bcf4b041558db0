"""A model's responses, with the deviations that follow from its uncertainty (the delta method)."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eig

from latentgym.core.recursion import iterate_chunks, propagate_batch, propagate_state
from latentgym.core.validation import Array, Mask
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import REST_POINT, find_undriven_modes
from latentgym.statespace.uncertainty import Estimate, ModelUncertainty, list_gaussian_components

INTERVAL_SCORE = 1.96  # standard deviations in half a 95% interval
MARGINAL_SCORE = 3.0  # standard deviations within which a pole may lie on the unit circle
MIN_DECAY = 1e-7  # per sample; a slower pole is an integrator
MIN_INTEGRATOR_RADIUS = 0.99
MIN_SLOPE_SHARE = 2e-4  # of the largest rise of a step response
MAX_SETTLED_SHARE = 0.1
SLOPE_WINDOW = 20  # samples; a slow input does not determine the rise within one
MAX_SETTLING_STEPS = 5000


class DcGain(NamedTuple):
    """The steady-state gain of each input-output pair.

    Attributes:
        mean: (m, p) the gains.
        std: (m, p) their standard deviations.
        is_slope: (m, p) whether the pair integrates. Its value is then the output's slope per second (per sample
            without a sample time) under a unit step.
    """

    mean: Array
    std: Array
    is_slope: Mask


class FrequencyResponse(NamedTuple):
    """The frequency response at N frequencies.

    Attributes:
        mean: (N, m, p) the complex gains.
        magnitude_std: (N, m, p) the standard deviations of their moduli.
        phase_std: (N, m, p) those of their phases, in radians.
    """

    mean: Array
    magnitude_std: Array
    phase_std: Array


def compute_step_response(model: InnovationModel, uncertainty: ModelUncertainty, steps: int) -> Estimate:
    """Return the response (steps, m, p) to a unit step on each input."""
    return _compute_pulse_response(model, uncertainty, steps, width=steps)


def compute_frequency_response(
    model: InnovationModel, uncertainty: ModelUncertainty, omega: Array
) -> FrequencyResponse:
    """Return the response at `omega` (N,), in rad/s, or in rad/sample without a sample time."""
    points = np.exp(1j * omega * (model.dt or 1.0))
    mean, errors = compute_transfer_errors(model, uncertainty, np.where(omega == 0, REST_POINT, points))
    errors *= np.exp(-1j * np.angle(mean))[..., None]
    along_response = _mark_unidentified(np.linalg.norm(errors.real, axis=-1), uncertainty)
    across_response = _mark_unidentified(np.linalg.norm(errors.imag, axis=-1), uncertainty)
    phase_std = np.minimum(across_response / np.abs(mean).clip(1e-150), np.pi)
    return FrequencyResponse(mean, along_response, phase_std)


def decompose_modes(model: InnovationModel) -> tuple[Array, Array, Array]:
    """Return the poles (n,) of the core, largest modulus first, and their left and right eigenvectors as columns."""
    poles, left, right = eig(model.core.A, left=True)
    order = np.argsort(-np.abs(poles), kind="stable")
    return poles[order], left[:, order], right[:, order]


def compute_poles(model: InnovationModel, uncertainty: ModelUncertainty) -> Estimate:
    """Return the poles of `decompose_modes`, and the root mean square distance of their errors."""
    n = model.core.order
    poles, left, right = decompose_modes(model)
    overlaps = np.sum(left.conj() * right, axis=0)
    changes = (left.conj().T @ uncertainty.left[:n]) * (right.T @ uncertainty.right[1 : 1 + n])
    std = np.linalg.norm(changes @ uncertainty.root, axis=1) / np.abs(overlaps).clip(1e-150)
    return Estimate(poles, std)


def _find_marginal_poles(poles: Estimate, distances: Array) -> Mask:
    """Return which `poles` (n,) may lie on the stability boundary, given their `distances` (n,) from it."""
    return np.asarray(distances < np.minimum(MIN_DECAY + MARGINAL_SCORE * poles.std, 1 - MIN_INTEGRATOR_RADIUS))


def find_unstable_poles(poles: Estimate) -> Mask:
    """Return which `poles` (n,) lie outside the unit circle, and cannot be those of an undamped plant."""
    growth = np.abs(poles.mean) - 1
    return (growth > 0) & ~_find_marginal_poles(poles, growth)


def compute_dc_gain(model: InnovationModel, uncertainty: ModelUncertainty) -> DcGain:
    """Return the steady-state gains, or the slopes of the pairs that integrate.

    Where a pole may be an integrator, each pair is of one of three kinds. Its gain is clearly finite; or its step
    response still rises once all other modes have settled; or it bypasses that pole, and has settled too.
    """
    points = np.array([REST_POINT])
    means, errors = compute_transfer_errors(model, uncertainty, points)
    transfer = Estimate(means[0], _mark_unidentified(np.linalg.norm(errors[0], axis=-1), uncertainty))
    poles = compute_poles(model, uncertainty)
    is_driven, may_integrate = _classify_poles(model, poles)
    if not (is_driven & may_integrate).any() or find_unstable_poles(poles).any():
        return DcGain(*transfer, np.zeros(model.D.shape, dtype=bool))

    # Two slow poles can each be uncertain, while the gain that they make is clearly finite.
    parameter_std = np.linalg.norm(_compute_parameter_errors(model, uncertainty, points)[0], axis=-1)
    has_exact_integrator = np.abs(1 - poles.mean[is_driven]).min() < MIN_DECAY
    is_finite = (MARGINAL_SCORE * parameter_std < np.abs(transfer.mean)) & (not has_exact_integrator)

    steps = _count_settling_steps(model, poles.mean[is_driven & ~may_integrate]) + SLOPE_WINDOW
    step = compute_step_response(model, uncertainty, steps)
    rise = _compute_pulse_response(model, uncertainty, steps, SLOPE_WINDOW)
    final_rise = np.abs(rise.mean[-1])
    peak_rise = np.abs(rise.mean).max(axis=0)
    is_slope = ~is_finite & (final_rise > MARGINAL_SCORE * rise.std[-1] + MIN_SLOPE_SHARE * peak_rise)
    has_settled = ~is_finite & (final_rise <= MAX_SETTLED_SHARE * peak_rise)
    window = SLOPE_WINDOW * (model.dt or 1.0)
    return DcGain(
        np.select([is_slope, has_settled], [rise.mean[-1] / window, step.mean[-1]], transfer.mean),
        np.select([is_slope, has_settled], [rise.std[-1] / window, step.std[-1]], transfer.std),
        is_slope,
    )


def compute_settled_response(model: InnovationModel, uncertainty: ModelUncertainty) -> Array | None:
    """Return the step response (steps, m, p) until all but the integrators have settled; None if it grows faster."""
    poles = compute_poles(model, uncertainty)
    is_driven, may_integrate = _classify_poles(model, poles)
    if find_unstable_poles(poles).any():
        return None
    steps = _count_settling_steps(model, poles.mean[is_driven & ~may_integrate]) + SLOPE_WINDOW
    return model.impulse_response(steps).cumsum(axis=0)


def has_settling_plant(model: InnovationModel, uncertainty: ModelUncertainty) -> bool:
    """Return whether each pole that an input drives lies clearly inside the unit circle."""
    poles = compute_poles(model, uncertainty)
    is_marginal = _find_marginal_poles(poles, 1 - np.abs(poles.mean))
    return not (is_marginal & _classify_poles(model, poles)[0]).any()


def _classify_poles(model: InnovationModel, poles: Estimate) -> tuple[Mask, Mask]:
    """Return which `poles` (n,) an input drives, and which may be integrators."""
    undriven = find_undriven_modes(model.core.A, model.core.B)[0]
    is_driven = np.abs(poles.mean[:, None] - undriven).min(axis=1, initial=1) > 1e-12
    return is_driven, _find_marginal_poles(poles, np.abs(1 - poles.mean))


def _count_settling_steps(model: InnovationModel, poles: Array) -> int:
    """Return the samples after which the dead time has passed, and the modes of `poles` have decayed."""
    radius = np.abs(poles).max(initial=0.1).clip(max=1 - 1e-9)
    return int(min(model.core.order + 2 - 10 / np.log(radius), MAX_SETTLING_STEPS) + model.taps.lags.max(initial=0))


def compute_transfer_errors(
    model: InnovationModel, uncertainty: ModelUncertainty, points: Array
) -> tuple[Array, Array]:
    """Return the transfer matrix (N, m, p) at z = `points` (N,), and its independent errors (N, m, p, k)."""
    mean = _evaluate_transfer(model, points)
    errors = [
        np.sqrt(weight) * _compute_parameter_errors(each, own_uncertainty, points)
        for each, own_uncertainty, weight in list_gaussian_components(model, uncertainty)
    ]
    errors += [
        np.sqrt(each.weight) * (_evaluate_transfer(each.model, points) - mean)[..., None]
        for each in uncertainty.alternatives
    ]
    return mean, np.concatenate(errors, axis=-1)


def _mark_unidentified(std: Array, uncertainty: ModelUncertainty) -> Array:
    """Return `std` (..., p), with infinity for each input whose effect is unknown."""
    return np.where(np.isin(np.arange(std.shape[-1]), uncertainty.unidentified_inputs), np.inf, std)


def _evaluate_transfer(model: InnovationModel, points: Array) -> Array:
    """Return the transfer matrix (N, m, p) at z = `points` (N,), by one batched solve."""
    core = model.core
    states = np.linalg.solve(points[:, None, None] * np.eye(core.order) - core.A, core.B[None])
    return model.taps.combine_responses(core.C @ states + core.D, points)


def _compute_parameter_errors(model: InnovationModel, uncertainty: ModelUncertainty, points: Array) -> Array:
    """Return the errors (N, m, p, k) of the transfer matrix that those of the model's own parameters cause."""
    core = model.core
    m, n = core.C.shape
    resolvents = np.linalg.inv(points[:, None, None] * np.eye(n) - core.A)
    to_outputs = core.C @ resolvents @ uncertainty.left[:n] + uncertainty.left[n:]
    from_taps = (resolvents @ core.B).mT @ uncertainty.right[1 : 1 + n] + uncertainty.right[1 + n : -m]
    # The errors of an input's taps are correlated, so they are summed with their signs.
    from_inputs = model.taps.combine_responses(from_taps[:, None], points)
    return np.tensordot(to_outputs[:, :, None] * from_inputs, uncertainty.root, axes=1)


def _compute_pulse_response(model: InnovationModel, uncertainty: ModelUncertainty, steps: int, width: int) -> Estimate:
    """Return the response (steps, m, p) to a unit pulse of `width` samples."""

    def compute_mean(each: InnovationModel) -> Array:
        response = each.impulse_response(steps).cumsum(axis=0)
        response[width:] -= response[: max(steps - width, 0)].copy()
        return response

    signal = (np.arange(steps) < width).astype(float)
    mean = compute_mean(model)
    variance = np.zeros(mean.shape)
    for each, own_uncertainty, weight in list_gaussian_components(model, uncertainty):
        variance += weight * _compute_parameter_variance(each, own_uncertainty, signal)
    for alternative in uncertainty.alternatives:
        variance += alternative.weight * (compute_mean(alternative.model) - mean) ** 2
    return Estimate(mean, _mark_unidentified(np.sqrt(variance), uncertainty))


def _compute_parameter_variance(model: InnovationModel, uncertainty: ModelUncertainty, signal: Array) -> Array:
    """Return the variance (steps, m, p) of the response to `signal` (steps,) on each input, through all its taps."""
    core = model.core
    taps = model.taps
    m, n = core.C.shape
    k = len(uncertainty.root)
    A = np.array(core.A, order="C")
    from_states = uncertainty.right[1 : 1 + n]
    from_taps = uncertainty.right[1 + n : -m]
    tap_signals = taps.read_signals(np.tile(signal[:, None], taps.input_count), fill_value=0.0)
    variance = np.empty((len(signal), m, taps.input_count))
    for channel in range(taps.input_count):
        is_driven = taps.channels == channel
        inputs = tap_signals[:, is_driven]
        states = inputs @ core.B[:, is_driven].T
        propagate_state(A, states, np.zeros(n))
        carried = np.zeros((1, n, k))
        for rows in iterate_chunks(len(signal), n * k):
            drive = states[rows] @ from_states + inputs[rows] @ from_taps[is_driven]
            changes = np.concatenate([carried, uncertainty.left[:n] * drive[:, None]])
            propagate_batch(A, changes)
            jacobian = core.C @ changes[:-1] + uncertainty.left[n:] * drive[:, None]
            carried = changes[-1:]
            variance[rows, :, channel] = np.sum(np.tensordot(jacobian, uncertainty.root, axes=1) ** 2, axis=-1)
    return variance
