import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.identification.box_jenkins.paths import Path, PathRules, list_neighbors, make_first_order_path
from latentgym.identification.box_jenkins.problem import filter_path


def make_path(poles, *arguments):
    return Path(tuple(np.log(np.poly(np.array(poles) - 1).real[:0:-1])), *arguments)


def compute_poles(path):
    return 1 + np.roots([1, *path.coefficients[::-1]])


@pytest.mark.parametrize("pole_count", [2, 3])
def test_is_stable_agrees_with_the_roots(pole_count):
    paths = [Path(tuple(row)) for row in np.random.default_rng(0).uniform(-3, 2.5, (500, pole_count))]
    expected = [np.abs(compute_poles(path)).max() < 1 for path in paths]
    assert 10 < sum(expected) < 490
    assert [path.is_stable for path in paths] == expected


def test_a_single_pole_must_lie_above_minus_one_half():
    assert [make_path([pole]).is_stable for pole in (0.999, -0.49, -0.51)] == [True, True, False]


def test_a_first_order_path_has_the_pole_of_its_time_constant():
    assert compute_poles(make_first_order_path(20)) == pytest.approx([0.95])


@pytest.mark.parametrize("poles", [[0.9], [0.9, 0.5], [0.9, 0.5, 0.2]])
def test_the_response_begins_one_sample_after_the_delay_at_any_order(poles):
    u = np.random.default_rng(0).standard_normal(50)
    response = filter_path(u, np.array([0, 50]), make_path(poles, 0, 4.0))[0]
    np.testing.assert_allclose(response, lfilter([0] * 5 + [1], np.poly(poles), u), atol=1e-10)


def test_only_a_free_delay_is_a_parameter():
    paths = [make_path([0.9, 0.5], 1, *delay) for delay in ((0.0, False), (2.5, False), (2.5, True))]
    assert [path.parameter_count for path in paths] == [4, 5, 4]


@pytest.mark.parametrize("poles", [[0.9], [0.9, 0.5], [0.9, 0.5, 0.2]])
def test_the_rules_fix_a_given_dead_time(poles):
    path = PathRules(False, 3.25).adapt(make_path(poles, 0, 7.0))
    assert (path.dead_time, path.has_free_delay) == (3.25, False)


def test_the_rules_refuse_invalid_structures():
    rules, direct = PathRules(True, np.nan), make_path([0.9], 1)
    assert rules.adapt(direct) == direct
    assert PathRules(False, np.nan).adapt(direct) is None
    assert PathRules(True, 2.0).adapt(direct) is None
    for path in (make_path([0.9], 2), make_path([0.9], -1), make_path([0.5] * 4), make_path([1.1j, -1.1j])):
        assert rules.adapt(path) is None


def test_the_neighbors_add_and_remove_each_element():
    neighbors = list_neighbors(make_path([0.9, 0.5], 1, 3.0))
    assert {(path.pole_count, path.zero_count) for path in neighbors} >= {(2, 0), (2, 2), (3, 1), (3, 2), (1, 0)}
    assert min(path.delay for path in neighbors) == 0
    assert {round(compute_poles(path)[0], 9) for path in neighbors if path.pole_count == 1} == {0.9, 0.5}
    for path in neighbors:
        if path.pole_count == 3:
            assert np.abs(compute_poles(path)[:, None] - [0.9, 0.5]).min(axis=0).max() < 1e-9
