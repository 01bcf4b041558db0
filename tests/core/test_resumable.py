import numpy as np
import pytest

from latentgym.core.resumable import Resumable


class Accumulator(Resumable):
    saved_fields = {"totals": "_values"}

    def __init__(self, values):
        self._values = np.array(values)


class Container(Resumable):
    saved_fields = {"accumulator": "_child", "sample_count": "_count"}

    def __init__(self, values, count):
        self._child = Accumulator(values)
        self._count = count


def test_the_state_round_trips_under_the_declared_names():
    expected = {"accumulator": {"totals": np.array([1.0, 2.0])}, "sample_count": 7}
    np.testing.assert_equal(Container([1.0, 2.0], 7).get_running_state(), expected)
    restored = Container([0.0, 0.0], 0)
    restored.set_running_state(expected)
    np.testing.assert_equal(restored.get_running_state(), expected)


def test_a_wrong_shape_raises_with_the_saved_name():
    with pytest.raises(ValueError, match=r"totals has shape \(3,\), not \(2,\)"):
        Accumulator([0.0, 0.0]).set_running_state({"totals": np.zeros(3)})
