from dataclasses import replace

import numpy as np
import pytest
from plants import simulate_lag

import latentgym as lg
from latentgym.identification import FitOptions, Status, prepare_data, state_space
from latentgym.identification.stacking import stack_fits, stack_versions
from latentgym.statespace.delays import Taps

CORRELATION = 0.6


@pytest.fixture(scope="module")
def data():
    """Output 0 follows input 2, output 1 follows input 0, and input 1 has no effect."""
    rng = np.random.default_rng(0)
    u = rng.standard_normal((2000, 3))
    noise = rng.multivariate_normal([0, 0], [[1, CORRELATION], [CORRELATION, 1]], 2000)
    y = np.column_stack([simulate_lag(u[:, 2], 2, 3), simulate_lag(u[:, 0], 4, 7)]) + 0.1 * noise
    return prepare_data([lg.Trajectory(u, y)], FitOptions(delays=[7, 0, 3], polish=True))


@pytest.fixture(scope="module")
def parts(data):
    fits = []
    for output, (channel, order) in enumerate([(2, 1), (0, 2)]):
        channels = np.array([channel]), np.array([output])
        constraints = replace(data.constraints.select_channels(*channels), order=order)
        fit = state_space.fit(data.dataset.select_channels(*channels), constraints)
        fits.append(replace(fit, taps=Taps(channels[0], fit.taps.lags)))
    return fits


def compute_markov_parameters(model):
    return np.array([model.C @ np.linalg.matrix_power(model.A, power) @ model.B for power in range(20)])


def test_each_output_keeps_the_response_of_its_part(data, parts):
    fit = stack_fits(data.dataset, parts)
    assert (fit.taps.channels.tolist(), fit.taps.lags.tolist()) == ([0, 1, 2], [7, 0, 3])
    expected = np.zeros((20, 2, 3))
    expected[:, 0, 2], expected[:, 1, 0] = (compute_markov_parameters(part.model).ravel() for part in parts)
    np.testing.assert_allclose(compute_markov_parameters(fit.model), expected, rtol=1e-9)
    assert fit.parameter_count == sum(part.parameter_count for part in parts)


def test_the_innovations_keep_their_variances_and_get_their_correlation(data, parts):
    root = stack_fits(data.dataset, parts).model.root
    deviations = np.linalg.norm(root, axis=1)
    np.testing.assert_allclose(deviations, [part.model.root.item() for part in parts])
    assert root[0] @ root[1] / deviations.prod() == pytest.approx(CORRELATION, abs=4 * (1 - CORRELATION**2) / 2000**0.5)


def test_a_missing_path_has_no_parameter_error(data, parts):
    fit = stack_fits(data.dataset, parts)
    errors = fit.estimate_errors()
    change = (errors.left * errors.root.sum(axis=1)) @ errors.right.T
    np.testing.assert_array_equal(fit.model._replace(matrix=change).B != 0, fit.model.B != 0)
    assert (
        stack_fits(data.dataset, [parts[0], replace(parts[1], estimate_errors=lambda: None)]).estimate_errors() is None
    )


def test_the_status_and_the_notes_cover_all_parts(data, parts):
    first = replace(parts[0], notes=("shared",), status=Status.CONVERGED)
    fit = stack_fits(data.dataset, [first, replace(parts[1], notes=("shared", "second"), status=Status.NOT_RUN)])
    assert (fit.status, fit.notes) == (Status.NOT_RUN, ("shared", "second"))


def test_the_stable_version_replaces_only_the_unstable_part(data, parts):
    model = parts[0].model.copy()
    model.A[:] = 1.001
    model.noise[:1] = 0.5 * model.root / model.C
    fit = stack_versions(data.dataset, [replace(parts[0], model=model, stabilize=lambda: parts[0]), parts[1]])
    stable = stack_versions(data.dataset, parts)
    assert not fit.is_stable
    assert stable.stable_version is None
    np.testing.assert_array_equal(fit.stable_version.model.matrix, stable.model.matrix)
