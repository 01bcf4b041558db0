import numpy as np
import pytest
from plants import simulate_first_order

import latentgym as lg
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.data.structure import find_collinear_inputs, has_offset, select_structure


def make_structure(u, y, feedthrough):
    dataset = preprocess_data([lg.Trajectory(u, y)]).dataset
    return dataset, select_structure(dataset, np.array(feedthrough), history=2)


def test_the_factor_holds_only_the_inputs_with_feedthrough():
    rng = np.random.default_rng(0)
    dataset, structure = make_structure(rng.standard_normal((100, 2)), rng.standard_normal(100), [False, True])
    signals = dataset.signals
    rows = np.hstack([np.ones((98, 1)), signals[1:-1], signals[:-2], signals[2:, 1:]])
    np.testing.assert_allclose(structure.factor.T @ structure.factor, rows.T @ rows, atol=1e-9)


@pytest.mark.parametrize("offset", [0.0, 0.05])
def test_an_offset_is_detected(offset):
    u, y = simulate_first_order()
    dataset, structure = make_structure(u, y + offset, [False])
    assert has_offset(structure, dataset.origin) == (offset > 0)


@pytest.mark.parametrize(("driving_input", "redundant"), [(0, [1]), (1, [])])
def test_a_collinear_input_is_redundant_only_if_it_adds_nothing(driving_input, redundant):
    first, difference = np.random.default_rng(1).standard_normal((2, 2000))
    u = np.column_stack([first, first + 0.01 * difference])
    y = simulate_first_order(u=u[:, driving_input])[1]
    assert find_collinear_inputs(*make_structure(u, y, [False, False])) == ([1], redundant)
