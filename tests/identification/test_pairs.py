import numpy as np
import pytest
from plants import compute_gain
from tapped_plants import U_OFFSET, make_data, simulate_paths

import latentgym as lg

DELAYS = [[35, 1], [15, 30]]


@pytest.fixture(params=["state-space", "box-jenkins", "arx"])
def method(request):
    return request.param


def compute_true_response(name):
    impulses = [U_OFFSET + np.outer(np.arange(60) == 0, unit) for unit in np.eye(2)]
    return np.stack([simulate_paths(name, u) - simulate_paths(name, 0 * u + U_OFFSET) for u in impulses], axis=2)


def test_each_pair_gets_its_given_dead_time(method):
    estimator = lg.LearnedKalman(method=method, delays=DELAYS).fit(make_data("pairs", 1500))
    response = estimator.model_.impulse_response(60)
    np.testing.assert_array_equal((response != 0).argmax(axis=0) - 1, DELAYS)
    np.testing.assert_allclose(response, compute_true_response("pairs"), atol=0.02)


def test_a_path_with_sign_zero_is_absent_and_the_others_keep_their_inputs(method):
    data = make_data("missing path", 1500)
    model = lg.LearnedKalman(method=method, gain_signs=[[1, 0], [None, 1]]).fit(data).model_
    assert not model.impulse_response(60)[:, 0, 1].any()
    np.testing.assert_allclose(model.impulse_response(60), compute_true_response("missing path"), atol=0.02)


def test_a_wrong_sign_removes_only_its_own_path(method):
    estimator = lg.LearnedKalman(method=method, delays=DELAYS, gain_signs=[[1, 1], [1, 1]]).fit(
        make_data("pairs", 1500)
    )
    assert np.sign(compute_gain(estimator.model_)).tolist() == [[1, 0], [1, 1]]
    (note,) = (note for note in estimator.notes_ if "opposite sign" in note)
    assert f"{estimator.model_.input_names[1]!r} to {estimator.model_.output_names[0]!r}" in note


def test_an_output_may_have_no_path_at_all(method):
    model = lg.LearnedKalman(method=method, gain_signs=[[0, 0], [1, 1]]).fit(make_data("missing path", 600)).model_
    assert np.sign(compute_gain(model)).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("method", ["state-space", "arx"])
def test_a_given_order_is_divided_among_the_outputs(method):
    data = make_data("pairs", 600)
    core = lg.LearnedKalman(5, method=method, delays=DELAYS).fit(data).model_.core
    assert np.count_nonzero(core.C, axis=1).tolist() == [3, 2]
    with pytest.raises(ValueError, match="order=1 is too low"):
        lg.LearnedKalman(1, method=method, delays=DELAYS).fit(data)
