from itertools import pairwise

import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.identification.box_jenkins import filters

BOUNDS = np.array([0, 50, 53, 120])
POLE_SETS = [[], [0.9], [0.8 + 0.3j, 0.8 - 0.3j], [0.95, 0.6, -0.2]]


def convert_poles(poles):
    """The coefficients of F(s), with s = q - 1."""
    return np.atleast_1d(np.poly(np.array(poles) - 1)).real[:0:-1].copy()


def filter_runs(numerator, denominator, signal):
    return np.concatenate([lfilter(numerator, denominator, signal[start:stop]) for start, stop in pairwise(BOUNDS)])


@pytest.fixture
def signal():
    return np.random.default_rng(0).standard_normal(BOUNDS[-1])


@pytest.mark.parametrize("poles", POLE_SETS)
@pytest.mark.parametrize("delay", [0.0, 4.0, 2.3])
def test_filter_signal_equals_lfilter_in_each_run(signal, poles, delay):
    rows = filters.filter_signal(signal, BOUNDS, convert_poles(poles), delay)
    assert len(rows) == len(poles) + 1
    interpolation = [0] * int(delay) + [1 - delay % 1, delay % 1]
    for power, row in enumerate(rows):
        numerator = np.append(np.zeros(len(poles) - power), np.poly(np.ones(power)))
        expected = filter_runs(np.convolve(numerator, interpolation), np.atleast_1d(np.poly(poles)), signal)
        np.testing.assert_allclose(row, expected, atol=1e-9)


def test_a_negative_delay_reads_later_samples(signal):
    row = filters.filter_signal(signal, np.array([0, len(signal)]), np.zeros(0), -1.25)[0]
    times = np.arange(len(signal))
    np.testing.assert_allclose(row[:-2], np.interp(times + 1.25, times, signal)[:-2])


@pytest.mark.parametrize("delay", [3.0, 2.3, -0.5])
def test_the_derivative_by_the_delay_equals_the_forward_difference(signal, delay):
    coefficients = convert_poles(POLE_SETS[2])
    base, moved = (filters.filter_signal(signal, BOUNDS, coefficients, delay + step) for step in (0, 0.01))
    derivative = filters.differentiate_by_delay(signal, BOUNDS, coefficients, delay)
    np.testing.assert_allclose(derivative, (moved - base) / 0.01, atol=1e-9)


@pytest.mark.parametrize("poles", POLE_SETS[1:])
def test_the_free_responses_span_the_modes(poles):
    responses = filters.compute_free_responses(convert_poles(poles), np.array([0, 40]), 80)
    modes = np.array(poles) ** np.arange(40)[:, None]
    basis = responses[:, :40].T
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, modes)[0], modes, atol=1e-9)
    np.testing.assert_allclose(responses[:, 40:], responses[:, :40])


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_filter_rows_equals_lfilter_in_each_run(signal, order):
    numerator, denominator = np.poly(np.linspace(0.2, 0.9, order)), np.poly(np.linspace(-0.5, 0.7, order))
    rows = np.array([signal, signal[::-1]])
    filtered = np.empty(rows.shape)
    filters.filter_rows(rows, BOUNDS, numerator[1:], denominator[1:], filtered)
    np.testing.assert_allclose(filtered, [filter_runs(numerator, denominator, row) for row in rows], atol=1e-10)


def test_removing_responses_leaves_the_least_squares_residual(signal):
    times = np.concatenate([np.arange(length) for length in np.diff(BOUNDS)])
    original = np.array([0.9**times, 0.3**times, 2 * 0.9**times])  # the third depends on the first
    responses, rows = original.copy(), signal[None].copy()
    stops = np.empty((3, 3), dtype=np.int64)
    filters.orthonormalize_responses(responses, BOUNDS, stops)
    filters.remove_responses(responses, BOUNDS, stops, rows)
    np.testing.assert_array_equal(stops[:, 2], BOUNDS[:-1])
    for start, stop in pairwise(BOUNDS):
        basis, target = original[:2, start:stop].T, signal[start:stop]
        np.testing.assert_allclose(rows[0, start:stop], target - basis @ np.linalg.lstsq(basis, target)[0], atol=1e-8)
