import copy

import numpy as np
import pytest

import latentgym as lg

RUN = lg.Trajectory(u=[1.0, 2.0, 3.0, 4.0], y=[5.0, np.nan, 7.0, 8.0])


class IntegratorTracker(lg.Tracker):
    """Predicts the sum of past inputs, and returns a buffer that it overwrites."""

    def __init__(self, initial_value):
        self.initial_value = initial_value
        self.reset()

    def reset(self):
        self.state = np.array([self.initial_value])
        return self.state if self.initial_value else None

    def observe(self, y):
        return np.nan_to_num(y - self.state)

    def advance(self, u):
        self.state += u
        return self.state


class Integrator(lg.Estimator):
    def __init__(self, initial_value=0.0):
        self.initial_value = initial_value

    def fit(self, data):
        return self

    def online(self):
        return IntegratorTracker(self.initial_value)


@pytest.mark.parametrize("initial_value", [0.0, 10.0])
@pytest.mark.parametrize("method", ["estimate", "predict"])
def test_batch_methods_follow_the_tracker_through_a_gap(method, initial_value):
    run_method = getattr(Integrator(initial_value), method)
    expected = initial_value + np.array([[0.0], [1.0], [3.0], [6.0]])
    np.testing.assert_array_equal(run_method(RUN), expected)
    np.testing.assert_array_equal(run_method([RUN, RUN]), [expected, expected])


def test_a_shallow_copy_of_a_tracker_is_independent():
    tracker = Integrator().online()
    copy.copy(tracker).step(1.0, 0.0)
    assert tracker.state == 0


def test_repr_shows_only_the_settings_that_differ_from_their_defaults():
    assert repr(Integrator()) == "Integrator()"
    assert repr(Integrator(2.0)) == "Integrator(initial_value=2.0)"


def test_saving_requires_the_names_of_the_learned_attributes(tmp_path):
    with pytest.raises(ValueError, match="names no attributes in `saved`"):
        Integrator().save(tmp_path / "model.npz")


@pytest.mark.parametrize(
    ("name", "size_count"),
    [("gru", 2), ("transformer", 2), ("two-layer-ar", 3), ("untrained", 3), ("learned-kalman", 2), ("ho-kalman", 2)],
)
def test_options_after_the_sizes_are_keyword_only(name, size_count):
    estimator_class = type(lg.make_estimator(name))
    sizes = [4] * size_count
    assert list(estimator_class(*sizes).settings().values())[:size_count] == sizes
    with pytest.raises(TypeError, match="positional"):
        estimator_class(*sizes, 4)
