import numpy as np
import pytest
from plants import compute_gain, simulate_first_order, simulate_lag

import latentgym as lg
from latentgym.identification import FitOptions
from latentgym.identification.options import Constraints


@pytest.fixture(params=["state-space", "box-jenkins", "arx"])
def method(request):
    return request.param


def simulate_two_inputs(direct=0.0):
    rng = np.random.default_rng(0)
    u = rng.standard_normal((800, 2))
    y = simulate_lag(u[:, 0], 2) - simulate_lag(u[:, 1], 5) + direct * u.sum(axis=1)
    return lg.Trajectory(u, y + 0.05 * rng.standard_normal(800), input_names=["valve", "pump"])


def test_each_method_is_a_registered_estimator(method):
    data = simulate_two_inputs()
    registered = lg.make_estimator(method).fit(data)
    assert registered.candidates_["method"].tolist() == [method]
    np.testing.assert_array_equal(registered.predict(data), lg.LearnedKalman(method=method).fit(data).predict(data))


@pytest.mark.parametrize("order", [1, 2, 4])
def test_each_method_obeys_order(method, order):
    assert lg.LearnedKalman(order, method=method).fit(simulate_two_inputs()).model_.core.order == order


@pytest.mark.parametrize("history", [3, 12])
def test_each_method_obeys_history(method, history):
    assert lg.LearnedKalman(history=history, method=method).fit(simulate_two_inputs()).diagnostics_.history == history


@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_each_method_obeys_intercept_false(method, offset):
    u, y = simulate_first_order(800, noise=0.1)
    model = lg.LearnedKalman(intercept=False, method=method).fit(lg.Trajectory(u, y + offset)).model_
    np.testing.assert_allclose(np.concatenate([model.u_offset, model.y_offset, model.drift]), 0, atol=1e-12)


@pytest.mark.parametrize(("feedthrough", "is_free"), [(False, [0, 0]), (True, [1, 1]), (["pump"], [0, 1])])
def test_each_method_obeys_feedthrough(method, feedthrough, is_free):
    D = lg.LearnedKalman(feedthrough=feedthrough, method=method).fit(simulate_two_inputs(direct=0.5)).model_.D[0]
    np.testing.assert_array_equal(D != 0, is_free)
    np.testing.assert_allclose(D, 0.5 * np.array(is_free), atol=0.08)


@pytest.mark.parametrize("delay", [6, 8])
def test_each_method_obeys_delays_even_against_the_data(method, delay):
    estimator = lg.LearnedKalman(delays=[delay], method=method).fit(lg.Trajectory(*simulate_first_order(800, delay=6)))
    response = estimator.model_.impulse_response(12)[:, 0, 0]
    assert not response[: delay + 1].any()
    if delay == 6:
        assert response[7] == pytest.approx(1, abs=0.01)
    assert np.ravel(estimator.compute_dead_time()).tolist() == [delay, 0]


@pytest.mark.parametrize(("gain_signs", "expected"), [([1, -1], [1, -1]), ([None, 0], [1, 0]), ([1, 1], [1, 0])])
def test_each_method_obeys_gain_signs(method, gain_signs, expected):
    estimator = lg.LearnedKalman(gain_signs=gain_signs, method=method).fit(simulate_two_inputs())
    np.testing.assert_array_equal(np.sign(compute_gain(estimator.model_)[0]), expected)
    assert ("opposite sign" in estimator.summary()) == (gain_signs == [1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delays": [1, 2, 3]}, r"delays has shape \(3,\).* 2 input"),
        ({"delays": [[1], [2]]}, r"delays has shape \(2, 1\)"),
        ({"delays": [[1, 2], [3]]}, "delays must have a row for each"),
        ({"delays": "long"}, "delays must have .* not 'long'"),
        ({"delays": [-1, 0]}, r"delays must be from 0 to .* not \[-1, 0\]"),
        ({"delays": [np.inf, 0]}, "delays must be from 0 to"),
        ({"delays": [900, 0]}, "delays has a dead time of 900 samples.* 800 rows"),
        ({"gain_signs": [2, 1]}, r"gain_signs must be 1, -1, 0 .* not \[2, 1\]"),
        ({"gain_signs": [0.5, 1]}, "gain_signs must be 1, -1, 0"),
        ({"gain_signs": ["+", "-"]}, "gain_signs must have"),
        ({"gain_signs": [1]}, r"gain_signs has shape \(1,\)"),
        ({"method": "box_jenkins"}, "method.*box-jenkins"),
        ({"method": ["arx"]}, "method"),
        ({"method": "arx", "order": 5, "history": 2}, "history of at least 5, not 2"),
    ],
)
def test_a_bad_option_gets_a_clear_error(options, message):
    with pytest.raises(ValueError, match=message):
        lg.LearnedKalman(**options).fit(simulate_two_inputs())


@pytest.mark.parametrize(
    ("delays", "expected"), [(None, [np.nan] * 3), (2, [2, 2, 2]), ([1.5, None, 0], [1.5, np.nan, 0])]
)
def test_one_value_or_one_row_stands_for_all_outputs(delays, expected):
    np.testing.assert_array_equal(FitOptions(delays=delays).get_delays(2, 3), [expected] * 2)


def test_a_given_delay_replaces_a_detected_one_and_a_short_detected_one_is_ignored():
    constraints = Constraints(
        feedthrough=np.zeros(3, dtype=bool),
        gain_signs=np.full((1, 3), np.nan),
        delays=np.array([[1.7, np.nan, np.nan]]),
        detected_delays=np.array([9, 2, 3]),
    )
    assert constraints.whole_delays.tolist() == [[1, 0, 3]]
