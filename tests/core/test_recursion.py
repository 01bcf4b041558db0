import numpy as np
import pytest

from latentgym.core import recursion

F = np.array([[0.8, 0.3], [-0.4, 0.7]])
DRIVE = np.random.default_rng(0).normal(size=(20, 2))
START = np.array([1.0, -2.0])


def compute_expected_states(drive, start):
    states = [start]
    for row in drive:
        states.append(F @ states[-1] + row)
    return np.array(states)


def test_propagate_state_overwrites_the_drive_and_returns_the_last_state():
    rows = DRIVE.copy()
    last_state = recursion.propagate_state(F, rows, START)
    np.testing.assert_allclose(np.vstack([rows, last_state]), compute_expected_states(DRIVE, START))


def test_each_range_starts_from_its_own_state():
    rows = DRIVE.copy()
    recursion.propagate_ranges(F, rows, np.array([0, 8]), np.array([5, 20]), np.array([START, -START]))
    np.testing.assert_allclose(rows[:5], compute_expected_states(DRIVE[:4], START))
    np.testing.assert_array_equal(rows[5:8], DRIVE[5:8])
    np.testing.assert_allclose(rows[8:], compute_expected_states(DRIVE[8:-1], -START))


@pytest.mark.parametrize("lead", [1, 2, 7, 20, 33])
def test_propagate_ahead_starts_lead_rows_earlier(lead):
    states = np.random.default_rng(1).normal(size=DRIVE.shape)
    origins = np.maximum(np.arange(20) - lead, 0)
    expected = [compute_expected_states(DRIVE[origin:t], states[origin])[-1] for t, origin in enumerate(origins)]
    np.testing.assert_allclose(recursion.propagate_ahead(F, states, DRIVE, lead), expected)


def test_propagate_batch_runs_one_recursion_per_column():
    states = np.stack([DRIVE, -2 * DRIVE], axis=2)
    recursion.propagate_batch(F, states)
    expected = compute_expected_states(DRIVE[1:], DRIVE[0])
    np.testing.assert_allclose(states, np.stack([expected, -2 * expected], axis=2))


def test_compute_powers_matches_numpy():
    np.testing.assert_allclose(recursion.compute_powers(F, 7), [np.linalg.matrix_power(F, k) for k in range(7)])


def test_windows_hold_consecutive_rows():
    np.testing.assert_array_equal(recursion.view_windows(DRIVE, 2), np.hstack([DRIVE[:-1], DRIVE[1:]]))
