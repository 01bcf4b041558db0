"""The points at which a nonlinear model rests, and its linear model at each."""

from typing import NamedTuple

import numpy as np
lazy from scipy.optimize import least_squares

from latentgym.core.validation import Array
from latentgym.nonlinear.model import NonlinearModel
from latentgym.nonlinear.network import Network, run_network
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.registers import attach_registers

SETTLING_STEPS = 500
CURVE_POINT_COUNT = 41
MAX_REST_ERROR = 1e-8  # of the state's change in one sample, in its standard deviations


class SteadyStateCurve(NamedTuple):
    """The outputs (N, m) at rest while one input takes the `inputs` (N,); NaN where the model has no rest point."""

    inputs: Array
    outputs: Array


def linearize_network(network: Network, z: Array) -> tuple[Array, Array]:
    """Return (x[t+1], yhat[t]) at `z` = (x, u, 1), and its Jacobian (n + m, n + p) in x and u."""
    hidden = np.tanh(network.W1 @ z)
    jacobian = network.M + (network.W2 * (1 - hidden**2)) @ network.W1
    return network.M @ z + network.W2 @ hidden, jacobian[:, :-1]


def settle_filter(network: Network, u: Array, y: Array) -> tuple[Array, Array]:
    """Return the filter's state (n,) and prediction (m,) after a long time at the standardised `u` and `y`."""
    states, predictions = run_network(
        network, np.tile(u, (SETTLING_STEPS, 1)), np.tile(y, (SETTLING_STEPS, 1)), np.zeros(SETTLING_STEPS, dtype=bool)
    )
    return states[-1], predictions[-1]


def find_rest_point(model: NonlinearModel, u: Array, y: Array) -> Array | None:
    """Return z = (x, u, 1) at rest under the inputs `u` (p,), near the outputs `y` (m,) unless those are NaN."""
    network = model.network
    n = len(network.K)
    (inputs,), (outputs,), _ = model.scaling.make_record(u[None], y[None], is_at_rest=True)
    constants = np.append(inputs, 1.0)

    def compute_change(state: Array) -> Array:
        return np.asarray(linearize_network(network, np.append(state, constants))[0][:n] - state)

    def compute_jacobian(state: Array) -> Array:
        return np.asarray(linearize_network(network, np.append(state, constants))[1][:n, :n] - np.eye(n))

    # A stable model settles by itself. Otherwise the filter, which is stable, gives the start.
    for measured in (outputs, np.nan_to_num(outputs)):
        start = settle_filter(network, inputs, measured)[0]
        solution = least_squares(compute_change, start, compute_jacobian, xtol=1e-14, ftol=1e-14, gtol=1e-14)
        if np.abs(solution.fun).max() < MAX_REST_ERROR and (np.abs(solution.x) <= network.state_limits).all():
            return np.append(solution.x, constants)
    return None


def linearize_model(model: NonlinearModel, u: Array, y: Array) -> InnovationModel:
    """Return the linear model about the rest point of `find_rest_point`. Raises ValueError if there is none."""
    z = find_rest_point(model, u, y)
    if z is None:
        raise ValueError(
            f"The model has no rest point at u={u}. An integrating plant rests only at one input; otherwise choose u "
            "within the training range, or give outputs y near the rest point."
        )
    n = len(model.network.K)
    result, jacobian = linearize_network(model.network, z)
    taps = model.scaling.taps
    input_scales = model.scaling.scales[taps.channels]
    output_scales = model.scaling.output_scales[:, None]
    core = InnovationModel(
        A=jacobian[:n, :n],
        B=jacobian[:n, n:] / input_scales,
        C=output_scales * jacobian[n:, :n],
        D=output_scales * jacobian[n:, n:] / input_scales,
        K=model.network.K / output_scales.T,
        innovation_cov=model.innovation_cov,
        u_offset=u[taps.channels],
        y_offset=model.scaling.restore_outputs(result[n:]),
        dt=model.dt,
        output_names=model.output_names,
        input_std=input_scales,
        time_unit=model.time_unit,
    )
    return attach_registers(core, taps, model.input_names)


def compute_steady_state_curve(model: NonlinearModel, input_index: int) -> SteadyStateCurve:
    """Return the outputs at rest over one input's training range, with the other inputs at their means."""
    low, high = model.input_range[:, input_index]
    values = np.linspace(low, high, CURVE_POINT_COUNT)
    outputs = np.full((len(values), len(model.output_names)), np.nan)
    u = model.scaling.means[: len(model.input_names)].copy()
    for index, value in enumerate(values):
        u[input_index] = value
        if (z := find_rest_point(model, u, outputs[index])) is not None:
            outputs[index] = linearize_network(model.network, z)[0][len(model.network.K) :]
    return SteadyStateCurve(values, model.scaling.restore_outputs(outputs))
