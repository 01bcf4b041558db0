"""The dynamics from one input to one output: the modes that shape its response, its zeros, and how pairs interact."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigvals

from latentgym.core.linalg import replace_zero_scales
from latentgym.core.validation import Array, Mask
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import MAX_UNDRIVEN_COUPLING, REST_POINT
from latentgym.statespace.responses import (
    DcGain,
    compute_dc_gain,
    compute_poles,
    compute_step_response,
    compute_transfer_errors,
    decompose_modes,
    find_unstable_poles,
)
from latentgym.statespace.uncertainty import Estimate, ModelUncertainty

MAX_RESONANCES = 3
MAX_OTHER_MODES = 2
MAX_RESONANT_DAMPING = 0.5
MIN_RESONANT_SHARE = 0.5  # of the response at the mode's own frequency
MIN_MODE_SHARE = 0.05  # of the largest mode's part in the step response
MIN_RADIUS = 0.02  # a faster mode has passed within a sample
MIN_SCORE = 4.0  # standard deviations
PEAK_OFFSET = 0.005  # a resonance is evaluated this far outside the unit circle, relative to its frequency
MIN_UNDERSHOOT = 0.02  # of the response's size
MAX_ZERO = 1e4  # a larger one is a zero at infinity, moved by rounding
CANCELLATION_DISTANCE = 1e-6


class Mode(NamedTuple):
    """A pole of a pair, in the upper half plane."""

    pole: complex
    is_unstable: bool


def find_dominant_modes(
    model: InnovationModel, uncertainty: ModelUncertainty, gain: DcGain, step_count: int
) -> list[list[list[Mode]]]:
    """Return, by output and then by input, the resonances and then the modes that make up most of the step response.

    A resonance counts if it dominates the response at its own frequency, however small its part in a step. A
    mode that outlasts the `step_count` samples of that response counts with its part until then.
    """
    core = model.core
    poles, _, vectors = decompose_modes(model)
    is_unstable = find_unstable_poles(compute_poles(model, uncertainty))
    from_inputs = _remove_rounding(np.linalg.lstsq(vectors, model.taps.sum_by_input(core.B))[0].T)
    residues = _remove_rounding(core.C @ vectors)[:, None] * from_inputs  # their moduli, (m, p, n)
    residues *= (poles.imag >= 0) & (np.abs(poles) > MIN_RADIUS)
    peaks = _measure_resonances(model, uncertainty, poles, residues)
    step_parts = residues / np.abs(1 - poles).clip(1 / step_count)

    def list_modes(i: int, j: int) -> list[Mode]:
        parts = step_parts[i, j].copy()
        if gain.is_slope[i, j]:  # the slope stands for the integrator
            integrator = np.where(parts > 0, np.abs(poles - 1), np.inf).argmin()
            parts[residues[i, j] < MIN_MODE_SHARE * residues[i, j, integrator]] = 0.0
            parts[integrator] = 0.0
        resonances = _list_largest(peaks[i, j], MAX_RESONANCES, 0.0)
        others = _list_largest(parts, MAX_OTHER_MODES, MIN_MODE_SHARE)
        indices = dict.fromkeys([*resonances, *np.flatnonzero(is_unstable & (parts > 0))[:MAX_OTHER_MODES], *others])
        return [Mode(complex(poles[index]), bool(is_unstable[index])) for index in indices]

    return [[list_modes(i, j) for j in range(model.D.shape[1])] for i in range(len(model.C))]


def _remove_rounding(couplings: Array) -> Array:
    """Return the moduli of `couplings` (channels, n), with 0 for each mode that a channel does not reach."""
    moduli = np.abs(couplings)
    return np.where(moduli > MAX_UNDRIVEN_COUPLING * moduli.max(axis=1, keepdims=True), moduli, 0.0)


def _list_largest(sizes: Array, max_count: int, min_share: float) -> list[int]:
    """Return the indices of up to `max_count` largest `sizes` that exceed `min_share` of the maximum."""
    return [int(index) for index in np.argsort(-sizes)[:max_count] if sizes[index] > min_share * sizes.max()]


def _measure_resonances(model: InnovationModel, uncertainty: ModelUncertainty, poles: Array, residues: Array) -> Array:
    """Return (m, p, n) each mode's gain at its own frequency, where that is a significant peak of the pair; else 0."""
    rates = np.log(np.where(poles == 0, 1e-300, poles))
    indices = np.flatnonzero((poles.imag > 0) & (np.abs(rates.real) < MAX_RESONANT_DAMPING * np.abs(rates)))
    peaks = np.zeros(residues.shape)
    if not len(indices):
        return peaks
    rates = rates[indices]
    points = np.exp(rates.real.clip(0) + PEAK_OFFSET * rates.imag + 1j * rates.imag)
    response, errors = compute_transfer_errors(model, uncertainty, points)
    thresholds = np.maximum(MIN_RESONANT_SHARE * np.abs(response), MIN_SCORE * np.linalg.norm(errors, axis=-1))
    own_gains = residues[..., indices] / np.abs(points - poles[indices])
    peaks[..., indices] = np.where(own_gains > np.moveaxis(thresholds, 0, -1), own_gains, 0.0)
    return peaks


def measure_undershoot(model: InnovationModel, uncertainty: ModelUncertainty, step_response: Array) -> Array:
    """Return (m, p) how far each `step_response` (steps, m, p) first moves against its final value, or 0."""
    forward = step_response * np.sign(step_response[-1])
    has_started = np.maximum.accumulate(forward, axis=0) > MIN_UNDERSHOOT * forward[-1]
    backward = np.where(has_started, 0.0, -forward)
    depths = backward.max(axis=0)
    # An integrator's final value grows without end, so its undershoot is compared with its steepest step.
    sizes = np.minimum(forward[-1], np.abs(np.diff(forward, axis=0)).max(axis=0) / MIN_UNDERSHOOT)
    is_deep = depths > MIN_UNDERSHOOT * sizes
    if not is_deep.any():
        return np.zeros(depths.shape)
    rows = np.where(is_deep, backward.argmax(axis=0), 0)
    std = compute_step_response(model, uncertainty, int(rows.max()) + 1).std
    return np.where(is_deep & (depths > MIN_SCORE * np.take_along_axis(std, rows[None], axis=0)[0]), depths, 0.0)


def compute_zeros(model: InnovationModel, output: int, channel: int) -> Array:
    """Return the discrete zeros of one pair without its dead time, largest modulus first."""
    core = model.core
    n = core.order
    b = model.taps.sum_by_input(core.B)[:, channel]
    c = core.C[output]
    scales = replace_zero_scales(np.array([np.linalg.norm(b), np.linalg.norm(c)]))
    b = b / scales[0]
    c = c / scales[1]
    d = model.D[output, channel] / scales.prod()
    if not model.with_input_delays(0).impulse_response(n + 1 + int(model.taps.lags.max()))[:, output, channel].any():
        return np.zeros(0, dtype=complex)
    # Rosenbrock's pencil loses rank at each zero, and at each pole that the pair does not have.
    zeros = eigvals(np.block([[core.A, b[:, None]], [c, d]]), np.diag(np.append(np.ones(n), 0.0)))
    zeros = zeros[np.abs(zeros) < MAX_ZERO]
    for pole in eigvals(core.A):
        distances = np.abs(zeros - pole)
        if distances.min(initial=1.0) < CANCELLATION_DISTANCE:
            zeros = np.delete(zeros, distances.argmin())
    return np.asarray(zeros[np.argsort(-np.abs(zeros), kind="stable")])


def _compute_gain_errors(model: InnovationModel, uncertainty: ModelUncertainty) -> tuple[Array, Array]:
    """Return the transfer matrix (m, p) at z = 1, and its independent errors (m, p, k).

    An integrator's estimated pole makes those meaningless. Each slope then stands for a huge gain, with its own error.
    """
    means, errors = compute_transfer_errors(model, uncertainty, np.array([REST_POINT]))
    gain = compute_dc_gain(model, uncertainty)
    if not gain.is_slope.any():
        return means[0], errors[0]
    scales = np.where(gain.is_slope, (model.dt or 1.0) / (REST_POINT - 1), 1.0)
    deviations = np.where(np.isinf(gain.std), 0.0, scales * gain.std)
    return scales * gain.mean, np.diag(deviations.ravel()).reshape(*scales.shape, -1)


def compute_relative_gains(
    model: InnovationModel, uncertainty: ModelUncertainty, outputs: Mask, inputs: Mask
) -> Estimate:
    """Return Bristol's relative gain array G * inv(G)' of equally many `outputs` (m,) and `inputs` (p,), at z = 1.

    Raises:
        ValueError: if those gains are singular.
    """
    gains, errors = _compute_gain_errors(model, uncertainty)
    gains = gains[outputs][:, inputs]
    errors = errors[outputs][:, inputs]
    # The array does not depend on the channels' units, but the test for a singular matrix does.
    for axis in (1, 0):
        scales = replace_zero_scales(np.abs(gains).max(axis=axis, keepdims=True))
        gains = gains / scales
        errors = errors / scales[..., None]
    if np.linalg.matrix_rank(gains) < len(gains):
        raise ValueError("The steady-state gains are singular, so these inputs cannot set these outputs independently.")
    inverse = np.linalg.inv(gains)
    errors = np.moveaxis(errors, -1, 0)
    changes = errors * inverse.T - gains * (inverse @ errors @ inverse).mT
    is_unidentified = inputs[list(uncertainty.unidentified_inputs)].any()
    return Estimate(gains * inverse.T, np.linalg.norm(changes, axis=0) + (np.inf if is_unidentified else 0.0))
