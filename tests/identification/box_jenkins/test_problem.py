from itertools import pairwise

import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.identification.box_jenkins.noise import NoiseModel
from latentgym.identification.box_jenkins.paths import Path
from latentgym.identification.box_jenkins.problem import Nuisance, Record, make_problem

ROW_COUNT = 400
NOISE = NoiseModel(np.array([[0.3]]), np.array([0.3]), np.ones(1), variance=1e-12)
NUISANCE = Nuisance(shift_rows=(250,), skipped_count=4)
# The log coefficients and the delay of each path: a pole at 0.9, and poles at 0.8 and 0.5.
PARAMETERS = np.array([np.log(0.1), 2.3, np.log(0.1), np.log(0.7), 1.6])


def make_plant(values):
    return {0: Path((values[0],), 0, values[1]), 1: Path(tuple(values[2:4]), 1, values[4])}


@pytest.fixture(params=["one run", "gaps", "several runs", "gaps and several runs"])
def record(request):
    """The noise-free output of `PARAMETERS`, with initial states, a constant, a ramp and a level shift."""
    rng = np.random.default_rng(0)
    bounds = np.array([0, 130, 300, ROW_COUNT] if "several" in request.param else [0, ROW_COUNT])
    u, times = rng.standard_normal((2, ROW_COUNT)), np.arange(ROW_COUNT)
    y = 3 - 2 * times / ROW_COUNT + 1.5 * (times >= 250)
    for start, stop in pairwise(bounds):
        y[start:stop] += 0.2 * lfilter([0, 0, 0, 0.7, 0.3], [1, -0.9], u[0, start:stop])
        y[start:stop] += lfilter(np.convolve([0, 0.4, 0.6], [0, 0.3, -0.4]), np.poly([0.8, 0.5]), u[1, start:stop])
        y[start:stop] += rng.standard_normal() * 0.9 ** np.arange(stop - start)
    if "gaps" in request.param:
        y[rng.random(ROW_COUNT) < 0.2] = np.nan
    return Record(u, y, bounds, True, 50)


def test_the_true_plant_gives_the_true_weights(record):
    solution = make_problem(record, NOISE, NUISANCE).solve(make_plant(PARAMETERS))
    np.testing.assert_allclose(solution.weights, [0.2, -0.1, 0.3, 3, -2, 1.5], atol=1e-6)
    np.testing.assert_allclose(solution.residuals, 0, atol=1e-6)


def test_the_derivatives_equal_finite_differences(record):
    """At zero residual, the variable projection's Jacobian is the derivative less its part in the regressors.

    The initial states are zero here, because the derivatives leave out the change of the free responses.
    """
    bounds, y = record.bounds, record.y.copy()
    for start, stop in pairwise(bounds):
        first = 0.2 * lfilter([0, 0, 0, 0.7, 0.3], [1, -0.9], record.u[0, start:stop])
        numerator = np.convolve([0, 0.4, 0.6], [0, 0.3, -0.4])
        y[start:stop] = first + lfilter(numerator, np.poly([0.8, 0.5]), record.u[1, start:stop])
    problem = make_problem(record._replace(y=np.where(np.isnan(record.y), np.nan, y)), NOISE, NUISANCE)
    jacobian = problem.differentiate(problem.solve(make_plant(PARAMETERS)))
    derivatives, regressors = jacobian[:5].T, jacobian[5:].T
    projected = derivatives - regressors @ np.linalg.lstsq(regressors, derivatives)[0]
    for derivative, step in zip(projected.T, 1e-5 * np.eye(5), strict=True):
        lower, upper = (problem.solve(make_plant(PARAMETERS + sign * step)).residuals for sign in (-1, 1))
        np.testing.assert_allclose(derivative, (lower - upper) / 2e-5, atol=1e-6)


def test_a_delay_that_is_not_free_has_no_derivative(record):
    problem = make_problem(record, NOISE, NUISANCE)
    jacobian = problem.differentiate(problem.solve({0: Path((-2.0,), 0, 2.3, is_delay_fixed=True)}))
    assert np.abs(jacobian[1]).max() < 1e-20 < 1e-3 < np.abs(jacobian[0]).max()


def test_an_isolated_path_has_the_same_solution(record):
    problem, plant = make_problem(record, NOISE, NUISANCE), make_plant(PARAMETERS)
    isolated = problem.isolate_path(problem.solve(plant), 1).solve({1: plant[1]})
    np.testing.assert_allclose(isolated.numerators[1], [-0.1, 0.3], atol=1e-6)
    np.testing.assert_allclose(isolated.residuals, 0, atol=1e-6)


def test_too_few_measured_rows_are_refused():
    record = Record(np.ones((1, 13)), np.ones(13), np.array([0, 13]), True, 3)
    with pytest.raises(ValueError, match="only 9 usable samples"):
        make_problem(record, NOISE, NUISANCE)
