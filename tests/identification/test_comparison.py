from types import SimpleNamespace

import numpy as np
import pytest
from plants import simulate_first_order

import latentgym as lg
from latentgym.identification import HORIZONS, FitOptions, prepare_data, state_space
from latentgym.identification.assessment import Assessment
from latentgym.identification.comparison import BLOCK_COUNT, Candidate, choose_winner, score_predictions

SCATTER = 0.3 * (-1.0) ** np.arange(BLOCK_COUNT)  # between the blocks, so that a few percent are not significant


def make_candidate(method, errors, scatter=0.0, passes_tests=True, values_per_parameter=100, bic=0.0, share=1):
    """A candidate of one output with the RMS `errors`: one for all horizons, or one for each."""
    assessment = SimpleNamespace(
        fit=SimpleNamespace(method=method, is_stable=True),
        passes_tests=passes_tests,
        passes_input_test=passes_tests,
        independent_share=share,
        is_exact=False,
    )
    counts = np.full((len(HORIZONS), BLOCK_COUNT, 1), 20.0)
    squares = counts * np.reshape(errors, (-1, 1, 1)) ** 2 * np.reshape(1 + scatter, (-1, 1))
    return Candidate(assessment, squares, counts, values_per_parameter, bic)


def select_method(*candidates, has_feedback=False):
    winner, reasons = choose_winner(list(candidates), has_feedback)
    assert [reasons[each].startswith("won") for each in candidates] == [each is winner for each in candidates]
    return winner.fit.method


@pytest.mark.parametrize("method", ["state-space", "box-jenkins"])
def test_a_parametric_model_that_passes_its_tests_wins_unless_significantly_worse(method):
    arx = make_candidate("arx", 0.1)
    assert select_method(arx, make_candidate(method, 0.103, SCATTER)) == method
    assert select_method(arx, make_candidate(method, 0.103, SCATTER / 100)) == "arx"
    assert select_method(arx, make_candidate(method, 0.103, SCATTER, passes_tests=False, bic=10)) == "arx"


def test_arx_beats_a_model_that_fails_its_tests_unless_significantly_worse():
    other = make_candidate("state-space", 0.1, passes_tests=False, bic=10)
    assert select_method(other, make_candidate("arx", 0.103, SCATTER)) == "arx"
    assert select_method(other, make_candidate("arx", 0.103, SCATTER / 100)) == "state-space"


@pytest.mark.parametrize(("bic", "expected"), [(-10, "state-space"), (10, "arx")])
def test_a_smooth_record_needs_the_best_bic_as_well_as_white_residuals(bic, expected):
    smooth = make_candidate("state-space", 0.1, SCATTER, bic=bic, share=0.01)
    assert select_method(make_candidate("arx", 0.101), smooth) == expected


def test_bic_decides_between_two_parametric_models():
    best = make_candidate("state-space", 0.1, bic=10)
    assert select_method(best, make_candidate("box-jenkins", 0.103, SCATTER, bic=5)) == "box-jenkins"
    assert select_method(best, make_candidate("box-jenkins", 0.103, SCATTER, bic=15)) == "state-space"


@pytest.mark.parametrize(("one_step_error", "expected"), [(0.12, "state-space"), (0.13, "arx")])
def test_a_high_one_step_error_excludes_a_candidate(one_step_error, expected):
    other = make_candidate("state-space", [one_step_error, 0.2, 0.2, 0.2])
    assert select_method(make_candidate("arx", [0.1, 0.2, 0.9, 0.9]), other) == expected


def test_a_candidate_that_diverges_within_five_samples_excludes_no_other():
    diverging = make_candidate("arx", [1e-6, 0.1, 3.0, 3.0])
    assert select_method(diverging, make_candidate("state-space", [5e-5, 5e-4, 4e-3, 0.01])) == "state-space"


def test_few_values_per_parameter_exclude_a_candidate_only_beside_arx():
    overfitted = make_candidate("state-space", 0.1, values_per_parameter=14)
    assert select_method(overfitted, make_candidate("arx", 0.2, values_per_parameter=5)) == "arx"
    assert select_method(overfitted) == "state-space"


def test_under_feedback_only_the_first_horizon_counts():
    candidates = make_candidate("state-space", [0.1, 0.9, 0.9, 0.9]), make_candidate("arx", [0.11, 0.2, 0.2, 0.2])
    assert select_method(*candidates) == "arx"
    assert select_method(*candidates, has_feedback=True) == "state-space"


def test_a_diverging_forecast_has_a_bounded_error():
    errors = np.exp(make_candidate("arx", [0.1, 0.2, 1e40, np.inf]).compute_log_errors())
    np.testing.assert_allclose(errors, [0.1, 0.2, 3, 3])


def test_the_held_out_errors_are_those_of_the_predictor_at_each_horizon():
    u, noise = np.random.default_rng(0).standard_normal((2, 1200))
    y = simulate_first_order(u=u + noise, noise=0.0)[1]
    y[1000] = np.nan
    data = prepare_data([lg.Trajectory(u, y)], FitOptions(order=1, intercept=True, polish=True))
    fit = state_space.fit(data.dataset.take_rows(0, 900), data.constraints)
    assessment = Assessment(fit, data.dataset, 900)
    candidate = score_predictions(assessment, assessment.objective.scored, 1199)
    core = fit.model
    drift, y_offset = core.matrix[:, 0]
    model = lg.InnovationModel(core.A, core.B, core.C, core.D, core.K, core.root**2, y_offset=y_offset, drift=drift)
    run = lg.Trajectory(data.dataset.u, data.dataset.y)
    expected = [np.sqrt(np.nanmean((run.y - model.predict(run, horizon))[900:] ** 2)) for horizon in HORIZONS]
    np.testing.assert_allclose(np.exp(candidate.compute_log_errors()), expected, rtol=1e-6)
    assert candidate.counts.sum(axis=(1, 2)).tolist() == [299] * len(HORIZONS)
