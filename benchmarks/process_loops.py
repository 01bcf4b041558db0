"""A set-point loop on a true process plant, stepped by its difference equations."""

import warnings

import numpy as np

SETTLED_ERROR = 0.02


def run_loop(case, controller, steps, noise=0.0, load=0.0, gain=1.0):
    """Return the true outputs (steps, m) and the actions (steps, p), from rest and in deviations.

    `noise` is added to the measurements. The plant receives `gain` times the action, plus `load`. Each is a number,
    or has a row per step.
    """
    numerators, denominators = case.plant.numerators, case.plant.denominators
    m, p = len(numerators), len(numerators[0])
    size = max(len(b) for row in numerators for b in row)
    b = np.array([[np.pad(each, (0, size - len(each)))[::-1] for each in row] for row in numerators])
    a = np.array([[np.pad(each[1:], (0, 3 - len(each)))[::-1] for each in row] for row in denominators])
    has_feedthrough = b[:, :, -1].any()
    sensor_offsets = np.broadcast_to(noise + case.y_offset, (steps, m))
    load, gain = np.broadcast_to(load, (steps, p)), np.broadcast_to(gain, (steps, p))
    inputs, parts, actions = np.zeros((p, size + steps)), np.zeros((m, p, 2 + steps)), np.zeros((steps, p))
    for t in range(steps):
        if has_feedthrough:
            actions[t] = controller.planned() - case.u_offset
            inputs[:, size + t] = gain[t] * actions[t] + load[t]
        parts[:, :, t + 2] = np.vecdot(b, inputs[:, t + 1 : t + 1 + size]) - np.vecdot(a, parts[:, :, t : t + 2])
        y = parts[:, :, t + 2].sum(axis=1)
        if not y.dot(y) < 1e12:
            return np.full((steps, m), np.inf), actions
        action = controller.act(y + sensor_offsets[t])
        if has_feedthrough:
            controller.applied(actions[t] + case.u_offset)
        else:
            actions[t] = action - case.u_offset
            inputs[:, size + t] = gain[t] * actions[t] + load[t]
    return parts[:, :, 2:].sum(axis=1).T, actions


def score_loop(case, estimator, kind):
    """Return whether the default controller settles within 2%, whether it diverges, and whether it warned."""
    target = case.plant.compute_step_response()[-1] @ case.excited[:, 0]
    with warnings.catch_warnings(record=True, action="always") as caught:
        controller = kind(estimator, setpoint=case.y_offset + target)
    errors = np.abs(run_loop(case, controller, 2000 + 3 * case.plant.settling_steps)[0] - target).max(axis=1)
    late, scale = errors[-len(errors) // 5 :].max(), np.abs(target).max()
    return late < SETTLED_ERROR * scale, not late < scale, bool(caught)
