import numpy as np
import pytest

from latentgym.control.ramps import RampDetector


def compute_slopes(setpoints):
    detector, slopes = RampDetector(), []
    for setpoint in setpoints:
        slopes.append(detector.take_setpoint(np.array([setpoint])).item())
        detector.advance()
    return slopes


def test_a_ramp_has_its_slope_until_it_ends():
    assert compute_slopes([0, -2, -4, -6, -8, -8]) == pytest.approx([0, 0, 0, -2, -2, 0])


def test_a_step_has_no_slope():
    assert not any(compute_slopes([0, 0, 5, 5, 5, 5]))
