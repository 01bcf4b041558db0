"""Decides, for each input, whether it reacts to the outputs and whether it has feedthrough.

Feedthrough (y[t] depends on u[t]) and same-sample feedback (u[t] depends on y[t]) have the same likelihood.
They differ in the description length of the joint model of plant and input: under the wrong reading, the
input's model needs many lags. A tie goes to feedthrough only if the alternative is positive feedback.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from latentgym.core.linalg import compute_triangular_factor, invert_triangular, solve_least_squares, solve_upper
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.data.moments import LaggedMoments, compute_residual_factors
from latentgym.identification.likelihood.criterion import SIGNIFICANCE_LEVEL

MAX_CONTROLLER_LAGS = 6  # most controllers show within a few lags, and more would dilute the test
DESCRIPTION_LENGTH_MARGIN = 0.5  # times ln N; a smaller difference leaves the two readings undecided
TIE_RANGE = 3.0  # margins; one more lag of one input and one output costs 4
MAX_RELAY_GAIN = 0.2  # in log variance
MAX_PID_LAGS = 2
MIN_MEMORY_GAIN = 1.0  # in log variance
MAX_PREDICTABLE_RESIDUAL = 0.02  # an input that its own past predicts this well has a narrow band
EXACT_RESIDUAL = 3e-5  # relative residual at which an input is a deterministic function of the outputs
MAX_ROUNDING_SHARE = 0.5  # of an input's innovation
ROUNDING_MARGIN = 2.0
MAX_COMMON_ROOT_VALUE = 1e-4  # of a control law's polynomials, relative to their coefficients
MAX_HELD_CHANGE_SHARE = 0.6  # an input that changes less often is no linear function of a noisy output


@dataclass(frozen=True, eq=False)
class InputCoupling:
    """How each input is related to the outputs.

    Attributes:
        feedback: (p,) the input reacts to the outputs.
        feedthrough: (p,) the outputs of the same sample react to it.
        undecided: (p,) it correlates with y[t], and the data do not show the direction; its D stays 0.
        narrow_band: (p,) its own past nearly predicts it.
        notes: what the user should know about these.
        unexcited: the indices of those that follow from the outputs, but for the rounding of the log.
    """

    feedback: Mask
    feedthrough: Mask
    undecided: Mask
    narrow_band: Mask
    notes: tuple[str, ...]
    unexcited: tuple[int, ...] = ()


class _Variances(NamedTuple):
    """Each input's residual sum of squares (lags + 1, p) by the number of lags, given the other inputs' u[t]."""

    without_y: Array
    with_y: Array  # also given y[t]


@dataclass(frozen=True, eq=False)
class _InputRegressions:
    """Regressions of u[t] on the past, and the statistics (p,) that follow from them.

    Attributes:
        moments: of the dataset.
        history: the most lags in a regression on all channels.
        input_lags, output_lags: those of the regression that tests for feedback.
    """

    moments: LaggedMoments
    history: int
    input_lags: int
    output_lags: int

    @cached_property
    def columns(self) -> Array:
        """The columns of (u[t], y[t]) in R of (past inputs, past outputs, u[t], y[t])."""
        p, d = self.moments.p, self.moments.channel_count
        rows = self.moments.truncate(self.input_lags).factor[1:, 1:]
        past = rows[:, :-d].reshape(len(rows), self.input_lags, d)
        past_inputs = past[:, :, :p].reshape(len(rows), -1)
        past_outputs = past[:, : self.output_lags, p:].reshape(len(rows), -1)
        return compute_triangular_factor(np.concatenate((past_inputs, past_outputs, rows[:, -d:]), axis=1))[:, -d:]

    @cached_property
    def residual_squares(self) -> Array:
        """Row k is each input's residual sum of squares on the first k regressors of `columns`."""
        return np.cumsum(self.columns[::-1, : self.moments.p] ** 2, axis=0)[::-1]

    @property
    def total(self) -> Array:
        """Each input's sum of squares."""
        return np.asarray(self.residual_squares[0])

    @property
    def innovation(self) -> Array:
        """What the past inputs leave of it."""
        return np.asarray(self.residual_squares[self.input_lags * self.moments.p])

    @cached_property
    def on_all_channels(self) -> _Variances:
        """The regressions on up to `history` lags of inputs and outputs."""
        return _compute_input_variances(self.moments.residual_factors[: self.history + 1], self.moments.p)

    @cached_property
    def on_inputs(self) -> _Variances:
        """The regressions on up to `input_lags` lags of the inputs."""
        p = self.moments.p
        return _compute_input_variances(compute_residual_factors(self.columns, p, self.input_lags), p)

    @cached_property
    def same_sample_gain(self) -> Array:
        """The fall in each input's log variance that y[t] adds to the whole past."""
        return np.asarray(np.log(self.on_all_channels.without_y[-1] / self.on_all_channels.with_y[-1]))


def make_uncoupled(feedthrough: Mask) -> InputCoupling:
    """Return the result for inputs that cannot be tested, with the given `feedthrough` (p,)."""
    none = np.zeros(len(feedthrough), dtype=bool)
    return InputCoupling(none, feedthrough, none, none, ())


def select_input_coupling(
    dataset: Dataset, moments: LaggedMoments, history: int, feedthrough: Mask | None, may_feed_through: bool
) -> InputCoupling:
    """Test each input for feedback, feedthrough and poor excitation.

    Args:
        dataset: the record.
        moments: of `dataset`, with at least `history` lags.
        history: the lags that predict the outputs.
        feedthrough: (p,) the user's choice, or None to decide from the data.
        may_feed_through: False if the plant is known to have no feedthrough.

    Raises:
        ValueError: if an input is an exact function of the outputs, so that the plant cannot be identified.
    """
    p = dataset.p
    none = np.zeros(p, dtype=bool)
    given_feedthrough = none if feedthrough is None else feedthrough
    freedom = moments.count - (history + 1) * moments.channel_count
    if not p or freedom < p + 1:
        return make_uncoupled(given_feedthrough)

    # The outputs can predict a square wave without causing it, and past a hold its own past repeats it exactly.
    holds = _find_square_wave_holds(dataset)
    if np.isfinite(holds).any():
        history = min(history, max(int(holds.min()) // 2, 1))
    regressions = _make_regressions(moments, history)
    feedback = _test_feedback(regressions) & np.isinf(holds)

    names = np.array(dataset.names[:p], dtype=object)
    is_predictable = regressions.innovation < MAX_PREDICTABLE_RESIDUAL**2 * regressions.total
    narrow_band = is_predictable | dataset.is_stepped
    notes = [
        f"Input {name!r} excites the plant poorly: its own past nearly predicts it, so the data cannot determine "
        "the response at frequencies that it lacks."
        for name in names[narrow_band]
    ]

    # Exact dependence on the outputs is a noise-free plant if the input is white or held, else a controller.
    is_held = dataset.change_counts[:p] < MAX_HELD_CHANGE_SHARE * dataset.count_windows(2)
    is_exogenous = is_held | _find_white_inputs(regressions)
    is_exact = _find_exact_inputs(regressions)
    for channel in np.flatnonzero(is_exact & ~is_exogenous & ~given_feedthrough):
        notes.append(_check_control_law(regressions, int(channel), names[channel]))

    unexcited = _find_rounded_laws(dataset, regressions, ~is_exact & ~is_exogenous & ~given_feedthrough)

    is_correlated = freedom * regressions.same_sample_gain > chdtri(dataset.m, SIGNIFICANCE_LEVEL)
    if feedthrough is not None or not may_feed_through or not is_correlated.any():
        return InputCoupling(feedback, given_feedthrough, none, narrow_band, tuple(notes), unexcited)

    feedthrough, undecided = _decide_direction(regressions, is_correlated, feedback, is_held, is_exact & is_exogenous)
    is_reacting = is_correlated & ~feedthrough & ~undecided
    notes += [
        f"Input {name!r} moves with the outputs of the same sample. Feedback explains that in fewer parameters than "
        "feedthrough, so its D is kept at 0; the feedthrough argument overrides this."
        for name in names[is_reacting]
    ]
    return InputCoupling(feedback | is_reacting, feedthrough, undecided, narrow_band, tuple(notes), unexcited)


def _find_square_wave_holds(dataset: Dataset) -> Array:
    """Return the shortest hold (p,) of each input that switches on a fixed schedule, and infinity for the others."""
    holds = np.full(dataset.p, np.inf)
    counts = dataset.change_counts[: dataset.p]
    for channel in np.flatnonzero(~dataset.is_stepped & (counts < len(dataset) / 4)):
        changes = np.flatnonzero(np.abs(np.diff(dataset.u[:, channel])) > 0)
        periods = changes[2:] - changes[:-2]
        if len(periods) > 1 and np.ptp(periods) == 0:
            holds[channel] = np.diff(changes).min()
    return holds


def _make_regressions(moments: LaggedMoments, history: int) -> _InputRegressions:
    output_lags = min(history, MAX_CONTROLLER_LAGS)
    # Past outputs also stand in for older inputs, so the inputs get the longer history.
    affordable_lags = min(moments.lags, moments.count // (4 * moments.p))
    input_lags = max(output_lags, min(2 * output_lags + 4, affordable_lags))
    return _InputRegressions(moments, history, input_lags, output_lags)


def _compute_input_variances(factors: Array, p: int) -> _Variances:
    """Return the variances from the lower Cholesky `factors` (lags + 1, p + m, p + m) of (u[t], y[t])."""
    precisions = np.linalg.inv(factors)[:, :, :p] ** 2
    return _Variances(1 / precisions[:, :p].sum(axis=1), 1 / precisions.sum(axis=1))


def _test_feedback(regressions: _InputRegressions) -> Mask:
    """Granger's test: return (p,) whether one, three or all lags of the outputs help to predict an input."""
    moments = regressions.moments
    m = moments.channel_count - moments.p
    lags = np.array(sorted({1, min(3, regressions.output_lags), regressions.output_lags}))
    with_outputs = regressions.residual_squares[regressions.input_lags * moments.p + lags * m]
    statistics = (moments.count - len(regressions.columns)) * np.log(regressions.innovation / with_outputs)
    thresholds = chdtri(lags * m, SIGNIFICANCE_LEVEL)
    return np.asarray((statistics > thresholds[:, None]).any(axis=0))


def _find_white_inputs(regressions: _InputRegressions) -> Mask:
    """Return (p,) whether the past inputs explain no more of an input than they would by chance."""
    regressor_count = regressions.input_lags * regressions.moments.p
    chance_share = 3 * (regressor_count + 10) / regressions.moments.count
    return np.asarray(regressions.innovation > (1 - chance_share) * regressions.total)


def _find_exact_inputs(regressions: _InputRegressions) -> Mask:
    """Return (p,) whether an input is a deterministic function of the outputs, and not just of the other inputs."""
    variances = regressions.on_all_channels
    is_collinear = variances.without_y[0] < MAX_PREDICTABLE_RESIDUAL**2 * regressions.total
    is_determined = variances.with_y[-1] < EXACT_RESIDUAL**2 * regressions.innovation
    return np.asarray(is_determined & ~is_collinear)


def _find_rounded_laws(dataset: Dataset, regressions: _InputRegressions, is_tested: Mask) -> tuple[int, ...]:
    """Return the inputs, of those `is_tested` (p,), that would be exact functions of the outputs but for rounding."""
    variances = regressions.on_all_channels
    unexplained_shares = variances.with_y[-1] / regressions.innovation
    is_suspect = is_tested & (unexplained_shares < MAX_ROUNDING_SHARE)
    if not is_suspect.any():
        return ()
    moments, p = regressions.moments, dataset.p
    steps = np.array([np.nanmin(np.diff(np.unique(signal)), initial=1.0) for signal in dataset.signals.T])
    rounding_squares = moments.count * steps**2 / 12
    output_squares = np.sum(moments.residual_factors[regressions.history, p:] ** 2, axis=1)
    rounding_shares = rounding_squares[:p] / regressions.innovation + np.max(rounding_squares[p:] / output_squares)
    return tuple(np.flatnonzero(is_suspect & (unexplained_shares < ROUNDING_MARGIN * rounding_shares)).tolist())


def _check_control_law(regressions: _InputRegressions, channel: int, name: str) -> str:
    """Return the note on an input that follows an exact control law. Raises ValueError if it has no reference."""
    is_exact = regressions.on_all_channels.with_y[:, channel] < EXACT_RESIDUAL**2 * regressions.innovation[channel]
    law_lags = max(int(np.argmax(is_exact)), 1)
    if not _has_periodic_reference(regressions.moments.truncate(law_lags), channel):
        raise ValueError(
            f"The plant cannot be identified: input {name!r} is an exact function of the "
            "outputs, as under feedback with no excitation. Add an independent signal to it. (For noise-free data "
            "from a plant with feedthrough, pass feedthrough=True.)"
        )
    return (
        f"Input {name!r} is a controller's reaction to a smooth or periodic reference, so the data "
        "cannot determine the response at frequencies that the reference lacks."
    )


def _has_periodic_reference(moments: LaggedMoments, channel: int) -> bool:
    """Return whether the exact law of an input, on the lags of `moments`, hides a reference signal.

    A filter that cancels the reference then multiplies the whole law, so that its polynomials have a common root.
    """
    samples = moments.samples[1:].reshape(len(moments.factor) - 1, -1)
    target = samples.shape[1] - moments.channel_count + channel
    weights = solve_least_squares(np.delete(samples, target, axis=1), samples[:, target])[0]
    law = np.insert(weights, target, -1.0).reshape(moments.lags + 1, -1)[::-1]
    roots = np.roots(law[:, channel])
    undamped_roots = roots[np.abs(np.abs(roots) - 1) < 0.1]
    values = np.vander(undamped_roots, len(law)) @ law
    return bool((np.linalg.norm(values, axis=1) < MAX_COMMON_ROOT_VALUE * np.linalg.norm(law)).any())


def _decide_direction(
    regressions: _InputRegressions, is_correlated: Mask, feedback: Mask, is_held: Mask, is_noise_free: Mask
) -> tuple[Mask, Mask]:
    """Return which inputs have feedthrough, and which stay undecided. Each mask is (p,).

    Args:
        regressions: of the inputs.
        is_correlated: the input correlates with y[t], given the past.
        feedback: it reacts to past outputs.
        is_held: it rarely changes.
        is_noise_free: it is exogenous, and yet the outputs determine it.
    """
    evidence, controller_lags = _compare_description_lengths(regressions)
    margin = np.where(feedback, TIE_RANGE, 1)
    gain = regressions.same_sample_gain
    # Where the lengths tie, a reaction in the direction of the plant's own response would be positive feedback.
    is_amplifying = _has_positive_loop_gain(regressions.moments.truncate(regressions.history))
    is_positive_feedback = (evidence > -TIE_RANGE) & is_amplifying
    # A relay reacts in the rows where it switches, which cannot explain much of the outputs' innovations.
    is_step_response = is_held & (~feedback | is_amplifying | (gain > MAX_RELAY_GAIN))
    feedthrough = is_correlated & ((evidence > margin) | is_positive_feedback | is_noise_free | is_step_response)
    undecided = is_correlated & ~feedthrough & (evidence > -margin)

    # A control law of high order has memory. So it cannot explain a nearly white input, however few its parameters.
    is_memoryless = np.log(regressions.total / regressions.innovation) < MIN_MEMORY_GAIN
    needs_many_lags = controller_lags > MAX_CONTROLLER_LAGS
    feedthrough |= is_correlated & is_memoryless & needs_many_lags & (gain > MIN_MEMORY_GAIN)
    # Feedthrough mostly comes from how the signals were sampled, which the inputs of one log share.
    if feedthrough.sum() > 1:
        feedthrough |= undecided | (is_correlated & (controller_lags > MAX_PID_LAGS))
    return feedthrough, undecided & ~feedthrough


def _compare_description_lengths(regressions: _InputRegressions) -> tuple[Array, Indices]:
    """Return (p,) by how many margins feedthrough is shorter than feedback, and the lags of the best control law."""
    moments = regressions.moments
    p, d = moments.p, moments.channel_count
    count = moments.count
    joint, own = regressions.on_all_channels, regressions.on_inputs
    joint_lags = np.arange(regressions.history + 1)
    own_lags = np.arange(regressions.input_lags + 1)

    # Each row is one model of the input: on the past of all channels, or of the inputs alone.
    input_penalties = log(count) * np.concatenate((d * joint_lags, p * own_lags))[:, None]
    input_without_y = count * np.log(np.vstack((joint.without_y, own.without_y))) + input_penalties
    input_with_y = count * np.log(np.vstack((joint.with_y, own.with_y))) + input_penalties
    # Each row is one model of the outputs: with all of u[t], or without one input's.
    pivots = moments.residual_factors[: len(joint_lags)].diagonal(axis1=1, axis2=2)[:, p:]
    plant_with_u = 2 * count * np.log(pivots).sum(axis=1) + log(count) * (d - p) * d * joint_lags
    plant_without_u = plant_with_u[:, None] + count * np.log(joint.without_y / joint.with_y)

    as_feedback = plant_without_u.min(axis=0) + input_with_y.min(axis=0)
    as_feedthrough = plant_with_u.min() + input_without_y.min(axis=0)
    evidence = (as_feedback - as_feedthrough) / (DESCRIPTION_LENGTH_MARGIN * log(count))
    controller_lags = np.concatenate((joint_lags, own_lags))[input_with_y.argmin(axis=0)]
    return evidence, controller_lags


def _has_positive_loop_gain(moments: LaggedMoments) -> Mask:
    """Return, per input, whether its same-sample reaction to the outputs, if it is one, amplifies their error."""
    p, d = moments.p, moments.channel_count
    R = moments.factor
    weights = solve_upper(R[:-d, :-d], R[:-d, p - d :])
    responses = weights[1:].reshape(moments.lags, d, d - p)[:, :p]  # of the outputs to the inputs, by lag
    inverse = invert_triangular(R[-d:, -d:])
    reactions = -inverse[:p] @ inverse[p:].T
    first_loop_gain = np.vecdot(reactions, responses[0])
    total_loop_gain = np.vecdot(reactions, responses.sum(axis=0))
    return np.asarray((first_loop_gain > 0) & (total_loop_gain > 0))
