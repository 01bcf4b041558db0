import numpy as np
import pytest
from scipy.signal import lfilter

from latentgym.identification.box_jenkins.noise import NoiseModel
from latentgym.identification.box_jenkins.paths import Path
from latentgym.identification.box_jenkins.problem import Solution
from latentgym.identification.box_jenkins.realization import list_taps, realize_noise, realize_output

NOISE = NoiseModel(np.array([[0.5]]), np.array([0.3]), np.ones(1), mean=2.0, variance=0.04)
LEVELS = np.array([1.0, -3.0])
# A path, its numerator in s = q - 1, and the same transfer function in 1 / q, as its numerator and its poles.
CASES = {
    "whole delay": (Path((np.log(0.1),), 0, 2.0), [0.2], [0, 0, 0, 0.2], [0.9]),
    "fractional delay": (Path((np.log(0.1),), 0, 1.25), [0.2], [0, 0, 0.15, 0.05], [0.9]),
    "feedthrough": (Path((np.log(0.1),), 1), [0.2, 0.5], [0.5, -0.3], [0.9]),
    "zero": (Path(tuple(np.log([0.1, 0.7])), 1), [-0.1, 0.3], [0, 0.3, -0.4], [0.8, 0.5]),
    "third order": (Path(tuple(np.log([0.01, 0.17, 0.8])), 0, 1.0), [0.02], [0, 0, 0.02], [0.9, 0.8, 0.5]),
    "static": (Path(()), [1.5], [1.5], []),
}


def realize_paths(paths, numerators, covariance=None):
    plant = dict(enumerate(paths))
    solution = Solution(plant, dict(enumerate(map(np.array, numerators))), *[None] * 7)
    return *realize_output(solution, lambda: covariance, realize_noise(NOISE, 1.0, 1000), LEVELS, 1000), list_taps(
        plant
    )


def compute_impulse_response(model, B, D):
    return np.vstack([D, *(model.C @ np.linalg.matrix_power(model.A, power) @ B for power in range(29))])


def test_a_fractional_delay_has_two_adjacent_taps():
    taps = list_taps({0: Path((-1.0,), 0, 3.0), 2: Path((-1.0,), 0, 5.5)})
    assert (taps.channels.tolist(), taps.lags.tolist()) == ([0, 2, 2], [3, 5, 6])


@pytest.mark.parametrize("name", CASES)
def test_each_path_keeps_its_transfer_function_and_the_operating_point(name):
    cases = [CASES[name], CASES["fractional delay"]]
    model, _, taps = realize_paths([case[0] for case in cases], [case[1] for case in cases])
    responses = np.zeros((2, 30))
    for channel, lag, response in zip(*taps, compute_impulse_response(model, model.B, model.D).T, strict=True):
        responses[channel, lag:] += response[: 30 - lag]
    expected = [lfilter(numerator, np.atleast_1d(np.poly(poles)), np.eye(30)[0]) for *_, numerator, poles in cases]
    np.testing.assert_allclose(responses, expected, atol=1e-9)
    at_rest = model.matrix[:, 0] + np.vstack([model.B, model.D]) @ LEVELS[taps.channels]
    np.testing.assert_allclose(at_rest, [0] * model.order + [NOISE.mean], atol=1e-9)
    assert not model.K[: model.plant_order].any()


def test_the_noise_model_inverts_the_whitening_filter():
    model = realize_noise(NOISE, 1.0, 1000)
    expected = 0.2 * lfilter([1, -0.5], [1, -0.8], np.eye(30)[0])
    np.testing.assert_allclose(compute_impulse_response(model, model.noise[:1], model.root)[:, 0], expected)


def test_a_sparse_output_keeps_its_decay_from_one_measurement_to_the_next():
    assert realize_noise(NOISE, 4.0, 1000).A[0, 0] ** 4 == pytest.approx(0.8)


def test_the_errors_give_the_deviation_of_the_gain():
    """The gain is 0.2 / 0.1, so its relative variance is that of the numerator plus that of the log coefficient."""
    model, estimate_errors, _ = realize_paths([CASES["whole delay"][0]], [[0.2]], np.diag([0.03, 0.0, 0.008]) ** 2)
    errors, changes = estimate_errors(), []
    for column in errors.root.T:
        moved = model._replace(matrix=model.matrix + 1e-5 * (errors.left * column) @ errors.right.T)
        changes.append(((moved.C @ np.linalg.solve(np.eye(2) - moved.A, moved.B)).item() - 2) / 1e-5)
    assert np.linalg.norm(changes) == pytest.approx(2 * np.hypot(0.03, 0.04), rel=1e-4)
