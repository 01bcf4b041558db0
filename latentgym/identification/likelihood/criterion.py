"""The one model-selection criterion, and the level of the significance tests."""

from math import log

from scipy.special import chdtri

SIGNIFICANCE_LEVEL = 1e-4
# AIC alone admits spurious states, because a spare state may put its pole wherever the noise peaks.
STATE_PENALTY = 1.5  # times ln N, for each state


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
