"""Makes any method obey the constraints on single input-output pairs: dead times, missing paths and signs."""

from dataclasses import replace
from functools import partial

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.fit import Fit, Method
from latentgym.identification.options import Constraints
from latentgym.identification.stacking import stack_versions
from latentgym.statespace.modes import REST_POINT


def fit_by_output(method: Method, dataset: Dataset, constraints: Constraints) -> Fit:
    """Return the fit of a method whose outputs share their states, under constraints that may differ by output.

    A shared state would carry each input to every output, at the earliest of its dead times. So if the constraints
    differ, each output gets a model of its own, and a given order is divided evenly among them.

    Raises:
        ValueError: if there are then fewer states than outputs.
    """
    delays = constraints.whole_delays
    if constraints.has_path.all() and (delays == delays[0]).all():
        return method(dataset, constraints)
    if constraints.order and constraints.order < dataset.m:
        raise ValueError(
            f"order={constraints.order} is too low: with these delays and gain_signs, each of the {dataset.m} outputs "
            "needs a state of its own."
        )
    parts = []
    for output, has_path in enumerate(constraints.has_path):
        inputs, outputs = np.flatnonzero(has_path), np.array([output])
        order = None if constraints.order is None else len(range(output, constraints.order, dataset.m))
        output_constraints = replace(constraints.select_channels(inputs, outputs), order=order)
        part = method(dataset.select_channels(inputs, outputs), output_constraints)
        taps = part.taps._replace(channels=inputs[part.taps.channels])  # numbered as in `dataset`
        parts.append(part.change_versions(partial(replace, taps=taps)))
    return stack_versions(dataset, parts)


def fit_with_signs(method: Method, dataset: Dataset, constraints: Constraints, start: Fit | None = None) -> Fit:
    """Return the method's fit, in which no steady-state gain contradicts `constraints.gain_signs`.

    Where the best gain has the other sign, the best one that is allowed is zero. So that path is removed, and the
    method runs again. `start` is its fit to fewer rows, if there is one.
    """
    fit = start.refit(dataset, constraints) if start and start.refit else method(dataset, constraints)
    if not (np.abs(constraints.gain_signs) > 0).any():
        return fit
    is_wrong = _find_wrong_signs(fit, constraints.gain_signs)
    if fit.stable_version:
        is_stable_wrong = _find_wrong_signs(fit.stable_version, constraints.gain_signs)
        if is_wrong.any():
            fit, is_wrong = fit.stable_version, is_stable_wrong
        elif is_stable_wrong.any():
            fit = replace(fit, stabilize=None)
    if not is_wrong.any():
        return fit
    gain_signs = np.where(is_wrong, 0.0, constraints.gain_signs)
    fit = fit_with_signs(method, dataset, replace(constraints, gain_signs=gain_signs))
    notes = tuple(
        f"The data give {dataset.names[channel]!r} to {dataset.names[dataset.p + output]!r} the opposite sign to that "
        "in gain_signs, so that path was removed."
        for output, channel in np.argwhere(is_wrong)
    )
    return fit.change_versions(lambda version: replace(version, notes=version.notes + notes))


def compute_gains(fit: Fit) -> Array:
    """Return the steady-state gains (m, p). That of an integrator is huge, and has the sign of its slope."""
    model = fit.model
    tap_gains = model.C @ np.linalg.solve(REST_POINT * np.eye(model.order) - model.A, model.B) + model.D
    return fit.taps.sum_by_input(tap_gains)


def _find_wrong_signs(fit: Fit, gain_signs: Array) -> Mask:
    return np.asarray(compute_gains(fit) * gain_signs < 0)
