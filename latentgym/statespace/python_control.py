"""Builds python-control systems."""

from collections.abc import Sequence

import numpy as np
lazy import control

from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array
from latentgym.data.channels import make_default_names
from latentgym.statespace.continuous import convert_to_continuous
lazy from latentgym.statespace.model import InnovationModel


def make_state_space(
    matrices: Sequence[Array], dt: float | None, inputs: Sequence[str], outputs: Sequence[str]
) -> control.StateSpace:
    """Return a python-control system, continuous if `dt` is 0. Dots in names become underscores, as it requires."""
    import_optional("control", "control")
    inputs = [name.replace(".", "_") for name in inputs]
    outputs = [name.replace(".", "_") for name in outputs]
    if not inputs:  # python-control cannot hold a system without inputs, so this one has no effect
        A, _, C, _ = matrices
        matrices = A, np.zeros((len(A), 1)), C, np.zeros((len(C), 1))
        inputs = ["unused"]
    return control.ss(*matrices, dt=True if dt is None else dt, inputs=inputs, outputs=outputs)


def make_continuous_plant(model: InnovationModel) -> control.StateSpace:
    """Return the continuous-time plant of `model`, with the attribute `dead_time` (m, p) in seconds."""
    core = model.core
    taps = model.taps
    dt = model.dt or 1.0
    *matrices, fast_mode_delays = convert_to_continuous(core.A, taps.sum_by_input(core.B), core.C, model.D, dt)
    plant = make_state_space(matrices, 0, model.input_names, model.output_names)
    # Two adjacent taps share a fractional dead time, in proportion to their effects.
    tap_effects = np.abs(core.impulse_response(core.order + 1)).sum(axis=0)
    input_effects = taps.sum_by_input(tap_effects)
    mean_lags = taps.sum_by_input(tap_effects * taps.lags) / input_effects.clip(1e-300)
    plant.dead_time = dt * (mean_lags + np.where(input_effects > 0, fast_mode_delays, 0.0))
    return plant


def make_filter_system(model: InnovationModel) -> control.StateSpace:
    """Return the steady filter of `model`, from (u, y) to (yhat, x), in deviations."""
    F, from_u, K, _ = model.get_predictor()
    n = model.order
    m, p = model.D.shape
    feedthrough = np.zeros((m + n, p + m))
    feedthrough[:m, :p] = model.D
    matrices = F, np.hstack([from_u, K]), np.vstack([model.C, np.eye(n)]), feedthrough
    output_names = [f"{name}_hat" for name in model.output_names] + list(make_default_names("x", n))
    return make_state_space(matrices, model.dt, model.input_names + model.output_names, output_names)
