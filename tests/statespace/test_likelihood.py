from dataclasses import replace

import numpy as np
import pytest
from plants import make_statsmodels_filter
from tapped_plants import PATHS, make_data, make_dense_model, make_tapped_model

import latentgym as lg


def compute_reference(model, data):
    """The log-likelihood by statsmodels, for a model without declared dead time."""
    K, covariance = model.K, model.innovation_cov
    system = lg.LinearSystem(model.A, model.B, model.C, K @ covariance @ K.T, covariance, K @ covariance, model.D)
    deviations = lg.Trajectory(data.u - model.u_offset, data.y - model.y_offset)
    initial_cov = 0 * model.A if model.initial_excess_cov is None else model.initial_excess_cov
    return make_statsmodels_filter(system, deviations, initial_cov, model.initial_mean, model.drift).loglike()


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("gap_share", [0.0, 0.3])
@pytest.mark.parametrize("initial_excess_cov", [None, 4.0])
def test_it_agrees_with_statsmodels(name, gap_share, initial_excess_cov):
    model = make_tapped_model(name)
    model = model.with_core(replace(model.core, drift=[0.01, -0.02], initial_excess_cov=initial_excess_cov))
    data = lg.Trajectory(make_data(name).u, make_data(name, gap_share=gap_share).y)
    expected = compute_reference(make_dense_model(model), data)
    assert model.compute_log_likelihood(data) == pytest.approx(expected, abs=1e-4)


def test_a_run_of_several_chunks_agrees_with_statsmodels():
    model = make_tapped_model("fractional")
    data = lg.Trajectory(make_data("fractional", 20_000).u, make_data("fractional", 20_000, gap_share=0.1).y)
    expected = compute_reference(make_dense_model(model), data)
    assert model.compute_log_likelihood(data) == pytest.approx(expected, rel=1e-7)


def test_inputs_before_the_run_add_their_variance():
    model = lg.InnovationModel(0.0, 1, 1, None, 0.0, input_std=2.0, input_correlation=0.0).with_input_delays(2)
    y = np.array([0.5, 1.0, -1.0, 3.5])
    variances = np.array([1.0, 5.0, 5.0, 1.0])
    errors = y - [0, 0, 0, 3]
    expected = -0.5 * np.sum(np.log(2 * np.pi * variances) + errors**2 / variances)
    assert model.compute_log_likelihood(lg.Trajectory([3.0, 0, 0, 0], y)) == pytest.approx(expected)


def test_runs_are_independent():
    model = make_tapped_model("pairs")
    runs = [make_data("pairs", steps, gap_share=0.1, seed=steps) for steps in (1, 20, 100)]
    assert model.compute_log_likelihood(runs) == pytest.approx(sum(map(model.compute_log_likelihood, runs)))


def test_duplicated_and_constant_outputs_add_nothing():
    single = lg.InnovationModel(0.8, 1, 1, None, 0.4, 0.5, initial_excess_cov=2.0)
    readout = np.array([[1.0], [0.0], [3.0]])
    singular = lg.InnovationModel(
        0.8, 1, readout, None, [[0.4, 0, 0]], 0.5 * readout @ readout.T, y_offset=[0, 7, 0], initial_excess_cov=2.0
    )
    u, y = np.random.default_rng(0).standard_normal((2, 200, 1))
    y[50:55] = np.nan
    expected = compute_reference(single, lg.Trajectory(u, y))
    assert singular.compute_log_likelihood(lg.Trajectory(u, y @ readout.T + [0, 7, 0])) == pytest.approx(expected)


def test_a_run_without_measurements_has_zero_log_likelihood():
    data = lg.Trajectory(np.ones((5, 2)), np.full((5, 2), np.nan))
    assert make_tapped_model("pairs").compute_log_likelihood(data) == 0


def test_a_diverging_filter_has_no_likelihood():
    model = lg.InnovationModel(3.0, None, 1, None, 0.1)
    assert model.compute_log_likelihood(lg.Trajectory(y=np.ones(2000))) == -np.inf


@pytest.mark.parametrize(("data", "cause"), [(np.ones(5), "Trajectory"), (lg.Trajectory(y=np.ones(5)), "2 input")])
def test_invalid_data_are_rejected(data, cause):
    with pytest.raises(ValueError, match=cause):
        make_tapped_model("pairs").compute_log_likelihood(data)
