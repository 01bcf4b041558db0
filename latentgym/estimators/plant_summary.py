"""The plant in an engineer's terms: gains, dead times, time constants, and whether to trust them."""

import numpy as np

from latentgym.core.validation import Array
from latentgym.estimators.analysis import NO_UNCERTAINTY
from latentgym.identification import FAILURE_LEVEL, ResidualTests
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import (
    REST_POINT,
    Estimate,
    ModelUncertainty,
    compute_dc_gain,
    make_exact_uncertainty,
)

MAX_LISTED_PAIRS = 36
MAX_LISTED_MODES = 2
MIN_MODE_SHARE = 0.1  # of the largest mode's part in the step response
MIN_DECAY = 1e-7  # per sample; a slower pole is an integrator
MAX_TRUSTED_ERROR = 0.2  # half the 95% interval, relative to the gain


def describe_plant(
    model: InnovationModel, uncertainty: ModelUncertainty | None, tests: ResidualTests | None, dead_time: Estimate
) -> list[str]:
    """Return a line for each input and output, and then the verdict."""
    gain, core = compute_dc_gain(model, uncertainty or make_exact_uncertainty(model)), model.core
    B = model.taps.sum_by_input(core.B)
    poles, modes = np.linalg.eig(core.A)
    parts = (core.C @ modes)[:, None] * np.linalg.lstsq(modes, B)[0].T / (REST_POINT - poles)
    unit, dt, lines = "s" if model.dt else "samples", model.dt or 1.0, []
    for i, j in list(np.ndindex(model.D.shape))[:MAX_LISTED_PAIRS]:
        label = f"slope per {'s' if model.dt else 'sample'}" if gain.is_slope[i, j] else "gain"
        facts = [f"{label} {gain.mean[i, j]:.4g}" + f" ± {1.96 * gain.std[i, j]:.2g}" * (uncertainty is not None)]
        facts += _describe_dead_time(float(dt * dead_time.mean[i, j]), float(dt * dead_time.std[i, j]), unit)
        facts += _describe_modes(poles, np.abs(parts[i, j]), dt, unit, bool(gain.is_slope[i, j]))
        if not gain.mean[i, j] and np.isnan(dead_time.mean[i, j]):
            facts = ["no path"]
        lines.append(f"  {model.input_names[j]} to {model.output_names[i]}: {'; '.join(facts)}")
    lines += [f"  ... and {model.D.size - MAX_LISTED_PAIRS} more; see compute_dc_gain()."] * (
        model.D.size > MAX_LISTED_PAIRS
    )
    lines = ["Plant, with 95% intervals:" if uncertainty else "Plant:", *lines] * bool(lines)
    if uncertainty is None:
        return [*lines, NO_UNCERTAINTY]
    doubts = []
    if uncertainty.change_sample is not None:
        doubts.append(
            f"the plant changes near sample {uncertainty.change_sample:,}, with time or with the operating point, "
            "so this model is an average. Fit the parts separately"
        )
    # An input is well determined if its largest significant effect is; it need not move every output.
    errors = (1.96 * gain.std / np.abs(gain.mean).clip(1e-300)).min(axis=0)
    for name, error, is_used in zip(model.input_names, errors, B.any(axis=0) | model.D.any(axis=0), strict=True):
        if is_used and error > MAX_TRUSTED_ERROR:
            size = f"uncertain by {100 * error:.0f}%" if error < 1 else "not distinguishable from zero"
            doubts.append(f"the gain of {name} is {size}. Step it alone, further, and hold it until the outputs settle")
    if tests and tests.input_p_value < FAILURE_LEVEL:
        doubts.append("the inputs explain part of the errors, as in a nonlinear plant. Try a narrower range")
    if not doubts:
        return [*lines, "Trust: no test speaks against this model, within the range of the data."]
    return [*lines, *(f"Trust: LIMITED, as {doubt}." for doubt in doubts)]


def _describe_dead_time(mean: float, std: float, unit: str) -> list[str]:
    """Return the dead time with its 95% interval, unless that interval includes zero."""
    if not mean > 1.96 * std:
        return []
    return [f"dead time {mean:.4g} ± {1.96 * std:.2g} {unit}" if std else f"dead time {mean:.6g} {unit}"]


def _describe_modes(poles: Array, sizes: Array, dt: float, unit: str, has_slope: bool) -> list[str]:
    sizes = sizes * (poles.imag >= 0) * (np.abs(poles) > 1e-3)
    if has_slope:
        sizes[np.abs(poles - 1).argmin()] = 0.0
    dominant = [index for index in np.argsort(-sizes)[:MAX_LISTED_MODES] if sizes[index] > MIN_MODE_SHARE * sizes.max()]
    texts, per = [], unit.replace("samples", "sample")
    for rate in np.log(poles[dominant].astype(complex)) / dt:
        if abs(rate.imag) > 0.2 * abs(rate.real):
            texts.append(f"frequency {abs(rate):.3g} rad/{per}, damping {-rate.real / abs(rate):.2g}")
        elif abs(rate.real) * dt < MIN_DECAY:
            texts.append("may not settle")
        else:
            texts.append(
                f"{'time constant' if rate.real < 0 else 'UNSTABLE, growing e-fold in'} {1 / abs(rate.real):.4g} {unit}"
            )
    return texts
