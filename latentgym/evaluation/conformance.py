"""Checks a plugin against the estimator contract."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.random_system import make_random_env
from latentgym.estimators.base import Estimator, get_parameters
from latentgym.loading import load
from latentgym.nonlinear.model import NonlinearModel
from latentgym.rollout.collector import collect
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.system import LinearSystem

# Both tolerances are relative to the largest expected value.
FLOAT64_TOLERANCE = 1e-8
FLOAT32_TOLERANCE = 1e-4
TRAINING_STEPS = 1500
TEST_STEPS = 80


class ContractError(ValueError):
    """An estimator breaks the plugin contract."""


def check_estimator(estimator: Estimator) -> None:
    """Fit a copy of an estimator on a small system, and check it against the plugin contract.

    The checks cover shapes, causality, agreement with the tracker, missing outputs, saving and refitting.

    Args:
        estimator: An instance of an `lg.Estimator` subclass. It is not modified.

    Raises:
        ContractError: At the first rule that the estimator breaks.

    Examples:
        >>> import latentgym as lg
        >>> lg.check_estimator(lg.HoKalman())
    """
    _require(isinstance(estimator, Estimator), "it must be an instance of an lg.Estimator subclass")
    for name, parameter in get_parameters(type(estimator)).items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        _require(not is_variadic, f"the constructor must name each of its arguments, and not collect them in {name!r}")
        _require(hasattr(estimator, name), f"the constructor must store its argument {name!r} under that name")
    train, other_train, test = _collect_runs(estimator)
    estimator = copy.deepcopy(estimator)
    _check_fit(estimator, train)

    checker = _FittedEstimatorChecker(estimator, test)
    checker.check_causality()
    checker.check_tracker()
    checker.check_missing_outputs()
    if hasattr(estimator, "model_"):
        is_model = isinstance(estimator.model_, InnovationModel | NonlinearModel)
        _require(is_model, "model_ must be an lg.InnovationModel")
    if estimator.saved:
        checker.check_saving()
    checker.check_refit(train, other_train)


def _collect_runs(estimator: Estimator) -> list[Trajectory]:
    """Return two training runs and a test run, from the estimator's own system if it has one."""
    system = getattr(estimator, "system", None)
    if isinstance(system, LinearSystem):
        env = LinearEnv(replace(system, D=np.zeros_like(system.D)))
    else:
        env = make_random_env(spectral_radius=0.9)
    lengths = (TRAINING_STEPS, TRAINING_STEPS, TEST_STEPS)
    runs = [collect(env, steps, seed, feedback=system is not None) for seed, steps in enumerate(lengths)]
    return [replace(run, x=None) for run in runs]


def _check_fit(estimator: Estimator, train: Trajectory) -> None:
    """Fit `estimator`, and check that `fit` returns it and does not modify `train`."""
    original = copy.deepcopy(train)
    _require(estimator.fit(train) is estimator, "fit must return self")
    is_unchanged = np.array_equal(train.u, original.u) and np.array_equal(train.y, original.y)
    _require(is_unchanged, "fit must not change the data")


class _FittedEstimatorChecker:
    """Compares a fitted estimator's results on one test run with those that it gives in other ways."""

    def __init__(self, estimator: Estimator, test: Trajectory) -> None:
        states = estimator.estimate(test)
        predictions = estimator.predict(test)
        _require(np.ndim(states) == 2 and len(states) == len(test), "estimate must return shape (T, h)")
        _require(np.shape(predictions) == test.y.shape, "predict must return shape (T, m)")
        _require(np.isfinite(states).all() and np.isfinite(predictions).all(), "its results must be finite")
        is_float32 = any(np.array_equal(result, np.float32(result)) for result in (states, predictions))
        self._tolerance = FLOAT32_TOLERANCE if is_float32 else FLOAT64_TOLERANCE
        self._estimator = estimator
        self._test = test
        self._states = states
        self._predictions = predictions

    def check_causality(self) -> None:
        """Check that changing later samples does not change earlier results."""
        t = len(self._test) // 2
        rows = slice(0, t + 1)
        changed = copy.deepcopy(self._test)
        changed.y[t:] += 1.0
        changed.u[t + 1 :] += 1.0  # a prediction may use u[t], through D
        predictions = self._estimator.predict(changed)
        self._require_close(predictions[rows], self._predictions[rows], "predict row t must not use y[t] or later")
        changed.u[t] += 1.0
        states = self._estimator.estimate(changed)
        self._require_close(states[rows], self._states[rows], "estimate row t must use only samples before t")

    def check_tracker(self) -> None:
        """Check that trackers are independent, and agree with the batch methods."""
        estimator = self._estimator
        # The base class's `estimate` and `predict` run the tracker.
        tracker_states = Estimator.estimate(estimator, self._test)
        self._require_close(tracker_states, self._states, "estimate must agree with the tracker")
        has_feedthrough = hasattr(estimator, "model_") and estimator.model_.has_feedthrough
        if not has_feedthrough:
            tracker_predictions = Estimator.predict(estimator, self._test)
            self._require_close(tracker_predictions, self._predictions, "predict must agree with the innovations")

        tracker = estimator.online()
        other_tracker = estimator.online()
        _require(tracker is not other_tracker, "online must return independent trackers")
        for rule in ("step must equal observe and advance, on independent trackers", "reset must restore the start"):
            next_states = []
            for u, y in zip(self._test.u, self._test.y, strict=True):
                next_states.append(np.array(tracker.step(u, y)))
                other_tracker.step(-u, 2 * y)
            self._require_close(np.array(next_states[:-1]), self._states[1:], rule)
            tracker.reset()

    def check_missing_outputs(self) -> None:
        """Check the results on a run in which one sample and one single output are missing."""
        incomplete = replace(self._test, y=self._test.y.copy())
        incomplete.y[20] = np.nan
        incomplete.y[40, 0] = np.nan
        states = self._estimator.estimate(incomplete)
        is_finite = np.isfinite(states).all() and np.isfinite(self._estimator.predict(incomplete)).all()
        _require(is_finite, "a missing output (NaN) must not make its results NaN")
        tracker_states = Estimator.estimate(self._estimator, incomplete)
        self._require_close(states, tracker_states, "batch and tracker must agree across gaps")

    def check_saving(self) -> None:
        """Check that a saved and loaded copy gives the same predictions."""
        with tempfile.TemporaryDirectory() as output_directory:
            path = Path(output_directory, "model.npz")
            self._estimator.save(path)
            loaded = load(path)
        is_equal = isinstance(loaded, Estimator) and self._is_close(loaded.predict(self._test), self._predictions)
        _require(is_equal, "a loaded copy must predict the same")

    def check_refit(self, train: Trajectory, other_train: Trajectory) -> None:
        """Check that fitting on a list of other runs, and then on `train` again, restores the predictions."""
        self._estimator.fit([other_train[:700], other_train[700:]])
        predictions = self._estimator.fit(train).predict(self._test)
        self._require_close(predictions, self._predictions, "fit must be repeatable and forget earlier fits")

    def _is_close(self, actual: Array, expected: Array) -> bool:
        """Return whether the arrays have the same shape, and agree to the estimator's precision."""
        tolerance = self._tolerance * np.abs(expected).max(initial=0.0)
        return np.shape(actual) == np.shape(expected) and np.allclose(actual, expected, rtol=1e-6, atol=tolerance)

    def _require_close(self, actual: Array, expected: Array, rule: str) -> None:
        """Raise `ContractError` for `rule` unless `actual` agrees with `expected`."""
        _require(self._is_close(actual, expected), rule)


def _require(condition: object, rule: str) -> None:
    """Raise `ContractError` for `rule` unless `condition` is true."""
    if not condition:
        raise ContractError(f"The estimator breaks the contract: {rule}.")
