import numpy as np
import pytest
from scipy.signal import lfilter

import latentgym as lg
from latentgym.identification import make_sample_objective, minimize_prediction_error
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.likelihood.optimizer import FitResult
from latentgym.identification.likelihood.realization import assemble_realization
from latentgym.identification.likelihood.stability import settle_stability
from latentgym.identification.likelihood.work_limit import WorkLimit


def evaluate_plant(pole, model_pole=None):
    """The objective of y[t+1] = pole y + u + e under u = -0.7 y + r, and the true model with `model_pole`."""
    noise, reference = np.random.default_rng(0).standard_normal((2, 2000))
    y = lfilter([0, 1], [1, 0.7 - pole], reference + noise)
    u = reference - 0.7 * y
    objective = make_sample_objective(preprocess_data([lg.Trajectory(u, y)]).dataset, 1)
    A, B, C, D = np.reshape([model_pole or pole, u.std() / y.std(), 1, 0], (4, 1, 1))
    model = assemble_realization(A, B, C, D, np.array([[pole], [1]]) / y.std(), np.array([False]), None)
    return objective, objective.evaluate(model)


def settle(objective, fit, has_feedback=True):
    return settle_stability(objective, fit, has_feedback=has_feedback, polish=True, work_limit=WorkLimit(1e9))


def test_a_stable_model_is_unchanged():
    objective, evaluation = evaluate_plant(0.9)
    fit = FitResult(evaluation)
    version = settle(objective, fit)
    assert version.fit is fit
    assert (version.notes, version.stabilize) == ((), None)


def test_an_insignificant_instability_moves_onto_the_unit_circle():
    objective, evaluation = evaluate_plant(1.0, model_pole=1.002)
    version = settle(objective, FitResult(evaluation))
    assert 0.93 < version.fit.model.A.item() <= 1 + 1e-9  # the pole's standard error is 0.018
    assert "radius 1.002 was moved" in version.notes[0]
    assert version.stabilize is None


@pytest.mark.parametrize("has_feedback", [False, True])
def test_a_significant_instability_is_kept_beside_a_stable_version(has_feedback):
    objective, evaluation = evaluate_plant(1.4)
    fit = minimize_prediction_error(objective, evaluation, work_limit=WorkLimit(1e9))
    version = settle(objective, fit, has_feedback)
    assert version.fit.model.A.item() == pytest.approx(1.4, abs=0.1)
    assert "unstable" in version.notes[0]
    stable = version.stabilize().fit
    assert abs(stable.model.A.item()) <= 1 + 1e-9
    assert stable.cost > fit.cost + 25
