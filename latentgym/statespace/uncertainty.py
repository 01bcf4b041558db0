"""The uncertainty of a model's parameters, and of the responses that follow from them (the delta method)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eig

from latentgym.core.recursion import iterate_chunks, propagate_batch, propagate_state
from latentgym.core.validation import Array, Mask
from latentgym.statespace.delays import Taps
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.modes import find_undriven_modes

REST_POINT = 1 + 1e-11  # z = 1, but off any pole of an undriven random walk
INTEGRATOR_DEVIATIONS = 2.0  # a driven pole this near to 1 may be an integrator
MIN_INTEGRATOR_RADIUS = 0.99
MAX_SETTLING_STEPS = 5000


class Estimate(NamedTuple):
    """Values and their standard deviations, of equal shape."""

    mean: Array
    std: Array


class DcGain(NamedTuple):
    """Each is (m, p). Where `is_slope`, the plant integrates: the value is the output's slope per second (per sample
    without a sample time) under a unit step."""

    mean: Array
    std: Array
    is_slope: Mask


class FrequencyResponse(NamedTuple):
    """Each is (len(omega), m, p). `mean` is complex, and `phase_std` is in radians."""

    mean: Array
    magnitude_std: Array
    phase_std: Array


@dataclass(frozen=True, eq=False)
class ModelError:
    """Dynamics beyond the model's order, as a further term in its innovation.

    With s the past (u, y) through a first-order lag at each of the `poles`, that term is
    `to_outputs @ (mean + root @ Z).T @ s`, where Z is standard normal. Here u is the p inputs of the model's core,
    one per tap.
    """

    poles: Array  # (J,)
    mean: Array  # (J (p + m), r)
    root: Array  # (J (p + m), k)
    to_outputs: Array  # (m, r)


@dataclass(frozen=True, eq=False)
class ModelUncertainty:
    """The error of [drift A B K; y_offset C D 0] of a model's core is `(left * (root @ z)) @ right.T`, z ~ N(0, I).

    `alternative` is a competing model, such as that of the next order, which is right with `alternative_weight`.
    It has the same taps as the model. Here n and p count the states and the inputs of the core, which has one input
    per tap.
    """

    left: Array  # (n + m, k)
    right: Array  # (1 + n + p + m, k)
    root: Array  # (k, k)
    alternative: InnovationModel | None = None
    alternative_weight: float = 0.0
    change_sample: int | None = None  # near which the plant changed in the training data, if it did
    model_error: ModelError | None = None

    def compute_changes(self, noise: Array) -> Array:
        """Return the errors (..., n + m, 1 + n + p + m) for the values `noise` (..., k) of z."""
        return np.asarray((self.left * (noise @ self.root.T)[..., None, :]) @ self.right.T)


def make_exact_uncertainty(model: InnovationModel) -> ModelUncertainty:
    n, (m, p) = model.core.order, model.core.D.shape
    return ModelUncertainty(np.zeros((n + m, 1)), np.zeros((1 + n + p + m, 1)), np.zeros((1, 1)))


def perturb_model(model: InnovationModel, uncertainty: ModelUncertainty, noise: Array) -> InnovationModel:
    """Return `model` moved by `noise` (k,) standard deviations."""
    core, change = model.core, uncertainty.compute_changes(noise)
    n, m = core.order, len(core.C)
    drift, A, B, K = np.split(change[:n], [1, 1 + n, -m], axis=1)
    offset, C, D, _ = np.split(change[n:], [1, 1 + n, -m], axis=1)
    moved = replace(
        core, A=core.A + A, B=core.B + B, C=core.C + C, D=core.D + D * core.D.any(axis=0), K=core.K + K,
        drift=core.drift + drift[:, 0], y_offset=core.y_offset + offset[:, 0],
    )  # fmt: skip
    return model.with_core(moved)


def sample_models(
    model: InnovationModel, uncertainty: ModelUncertainty, count: int, seed: int | None
) -> list[InnovationModel]:
    rng = np.random.default_rng(seed)
    return [
        uncertainty.alternative
        if uncertainty.alternative and rng.random() < uncertainty.alternative_weight
        else perturb_model(model, uncertainty, rng.standard_normal(len(uncertainty.root)))
        for _ in range(count)
    ]


def compute_step_response(model: InnovationModel, uncertainty: ModelUncertainty, steps: int) -> Estimate:
    mean = model.impulse_response(steps).cumsum(axis=0)
    variance = _compute_response_variance(model.core, model.taps, uncertainty, np.ones(steps))
    if other := uncertainty.alternative:
        variance = (
            variance + uncertainty.alternative_weight * (other.impulse_response(steps).cumsum(axis=0) - mean) ** 2
        )
    return Estimate(mean, np.sqrt(variance))


def compute_frequency_response(
    model: InnovationModel, uncertainty: ModelUncertainty, omega: Array
) -> FrequencyResponse:
    points = np.exp(1j * omega * (model.dt or 1.0))
    mean, errors = _compute_transfer_errors(model, uncertainty, np.where(omega == 0, REST_POINT, points))
    errors *= np.exp(-1j * np.angle(mean))[..., None]  # along the response, and across it
    along, across = np.linalg.norm(errors.real, axis=-1), np.linalg.norm(errors.imag, axis=-1)
    phase_std = np.minimum(across / np.abs(mean).clip(1e-300), np.pi)
    return FrequencyResponse(mean * points[:, None, None] ** -model.input_delays, along, phase_std)


def compute_poles(model: InnovationModel, uncertainty: ModelUncertainty) -> Estimate:
    """Return the poles of the core, largest modulus first, and the root mean square distance of their errors."""
    n = model.core.order
    poles, left, right = eig(model.core.A, left=True)
    overlaps = np.sum(left.conj() * right, axis=0)
    changes = (left.conj().T @ uncertainty.left[:n]) * (right.T @ uncertainty.right[1 : 1 + n])
    std = np.linalg.norm(changes @ uncertainty.root, axis=1) / np.abs(overlaps).clip(1e-150)
    order = np.argsort(-np.abs(poles), kind="stable")
    return Estimate(poles[order], std[order])


def compute_dc_gain(model: InnovationModel, uncertainty: ModelUncertainty) -> DcGain:
    core, poles = model.core, compute_poles(model, uncertainty)
    means, errors = _compute_transfer_errors(model, uncertainty, np.array([REST_POINT]))
    gain = DcGain(means[0], np.linalg.norm(errors[0], axis=-1), np.zeros(model.D.shape, dtype=bool))
    undriven = find_undriven_modes(core.A, core.B)[0]
    is_driven = np.abs(poles.mean[:, None] - undriven).min(axis=1, initial=1) > 1e-12
    distances = np.abs(1 - poles.mean)
    may_integrate = distances < np.minimum(1e-7 + INTEGRATOR_DEVIATIONS * poles.std, 1 - MIN_INTEGRATOR_RADIUS)
    if not (is_driven & may_integrate).any() or (np.abs(poles.mean[~may_integrate]) > 1.001).any():
        return gain
    # Once the other modes have settled, an integrator's impulse response is its slope.
    radius = np.abs(poles.mean[is_driven & ~may_integrate]).max(initial=0.1).clip(0.1, 1 - 1e-9)
    steps = int(min(core.order + 2 - 10 / np.log(radius), MAX_SETTLING_STEPS))
    # The lags between an input's taps stay: if their slopes cancel, those lags decide the gain.
    undelayed = model.with_input_delays(0)
    steps += int(undelayed.taps.lags.max())
    impulse = undelayed.impulse_response(steps)
    slope_std = np.sqrt(_compute_response_variance(core, undelayed.taps, uncertainty, np.eye(1, steps)[0])[-1])
    is_slope = np.abs(impulse[-1]) > 3 * slope_std + 2e-4 * np.abs(impulse).max(axis=0)
    settled_std = np.sqrt(_compute_response_variance(core, undelayed.taps, uncertainty, np.ones(steps))[-1])
    dt = model.dt or 1.0
    return DcGain(
        np.where(is_slope, impulse[-1] / dt, impulse.sum(axis=0)),
        np.where(is_slope, slope_std / dt, settled_std),
        is_slope,
    )


def _compute_transfer_errors(
    model: InnovationModel, uncertainty: ModelUncertainty, points: Array
) -> tuple[Array, Array]:
    """Return the transfer matrix without `input_delays` at `points`, (len, m, p), and its independent errors.

    The errors are (len, m, p, k + 1). Those of an input's taps are correlated, so they are summed with their signs.
    """
    core, other = model.core, uncertainty.alternative.core if uncertainty.alternative else model.core
    n, m = core.order, len(core.C)

    def compute_resolvents(each: InnovationModel) -> Array:
        return np.linalg.inv(points[:, None, None] * np.eye(each.order) - each.A)

    resolvents = compute_resolvents(core)
    states = resolvents @ core.B
    mean = core.C @ states + core.D
    to_outputs = core.C @ resolvents @ uncertainty.left[:n] + uncertainty.left[n:]
    from_inputs = states.mT @ uncertainty.right[1 : 1 + n] + uncertainty.right[1 + n : -m]
    errors = (to_outputs[:, :, None] * from_inputs[:, None]) @ uncertainty.root
    disagreement = other.C @ (compute_resolvents(other) @ other.B) + other.D - mean
    errors = np.concatenate([errors, uncertainty.alternative_weight**0.5 * disagreement[..., None]], axis=-1)
    taps = model.taps.with_delays(0)
    if not taps.lags.any():
        return mean, errors
    return taps.combine_responses(mean, points), taps.combine_responses(errors, points)


def _compute_response_variance(
    core: InnovationModel, taps: Taps, uncertainty: ModelUncertainty, signal: Array
) -> Array:
    """Return the variance (steps, m, p) of the response to `signal` (steps,) on each input, through all its taps."""
    n, m, k = core.order, len(core.C), len(uncertainty.root)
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
            jacobian, carried = core.C @ changes[:-1] + uncertainty.left[n:] * drive[:, None], changes[-1:]
            variance[rows, :, channel] = np.sum((jacobian @ uncertainty.root) ** 2, axis=-1)
    return variance
