import numpy as np
import pytest
from plants import compute_efficient_excess, compute_excess, simulate_closed_loop, simulate_first_order
from scipy.signal import lfilter

import latentgym as lg


def fit_state_space(data, **options):
    return lg.LearnedKalman(method="state-space", **options).fit(data)


def test_it_is_efficient_on_a_random_system(system, train, fresh):
    estimator = fit_state_space(train)
    assert estimator.model_.order == len(system.A)
    assert compute_excess(estimator, system, fresh) < 2.5 * compute_efficient_excess(system, len(train))


def test_refinement_exceeds_the_likelihood_of_the_subspace_start(system, train):
    start, refined = (fit_state_space(train, order=len(system.A), polish=polish).model_ for polish in (False, True))
    assert refined.compute_log_likelihood(train) > start.compute_log_likelihood(train)


def test_noise_free_data_give_the_exact_plant():
    u, poles = np.random.default_rng(0).standard_normal(500), [0.9, 0.5 + 0.4j, 0.5 - 0.4j]
    model = fit_state_space(lg.Trajectory(u, lfilter([0, 1, 0.5], np.poly(poles), u))).model_
    np.testing.assert_allclose(np.sort_complex(model.poles), np.sort_complex(poles), atol=1e-5)


@pytest.mark.parametrize("gap_share", [0.05, 0.5])
def test_missing_outputs_do_not_bias_the_plant(gap_share):
    u, y = simulate_first_order(noise=0.1)
    y[np.random.default_rng(1).random(len(y)) < gap_share] = np.nan
    response = fit_state_space(lg.Trajectory(u, y)).model_.impulse_response(10)[1:, 0, 0]
    np.testing.assert_allclose(response, 0.5 ** np.arange(9), atol=0.015)


def test_an_unstable_plant_under_feedback_keeps_its_pole():
    assert fit_state_space(simulate_closed_loop()).model_.poles == pytest.approx([1.2], abs=0.08)
