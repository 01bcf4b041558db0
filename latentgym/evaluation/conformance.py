"""Checks a plugin against the contract."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.random_system import make_random_env
from latentgym.estimators.base import Estimator
from latentgym.loading import load
from latentgym.rollout.collector import collect
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.system import LinearSystem

FLOAT64_TOLERANCE, FLOAT32_TOLERANCE = 1e-8, 1e-4  # relative to the largest value


class ContractError(ValueError):
    """An estimator breaks the plugin contract."""


def check_estimator(estimator: Estimator) -> None:
    """Fit a copy on a small system, and raise `ContractError` at the first rule that it breaks."""
    _require(isinstance(estimator, Estimator), "it must be an instance of an lg.Estimator subclass")
    system = getattr(estimator, "system", None)
    if isinstance(system, LinearSystem):
        env = LinearEnv(replace(system, D=0 * system.D))
    else:
        env = make_random_env(spectral_radius=0.9)
    train, other, test = (
        replace(collect(env, steps, seed, feedback=system is not None), x=None)
        for seed, steps in enumerate((1500, 1500, 80))
    )
    estimator, untouched = copy.deepcopy(estimator), copy.deepcopy(train)
    _require(estimator.fit(train) is estimator, "fit must return self")
    _require(
        np.array_equal(train.u, untouched.u) and np.array_equal(train.y, untouched.y), "fit must not change the data"
    )

    states, predictions = estimator.estimate(test), estimator.predict(test)
    _require(np.ndim(states) == 2 and len(states) == len(test), "estimate must return shape (T, h)")
    _require(np.shape(predictions) == test.y.shape, "predict must return shape (T, m)")
    _require(np.isfinite(states).all() and np.isfinite(predictions).all(), "its results must be finite")
    is_float32 = any(np.array_equal(each, np.float32(each)) for each in (states, predictions))
    is_close = partial(_is_close, tolerance=FLOAT32_TOLERANCE if is_float32 else FLOAT64_TOLERANCE)
    _check_causality(estimator, test, states, predictions, is_close)
    _check_tracker(estimator, test, states, predictions, is_close)

    incomplete = replace(test, y=test.y.copy())
    incomplete.y[20], incomplete.y[40, 0] = np.nan, np.nan
    through_gaps = estimator.estimate(incomplete)
    finite = np.isfinite(through_gaps).all() and np.isfinite(estimator.predict(incomplete)).all()
    _require(finite, "a missing output (NaN) must not make its results NaN")
    _require(
        is_close(through_gaps, Estimator.estimate(estimator, incomplete)), "batch and tracker must agree across gaps"
    )

    if hasattr(estimator, "model_"):
        _require(isinstance(estimator.model_, InnovationModel), "model_ must be an lg.InnovationModel")
    if estimator.saved:
        with tempfile.TemporaryDirectory() as output_directory:
            estimator.save(Path(output_directory, "model.npz"))
            loaded = load(Path(output_directory, "model.npz"))
        _require(
            isinstance(loaded, Estimator) and is_close(loaded.predict(test), predictions),
            "a loaded copy must predict the same",
        )
    estimator.fit([other[:700], other[700:]])
    _require(
        is_close(estimator.fit(train).predict(test), predictions),
        "fit must be repeatable and forget earlier fits",
    )


def _check_causality(
    estimator: Estimator, test: Trajectory, states: Array, predictions: Array, is_close: Callable[[Array, Array], bool]
) -> None:
    changed, cut = copy.deepcopy(test), len(test) // 2
    changed.y[cut:] += 1.0
    changed.u[cut + 1 :] += 1.0
    before = slice(0, cut + 1)
    _require(
        is_close(estimator.predict(changed)[before], predictions[before]),
        "predict row t must not use y[t] or later",
    )
    changed.u[cut] += 1.0
    _require(
        is_close(estimator.estimate(changed)[before], states[before]),
        "estimate row t must use only samples before t",
    )


def _check_tracker(
    estimator: Estimator, test: Trajectory, states: Array, predictions: Array, is_close: Callable[[Array, Array], bool]
) -> None:
    _require(is_close(Estimator.estimate(estimator, test), states), "estimate must agree with the tracker")
    if not (hasattr(estimator, "model_") and estimator.model_.D.any()):
        _require(is_close(Estimator.predict(estimator, test), predictions), "predict must agree with the innovations")
    tracker, other_tracker = estimator.online(), estimator.online()
    _require(tracker is not other_tracker, "online must return independent trackers")
    for rule in (
        "step must equal observe and advance, on independent trackers",
        "reset must restore the start",
    ):
        stepped = []
        for u, y in zip(test.u, test.y, strict=True):
            stepped.append(np.array(tracker.step(u, y)))
            other_tracker.step(-u, 2 * y)
        _require(is_close(np.array(stepped[:-1]), states[1:]), rule)
        tracker.reset()


def _is_close(first: Array, second: Array, tolerance: float = FLOAT64_TOLERANCE) -> bool:
    size = np.abs(second).max(initial=0.0)
    return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=1e-6, atol=tolerance * size)


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise ContractError(f"The estimator breaks the contract: {rule}.")
