import numpy as np
import pytest
from plants import simulate_first_order, simulate_lag

import latentgym as lg
from latentgym.identification.data.delays import count_max_delay, detect_delays
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.data.structure import select_structure


def find_delays(u, y, may_delay=True):
    dataset = preprocess_data([lg.Trajectory(u, y)]).dataset
    structure = select_structure(dataset, np.zeros(dataset.p, dtype=bool))
    return detect_delays(dataset, structure, np.full(dataset.p, may_delay)).tolist()


@pytest.mark.parametrize("delay", [0, 1, 7, 60, 400])
def test_the_dead_time_of_one_input_is_found(delay):
    assert find_delays(*simulate_first_order(noise=0.1, delay=delay)) == [delay]


def test_each_input_gets_its_shortest_dead_time_and_one_without_effect_gets_zero():
    rng = np.random.default_rng(0)
    u = rng.standard_normal((3000, 3))
    y = np.column_stack([simulate_lag(u[:, 0], 2, a) + simulate_lag(u[:, 1], 2, b) for a, b in ((4, 9), (8, 6))])
    assert find_delays(u, y + 0.05 * rng.standard_normal(y.shape)) == [4, 6, 0]


def test_an_input_outside_may_delay_gets_zero():
    assert find_delays(*simulate_first_order(noise=0.1, delay=7), may_delay=False) == [0]


def test_a_periodic_input_gives_the_first_causal_lag():
    u = np.tile(np.random.default_rng(1).standard_normal(200), 10)
    assert find_delays(*simulate_first_order(u=u, noise=0.1, delay=70)) == [70]


@pytest.mark.parametrize(("lengths", "expected"), [([400], 100), ([100, 800], 200), ([8000], 1000)])
def test_the_search_covers_a_quarter_of_the_longest_run_up_to_a_limit(lengths, expected):
    runs = [lg.Trajectory(*simulate_first_order(length)) for length in lengths]
    assert count_max_delay(preprocess_data(runs).dataset) == expected
