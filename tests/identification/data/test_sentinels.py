import numpy as np
import pytest

from latentgym.identification.data.sentinels import find_isolated_values


@pytest.mark.parametrize(
    ("values", "is_isolated", "is_certain"),
    [([3.0], False, False), ([50.0], True, False), ([-50.0, -50.0], True, True), ([1e38], True, True)],
)
def test_a_value_is_certain_only_if_it_repeats_or_is_extreme(values, is_isolated, is_certain):
    signal = np.concatenate((np.random.default_rng(0).standard_normal(300), [np.nan], values))
    for certain_only, expected in ((False, is_isolated), (True, is_certain)):
        assert find_isolated_values(signal, certain_only).tolist() == [False] * 301 + [expected] * len(values)


def test_the_levels_of_a_switch_are_no_error_codes():
    assert not find_isolated_values(np.repeat([0.0, 1.0], [290, 10]), certain_only=True).any()
