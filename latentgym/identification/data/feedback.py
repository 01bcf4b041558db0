"""Decides, for each input, whether it reacts to the outputs and whether it has feedthrough.

Feedthrough (y[t] depends on u[t]) and same-sample feedback (u[t] depends on y[t]) have the same likelihood.
They differ in the description length of the joint model of plant and input: under the wrong reading, the
input's model needs many lags. A tie goes to feedthrough only if the alternative is positive feedback.
"""

from dataclasses import dataclass
from math import log

import numpy as np
from scipy.special import chdtri

from latentgym.core.linalg import compute_triangular_factor, invert_triangular, solve_upper
from latentgym.core.validation import Array, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.moments import LaggedMoments
from latentgym.identification.likelihood.criterion import SIGNIFICANCE_LEVEL

MAX_CONTROLLER_LAGS = 6  # most controllers show within a few lags, and more would dilute the test
DESCRIPTION_LENGTH_MARGIN = 0.5  # times ln N; a smaller difference leaves the two readings undecided
TIE_RANGE = 3.0  # margins; one more lag of one input and one output costs 4
MAX_RELAY_GAIN = 0.2  # in log variance
MAX_PID_LAGS = 2
MAX_PREDICTABLE_RESIDUAL = 0.02  # an input that its own past predicts this well has a narrow band
MAX_STEP_TEST_CHANGES = 5
EXACT_RESIDUAL = 3e-5  # relative residual at which an input is a deterministic function of the outputs
MAX_HELD_CHANGE_SHARE = 0.6  # an input that changes less often is no linear function of a noisy output


@dataclass(frozen=True, eq=False)
class InputCoupling:
    """Each mask is (p,)."""

    feedback: Mask  # the input reacts to the outputs
    feedthrough: Mask
    undecided: Mask  # it correlates with y[t], and the data do not show the direction; D stays 0
    narrow_band: Mask  # its own past nearly predicts it
    notes: tuple[str, ...]


def compute_residual_factors(columns: Array, block: int, lags: int) -> Array:
    """Return (lags + 1, k, k) lower Cholesky factors of the residuals of `columns` (rows, k) of a triangular
    factor, after regression on its first 0, 1, ..., `lags` blocks of `block` variables."""
    blocks = columns[: lags * block].reshape(lags, block, columns.shape[1])
    remainder = columns[lags * block :]
    grams = np.concatenate((blocks.transpose(0, 2, 1) @ blocks, remainder.T.dot(remainder)[None]))
    grams = np.cumsum(grams[::-1], axis=0)[::-1]
    return np.asarray(np.linalg.cholesky(grams * (1 + 1e-14 * np.eye(columns.shape[1]))))


def _compute_input_variances(factors: Array, p: int) -> tuple[Array, Array]:
    """Return each input's residual sum of squares (lags + 1, p) given the other inputs; without and with y[t]."""
    precisions = np.linalg.inv(factors)[:, :, :p] ** 2
    return 1 / precisions[:, :p].sum(axis=1), 1 / precisions.sum(axis=1)


def _has_positive_loop_gain(moments: LaggedMoments) -> Mask:
    """Return, per input, whether its same-sample reaction to the outputs, if it is one, amplifies their error."""
    p, d, R = moments.p, moments.channel_count, moments.factor
    responses = solve_upper(R[:-d, :-d], R[:-d, p - d :])[1:].reshape(moments.lags, d, d - p)[:, :p]
    inverse = invert_triangular(R[-d:, -d:])
    reactions = -inverse[:p] @ inverse[p:].T
    return np.asarray(
        ((reactions * responses[0]).sum(axis=1) > 0) & ((reactions * responses.sum(axis=0)).sum(axis=1) > 0)
    )


def _find_square_wave_holds(dataset: Dataset) -> Array:
    """Return the shortest hold (p,) of each input that switches on a fixed schedule, and infinity for the others."""
    holds, counts = np.full(dataset.p, np.inf), dataset.change_counts[: dataset.p]
    for channel in np.flatnonzero((counts > MAX_STEP_TEST_CHANGES) & (counts < len(dataset) / 4)):
        changes = np.flatnonzero(np.abs(np.diff(dataset.u[:, channel])) > 0)
        if len(changes) > 3 and np.ptp(changes[2:] - changes[:-2]) == 0:
            holds[channel] = np.diff(changes).min()
    return holds


def select_input_coupling(
    dataset: Dataset, moments: LaggedMoments, history: int, feedthrough: Mask | None, may_feed_through: Mask | None
) -> InputCoupling:
    """Test each input. `feedthrough` fixes that choice, and `may_feed_through` restricts it."""
    p, m, d, count = dataset.p, dataset.m, moments.channel_count, moments.count
    none, names = np.zeros(p, dtype=bool), np.array(dataset.names[:p], dtype=object)
    freedom = count - (history + 1) * d
    if not p or freedom < p + 1:
        return InputCoupling(none, none if feedthrough is None else feedthrough, none, none, ())

    # The outputs can predict a square wave without causing it, and past a hold its own past repeats it exactly.
    holds = _find_square_wave_holds(dataset)
    history = int(min(history, max(holds.min() // 2, 1))) if np.isfinite(holds).any() else history
    # Past outputs also stand in for older inputs, so the inputs get the longer history.
    output_lags = min(history, MAX_CONTROLLER_LAGS)
    input_lags = max(output_lags, min(moments.lags, 2 * output_lags + 4, count // (4 * p)))
    rows = moments.factor[1 : 1 + input_lags * d + d]
    past = rows[:, 1 : 1 + input_lags * d].reshape(len(rows), input_lags, d)
    current = moments.truncate(input_lags).factor[1:, -d:]
    blocks = past[:, :, :p].reshape(len(rows), -1), past[:, :output_lags, p:].reshape(len(rows), -1), current
    columns = compute_triangular_factor(np.concatenate(blocks, axis=1))[:, -d:]
    squares = np.cumsum(columns[::-1, :p] ** 2, axis=0)[::-1]
    total, innovation = squares[0], squares[input_lags * p]
    lags = np.array(sorted({1, min(3, output_lags), output_lags}))
    statistics = (count - len(columns)) * np.log(innovation / squares[input_lags * p + lags * m])
    feedback = (statistics > chdtri(lags * m, SIGNIFICANCE_LEVEL)[:, None]).any(axis=0)
    feedback &= np.isinf(holds)
    narrow = (innovation < MAX_PREDICTABLE_RESIDUAL**2 * total) | (dataset.change_counts[:p] <= MAX_STEP_TEST_CHANGES)
    notes = [
        f"Input {name!r} excites the plant poorly: its own past nearly predicts it, so the data cannot determine "
        "the response at frequencies that it lacks."
        for name in names[narrow]
    ]

    factors = compute_residual_factors(moments.factor[1:, -d:], d, history)
    joint = _compute_input_variances(factors, p)
    gain = np.log(joint[0][-1] / joint[1][-1])
    correlated = freedom * gain > chdtri(m, SIGNIFICANCE_LEVEL)
    held = dataset.change_counts[:p] < MAX_HELD_CHANGE_SHARE * dataset.count_windows(2)
    # Exact dependence on the outputs is a noise-free plant if the input is white or held, else a controller.
    exogenous = held | (innovation > (1 - 3 * (input_lags * p + 10) / count) * total)
    collinear = joint[0][0] < MAX_PREDICTABLE_RESIDUAL**2 * total
    exact = (joint[1][-1] < EXACT_RESIDUAL**2 * innovation) & ~collinear
    if (unidentifiable := exact & ~exogenous & (True if feedthrough is None else ~feedthrough)).any():
        raise ValueError(
            f"The plant cannot be identified: input {names[unidentifiable][0]!r} is an exact function of the "
            "outputs, as under feedback with no excitation. Add an independent signal to it. (For noise-free data "
            "from a plant with feedthrough, pass feedthrough=True.)"
        )
    if feedthrough is not None or not correlated.any():
        return InputCoupling(feedback, none if feedthrough is None else feedthrough, none, narrow, tuple(notes))

    own = _compute_input_variances(compute_residual_factors(columns, p, input_lags), p)
    input_penalties = log(count) * np.concatenate([d * np.arange(history + 1), p * np.arange(input_lags + 1)])[:, None]
    lengths = [count * np.log(np.vstack(variances)) + input_penalties for variances in zip(joint, own, strict=True)]
    input_without_y, input_with_y = lengths[0].min(axis=0), lengths[1].min(axis=0)
    plant = 2 * count * np.log(factors.diagonal(axis1=1, axis2=2)[:, p:]).sum(axis=1, keepdims=True)
    plant += log(count) * m * d * np.arange(history + 1)[:, None]
    as_feedback = (plant + count * np.log(joint[0] / joint[1])).min(axis=0) + input_with_y
    evidence = (as_feedback - plant.min() - input_without_y) / (DESCRIPTION_LENGTH_MARGIN * log(count))
    candidates = correlated if may_feed_through is None else correlated & may_feed_through
    # Where the lengths tie, a reaction in the direction of the plant's own response would be positive feedback.
    amplifying = _has_positive_loop_gain(moments.truncate(history))
    positive = (evidence > -TIE_RANGE) & amplifying
    # A relay reacts in the rows where it switches, which cannot explain much of the outputs' innovations.
    step_response = held & (~feedback | amplifying | (gain > MAX_RELAY_GAIN))
    feedthrough = candidates & (
        (evidence > np.where(feedback, TIE_RANGE, 1)) | positive | (exact & exogenous) | step_response
    )
    undecided = candidates & ~feedthrough & (evidence > np.where(feedback, -TIE_RANGE, -1))
    # Feedthrough mostly comes from how the signals were sampled, which the inputs of one log share. Only a
    # low-order control law outweighs that.
    controller_lags = np.append(np.arange(history + 1), np.arange(input_lags + 1))[lengths[1].argmin(axis=0)]
    doubtful = undecided | (candidates & ~feedthrough & (controller_lags > MAX_PID_LAGS))
    if feedthrough.sum() > 1:
        feedthrough, undecided = feedthrough | doubtful, none
    reacting = candidates & ~feedthrough & ~undecided
    notes += [
        f"Input {name!r} moves with the outputs of the same sample. Feedback explains that in fewer parameters than "
        "feedthrough, so its D is kept at 0; the feedthrough argument overrides this."
        for name in names[reacting]
    ]
    return InputCoupling(feedback | reacting, feedthrough, undecided, narrow, tuple(notes))
