"""The one model-selection criterion, and the level of the significance tests."""

from math import log

from scipy.special import chdtri

SIGNIFICANCE_LEVEL = 1e-4
# AIC alone admits spurious states, because a spare state may put its pole wherever the noise peaks. The same
# holds for a dead time, which may take any value.
STATE_PENALTY = 1.5  # times ln N, for each state and for each delayed input

# Under drift the likelihood barely sees a slow input-driven mode, which may yet dominate the steady-state gain. Where
# model classes compete, each such mode pays this much per e-fold of its time constant.
TIME_CONSTANT_PENALTY = 5.0
MAX_FREE_TIME_CONSTANT = 10.0  # samples
# A mode this slow relative to the record also fits the drift itself through its free initial state, and pays more.
MAX_TIME_CONSTANT_SHARE = 1 / 30
DRIFT_LIKE_PENALTY = 20.0


def is_significant(statistic: float, parameter_count: int) -> bool:
    """Return whether a likelihood-ratio statistic exceeds its chi-squared quantile."""
    return bool(parameter_count > 0 and statistic > chdtri(parameter_count, SIGNIFICANCE_LEVEL))


def compute_aicc_penalty(parameter_count: float, sample_count: int, output_count: int) -> float:
    """Return the expected excess of the cost on fresh data (Hurvich and Tsai, 1993)."""
    freedom = sample_count - parameter_count / output_count - output_count - 1
    return 2 * parameter_count * sample_count / freedom if freedom > 0 else 1e12 * parameter_count


def compute_penalty(parameter_count: float, state_count: float, sample_count: int, output_count: int) -> float:
    """Return the AICc penalty plus `STATE_PENALTY * state_count * ln(sample_count)`."""
    state_penalty = STATE_PENALTY * state_count * log(max(sample_count, 2))
    return compute_aicc_penalty(parameter_count, sample_count, output_count) + state_penalty


def get_drift_time_constant(sample_count: int) -> float:
    """Return the time constant past which a mode resembles drift."""
    return max(MAX_TIME_CONSTANT_SHARE * sample_count, 3 * MAX_FREE_TIME_CONSTANT)
