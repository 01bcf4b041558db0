from dataclasses import replace

import numpy as np
import pytest
from plants import make_random_env, make_statsmodels_filter

import latentgym as lg
from latentgym.identification.data.moments import compute_lagged_moments
from latentgym.identification.data.preprocessing import preprocess_data
from latentgym.identification.data.structure import select_structure
from latentgym.identification.likelihood.directions import make_directions
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.moment_objective import MomentObjective
from latentgym.identification.likelihood.optimizer import minimize_prediction_error
from latentgym.identification.likelihood.realization import Realization, assemble_realization, normalize_basis
from latentgym.identification.likelihood.sample_objective import SampleObjective
from latentgym.identification.likelihood.work_limit import WorkLimit
from latentgym.identification.state_space.subspace import compute_encoder, compute_state_moments, compute_subspace_model


def make_subspace_model(run, order, history=None):
    dataset = preprocess_data([run]).dataset
    structure = select_structure(dataset, np.arange(dataset.p) == 0, history=history)
    return compute_subspace_model(compute_state_moments(structure, compute_encoder(structure).matrix), order)


def make_problem(seed, output_gaps=0.0, input_gaps=0.0, run_count=1, steps=900):
    """A dataset, and an order-3 model of it that is not at the optimum."""
    rng = np.random.default_rng(seed)
    run = lg.collect(make_random_env(spectral_radius=0.9, system_seed=seed), steps, seed)
    run = lg.Trajectory(run.u + 2, run.y + 0.3 * run.u[:, :1] - 7)
    model = make_subspace_model(run, order=3, history=4)
    run.y[rng.random(run.y.shape) < output_gaps] = np.nan
    run.u[rng.random(run.u.shape) < input_gaps] = np.nan
    length = steps // run_count
    return preprocess_data([run[start : start + length] for start in range(0, steps, length)]).dataset, model


def make_objective(dataset, kind):
    return MomentObjective(compute_lagged_moments(dataset, 30)) if kind == "moments" else SampleObjective(dataset, 6)


def differentiate(objective, directions, size):
    """Central first and second differences of half the cost."""
    center = objective.evaluate(directions.model).cost
    costs = np.array(
        [
            [objective.evaluate(directions.apply_step(sign * size * unit)).cost for unit in np.eye(directions.size)]
            for sign in (1, -1)
        ]
    )
    return (costs[0] - costs[1]) / (4 * size), (costs.sum(axis=0) - 2 * center) / (2 * size**2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("output_gaps", "run_count"), [(0.3, 1), (0.0, 30)])
def test_likelihood_matches_statsmodels(seed, output_gaps, run_count):
    dataset, model = make_problem(seed, output_gaps, run_count=run_count)
    objective, model = make_objective(dataset, "samples"), normalize_basis(model, len(dataset))
    log_det, gram, value_count, _ = objective.compute_cost(model)
    n, noise = model.order, model.noise @ model.noise.T
    system = lg.LinearSystem(model.A, model.B, model.C, noise[:n, :n], noise[n:, n:], noise[:n, n:], model.D)
    expected = 0.0
    for start, stop in zip(dataset.run_starts, dataset.run_stops, strict=True):
        u, y = dataset.u[start:stop], dataset.y[start:stop] - model.matrix[n:, 0]
        peer = make_statsmodels_filter(system, lg.Trajectory(u, y), 1e6 * np.eye(n), drift=model.matrix[:n, 0])
        expected += -2 * peer.loglikeobs()[objective.scored[start:stop]].sum()
    assert log_det + gram.trace() + value_count * np.log(2 * np.pi) == pytest.approx(expected, abs=1e-3)


def test_the_moments_give_the_cost_of_the_samples():
    dataset, model = make_problem(0)
    on_moments = make_objective(dataset, "moments").evaluate(model)
    on_samples = SampleObjective(dataset, 30).evaluate(model)
    assert on_moments.cost == pytest.approx(on_samples.cost, abs=1e-3)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("moments", {}),
        ("samples", {}),
        ("samples", {"output_gaps": 0.3}),
        ("samples", {"output_gaps": 0.3, "input_gaps": 0.05, "run_count": 3}),
    ],
)
def test_gradient_matches_finite_differences(seed, kind, settings):
    dataset, model = make_problem(seed, **settings)
    objective = make_objective(dataset, kind)
    start = objective.evaluate(objective.evaluate(model).model)
    directions = make_directions(start.model, start.sample, objective.has_free_covariance)
    expected = differentiate(objective, directions, 1e-5)[0]
    assert np.linalg.norm(objective.linearize(directions).gradient - expected) < 1e-4 * np.linalg.norm(expected)


def test_the_gradient_stays_right_for_an_unstable_plant_with_a_slow_predictor():
    rng = np.random.default_rng(0)
    A = np.array([[1.3, 0.4, 0.0], [-0.4, 1.3, 0.0], [0.0, 0.0, 0.9]])
    F = np.diag([0.995, 0.5, 0.3])
    C = rng.standard_normal((3, 3))
    noise = np.vstack([(A - F) @ np.linalg.inv(C), np.eye(3)])
    model = assemble_realization(A, np.ones((3, 1)), C, np.zeros((3, 1)), noise, np.array([False]), None)
    dataset = preprocess_data([lg.Trajectory(rng.standard_normal(900), rng.standard_normal((900, 3)))]).dataset
    objective = make_objective(dataset, "samples")
    start = objective.evaluate(objective.evaluate(model).model)
    directions = make_directions(start.model, start.sample, objective.has_free_covariance)
    expected = differentiate(objective, directions, 1e-6)[0]
    assert np.linalg.norm(objective.linearize(directions).gradient - expected) < 1e-3 * np.linalg.norm(expected)


def test_box_jenkins_gradient_matches_finite_differences():
    dataset, joint = make_problem(0)
    matrix = joint.matrix.copy()
    matrix[:2, 3], matrix[2, 1:3], matrix[:2, -3:], matrix[2, 4:6] = 0.0, 0.0, 0.0, 0.0
    objective = make_objective(dataset, "samples")
    start = objective.evaluate(objective.evaluate(Realization(matrix, 3, joint.feedthrough, None, plant_order=2)).model)
    directions = make_directions(start.model, start.sample, False)
    expected = differentiate(objective, directions, 1e-5)[0]
    assert np.linalg.norm(objective.linearize(directions).gradient - expected) < 1e-4 * np.linalg.norm(expected)
    fitted = minimize_prediction_error(objective, start, stable=True).model
    assert not (fitted.K[:2].any() or fitted.B[2:].any() or fitted.A[:2, 2:].any() or fitted.A[2:, :2].any())


@pytest.mark.parametrize(("kind", "output_gaps"), [("moments", 0.0), ("samples", 0.0), ("samples", 0.3)])
def test_information_is_the_curvature_at_the_optimum(kind, output_gaps):
    run = lg.collect(make_random_env(states=2, inputs=1, outputs=2, spectral_radius=0.8), 4000)
    model = make_subspace_model(run, order=2)
    run = replace(run, y=np.where(np.random.default_rng(0).random(run.y.shape) < output_gaps, np.nan, run.y))
    objective = make_objective(preprocess_data([run]).dataset, kind)
    fit = minimize_prediction_error(objective, objective.evaluate(model))
    directions = make_directions(fit.model, fit.evaluation.sample, objective.has_free_covariance)
    expected = differentiate(objective, directions, 1e-3)[1]
    np.testing.assert_allclose(objective.linearize(directions).information.diagonal(), expected, rtol=0.2)


def test_status_is_converged_only_at_the_optimum():
    dataset, model = make_problem(1)
    objective = make_objective(dataset, "moments")
    start = objective.evaluate(model)
    far = objective.evaluate(make_directions(start.model, start.sample, False).apply_step(np.full(33, 0.2)))
    assert minimize_prediction_error(objective, far, max_iterations=1).status == Status.ITERATION_LIMIT
    assert minimize_prediction_error(objective, far, target_cost=-1e9).status == Status.ABANDONED
    fit = minimize_prediction_error(objective, far)
    assert fit.status == Status.CONVERGED
    assert minimize_prediction_error(objective, fit.evaluation).cost > fit.cost - 0.5
    assert minimize_prediction_error(objective, far, work_limit=WorkLimit(1)).status == Status.WORK_LIMIT
