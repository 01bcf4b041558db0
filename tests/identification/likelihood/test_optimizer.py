import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.arima.model import ARIMA

import latentgym as lg
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.likelihood.optimizer import minimize_prediction_error, step_to_stability
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.sample_objective import SampleObjective


def make_problem(pole, steps):
    """Return the objective of an ARMA(1, 1) record, and a start far from its optimum."""
    y = lfilter([1, 0.4], [1, -pole], np.random.default_rng(0).standard_normal(steps))
    objective = SampleObjective(preprocess_data([lg.Trajectory(np.zeros((steps, 0)), y)]).dataset, burn_in=2)
    start = Realization(np.array([[0.0, 0.3, 0.2], [0.0, 1.0, 1.0]]), 1, np.zeros(0, dtype=bool), None)
    return objective, objective.evaluate(start)


def test_the_optimum_matches_statsmodels():
    objective, start = make_problem(0.8, 2000)
    model = minimize_prediction_error(objective, start).model
    expected = ARIMA(objective.dataset.y[:, 0], order=(1, 0, 1)).fit()
    assert model.A.item() == pytest.approx(expected.arparams.item(), abs=0.005)
    assert (model.K @ model.C - model.A).item() == pytest.approx(expected.maparams.item(), abs=0.01)


def test_a_stable_fit_of_an_unstable_plant_lies_on_the_bound():
    objective, start = make_problem(1.01, 400)
    free = minimize_prediction_error(objective, start)
    assert free.model.A.item() == pytest.approx(1.01, abs=0.005)
    assert 0.999 < minimize_prediction_error(objective, start, stable=True).model.A.item() < 1
    assert 0.999 < step_to_stability(objective, free.evaluation).model.A.item() < 1
