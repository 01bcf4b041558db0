"""A control law around a stack of plants: how fast each loop grows, and the responses of the nominal one."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import matrix_balance, schur

from latentgym.control.design import Design, make_control_law
from latentgym.control.plants import Plants, make_plants
from latentgym.core.validation import Array
from latentgym.statespace.regulator import ClosedLoop, LinearLaw, close_loop

SQUARINGS = 20
MAX_LOG_NORM = 1e3
MIN_FREQUENCY = 1e-5  # rad/sample
FREQUENCY_COUNT = 400


class Margins(NamedTuple):
    """The disk margin at the plant's inputs. The loop stays stable if all inputs change at once within either margin.

    Attributes:
        gain: the factor by which each input's gain may rise or fall.
        phase_degrees: the phase by which each input may lead or lag.
    """

    gain: float
    phase_degrees: float


class LoopResponses(NamedTuple):
    """The responses of the action in the nominal loop, at N frequencies.

    Attributes:
        omega: (N,) in rad/sample, ascending.
        to_input_error: (N, p, p) to a signal that is added to the plant's input.
        to_sensor_error: (N, p, m) to one that is added to the measurement.
    """

    omega: Array
    to_input_error: Array
    to_sensor_error: Array


def compute_growth_rates(design: Design, plants: list[Plants]) -> Array:
    """Return the log spectral radius of the design's loop around each plant, or a negative bound on it."""
    law = make_control_law(design)
    return np.concatenate([_bound_log_radii(_close_tapped_loops(design, law, stack).F) for stack in plants])


def compute_loop_responses(design: Design, frequency_count: int = FREQUENCY_COUNT) -> LoopResponses:
    """Return the responses on a logarithmic grid, and at the frequency of each pole of the loop."""
    problem = design.problem
    law = make_control_law(design)
    plants = make_plants(problem, problem.model)[0]
    loop = _close_tapped_loops(design, law, plants)
    balanced, (scales, _) = matrix_balance(loop.F[0], permute=False, separate=True)  # states differ in their units
    T, basis = schur(balanced, output="complex")
    omega = np.union1d(np.geomspace(MIN_FREQUENCY, np.pi, frequency_count), np.abs(np.angle(T.diagonal())) + 1e-9)
    points = np.exp(1j * omega)

    # Back substitution solves (z I - T) x = sources for all frequencies at once.
    sources = (basis.conj().T / scales) @ np.hstack([loop.from_plant_input[0], loop.from_sensor[0]])
    states = np.zeros((len(T), len(points), sources.shape[1]), dtype=complex)
    for row in reversed(range(len(T))):
        known = np.tensordot(T[row, row + 1 :], states[row + 1 :], axes=1)
        states[row] = (sources[row] + known) / (points - T[row, row])[:, None]

    size = len(law.update)
    direct = law.action[:, size:-1]
    to_action = np.hstack([direct @ plants.C[0], law.action[:, :size]]) * scales @ basis
    responses = np.tensordot(to_action, states, axes=1).transpose(1, 0, 2)
    to_taps, to_sensors = np.split(responses, [len(plants.taps.lags)], axis=2)
    # An error in an input reaches the plant through all of that input's taps.
    to_inputs = plants.taps.combine_responses(to_taps, points)[..., problem.manipulated]
    return LoopResponses(omega, to_inputs, to_sensors + direct)


def measure_sensitivity_peak(to_input_error: Array) -> float:
    """Return the largest gain of S - I / 2, where S is the sensitivity at the plant's inputs. It is at least 1 / 2."""
    balanced = to_input_error + np.eye(to_input_error.shape[1]) / 2
    return max(0.5, float(np.linalg.norm(balanced, 2, axis=(1, 2)).max()))


def compute_margins(design: Design) -> Margins:
    """Return the symmetric disk margin on the nominal plant (Seiler, Packard and Gahinet, 2020)."""
    peak = measure_sensitivity_peak(compute_loop_responses(design).to_input_error)
    gain = (2 * peak + 1) / (2 * peak - 1) if peak > 0.5 else np.inf
    return Margins(gain, float(np.degrees(2 * np.arctan(0.5 / peak))))


def _close_tapped_loops(design: Design, law: LinearLaw, plants: Plants) -> ClosedLoop:
    """Close each loop with the plant's delayed inputs read from the controller's registers, which halves its size."""
    model = design.filter_model
    manipulated = design.problem.manipulated
    size = len(law.update)
    # The rows are (delay states, all inputs), on (controller state, action). Disturbance inputs stay at zero.
    registers = np.eye(model.order - model.core.order, size + len(law.action), model.core.order)
    inputs = np.pad(np.eye(len(manipulated))[:, manipulated], ((0, 0), (size, 0)))
    sources = np.vstack([registers, inputs])[plants.taps.locate_sources(model.taps.register_lengths)]
    return close_loop(plants, law, sources * manipulated[plants.taps.channels, None])


def _bound_log_radii(matrices: Array) -> Array:
    """Return the log spectral radius of each of `matrices` (k, n, n), or a negative bound on it.

    The log norm of the j-th power, over j, tends to it from above. Repeated squaring is cheaper than eigenvalues, and
    a matrix is dropped once a power has shrunk or has grown beyond doubt.
    """
    rates = np.empty(len(matrices))
    undecided = np.arange(len(matrices))
    log_norms = np.zeros(len(matrices))
    for squaring in range(SQUARINGS):
        matrices = matrices @ matrices
        norms = np.sqrt(np.einsum("kij,kij->k", matrices, matrices)).clip(1e-300)
        # The growth from the last power to this one is free of the constant factor that a transient adds to both.
        rates[undecided] = (log_norms + np.log(norms)) / 2**squaring
        log_norms = 2 * log_norms + np.log(norms)
        is_open = (log_norms > 0) & (log_norms < MAX_LOG_NORM)
        rates[undecided[~is_open]] = log_norms[~is_open] / 2 ** (squaring + 1)
        if not is_open.any():
            break
        matrices = (matrices / norms[:, None, None])[is_open]
        undecided = undecided[is_open]
        log_norms = log_norms[is_open]
    return rates
