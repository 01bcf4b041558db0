"""A set-point loop on a true process plant, stepped by its difference equations."""

import warnings

import numpy as np

SETTLED_ERROR = 0.02


def run_loop(case, controller, steps):
    """Return the outputs (steps, m) of the noise-free plant, from rest and in deviations."""
    numerators, denominators = case.plant.numerators, case.plant.denominators
    (m, p), size = (len(numerators), len(numerators[0])), max(len(b) for row in numerators for b in row)
    b = np.array([[np.pad(each, (0, size - len(each)))[::-1] for each in row] for row in numerators])
    a = np.array([[np.pad(each[1:], (0, 3 - len(each)))[::-1] for each in row] for row in denominators])
    u, parts, has_feedthrough = np.zeros((p, size + steps)), np.zeros((m, p, 2 + steps)), b[:, :, -1].any()
    for t in range(steps):
        if has_feedthrough:
            u[:, size + t] = controller.planned() - case.u_offset
        parts[:, :, t + 2] = np.vecdot(b, u[:, t + 1 : t + 1 + size]) - np.vecdot(a, parts[:, :, t : t + 2])
        if not np.abs(y := parts[:, :, t + 2].sum(axis=1)).max() < 1e6:
            return np.full((steps, m), np.inf)
        action = controller.act(y + case.y_offset)
        if has_feedthrough:
            controller.applied(u[:, size + t] + case.u_offset)
        else:
            u[:, size + t] = action - case.u_offset
    return parts[:, :, 2:].sum(axis=1).T


def score_loop(case, estimator, kind):
    """Return whether the default controller settles within 2%, whether it diverges, and whether it warned."""
    target = case.plant.compute_step_response()[-1] @ case.excited[:, 0]
    with warnings.catch_warnings(record=True, action="always") as caught:
        controller = kind(estimator, setpoint=case.y_offset + target)
    errors = np.abs(run_loop(case, controller, 2000 + 3 * case.plant.settling_steps) - target).max(axis=1)
    late, scale = errors[-len(errors) // 5 :].max(), np.abs(target).max()
    return late < SETTLED_ERROR * scale, not late < scale, bool(caught)
