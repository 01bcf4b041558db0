"""What a controller needs to follow a model that goes on learning: new designs, a smooth switch, and excitation."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from latentgym.control.design import Design, compute_noise_cost
from latentgym.control.plants import Plants, sample_plants
from latentgym.control.problem import ControlProblem
from latentgym.control.robustness import CheckedDesign, Detuning, check_design, list_detunings, make_detuned_design
from latentgym.control.specification import Specification
from latentgym.core.linalg import compute_covariance_root
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import Array, as_count, as_positive
from latentgym.estimators.adaptive_kalman import AdaptiveKalman
from latentgym.estimators.adaptive_tracker import AdaptiveTracker

# The excitation costs this share of what the noise does, over the root of the model's sample count. That rate
# balances it against the cost of the model's error (Simchowitz and Foster, ICML 2020).
EXCITATION_RATE = 1.0
MIN_EXCITATION_SHARE = 0.01  # so that a change of the plant still shows
MAX_EXCITATION_SHARE = 1.0
BOOST_FACTOR = 2.0  # on that share, for each model in a row whose nominal design fails its check
MAX_BOOST = 64.0
PROBING_SAMPLES = 1000  # after an alarm under a set point, for which the excitation has its largest share
MAX_EXCITATION_BANDWIDTH = 0.1  # rad/sample, under a set point
JUMP_DECAY = 0.1  # per sample


class _Candidate(NamedTuple):
    """A newer model, with the detunings that are still to be tried on it."""

    specification: Specification
    problem: ControlProblem
    plants: list[Plants]
    detunings: list[Detuning]
    adaptation: float | None = None


class ModelFollower:
    """Runs an adaptive tracker beside a controller. It checks at most one design per sample, to bound their time."""

    def __init__(self, tracker: AdaptiveTracker, excitation: float, seed: int | None) -> None:
        tracker.is_in_loop = True
        self.tracker = tracker
        self._excitation = excitation
        self._seed = seed

    def reset(self, is_safe: bool) -> None:
        """`is_safe` tells whether the first design passed its check."""
        self.tracker.reset()
        self._boost = 1.0 if is_safe else MAX_BOOST
        self._rng = np.random.default_rng(self._seed)
        self._latest_model = self.tracker.model
        self._candidate: _Candidate | None = None
        self._root_key: tuple[Design, float] | None = None
        self._slow_noise: Any = 0.0

    def restart(self) -> None:
        """Start a new run with the learned model, and discard the compensation of the last model switch."""
        self.tracker.restart()
        self._jump: Array | None = None

    def advance(self, u: Array, current: Specification) -> tuple[Specification, CheckedDesign] | None:
        """Take the applied inputs. Return the `current` specification on a newer model, once that has a safe design."""
        self.tracker.expects_loads = current.has_setpoint
        self.tracker.advance(u)
        return self._search(current) if self._candidate or self.tracker.model is not self._latest_model else None

    def absorb_jump(self, jump: Array) -> None:
        """Add `jump` to the coming actions, fading."""
        self._jump = jump if self._jump is None else self._jump + jump

    def compute_addition(self, design: Design) -> Array:
        """Return what is added to the next action."""
        share = self._choose_share(design)
        if self._root_key is None or self._root_key[0] is not design or self._root_key[1] != share:
            self._root_key = (design, share)
            self._root = self._excitation * _compute_excitation_root(design, share)
        noise = self._rng.standard_normal(len(self._root))
        if design.load_filter is not None:  # a slow signal costs the same, and tells more of the steady gain
            memory = 1 - min(design.load_filter.adaptation, MAX_EXCITATION_BANDWIDTH)
            noise = self._slow_noise = memory * self._slow_noise + (1 - memory**2) ** 0.5 * noise
        addition: Array = self._root.dot(noise)
        if self._jump is not None:
            addition += self._jump
            self._jump *= 1 - JUMP_DECAY
        return addition

    def _choose_share(self, design: Design) -> float:
        """Return the cost of the excitation, relative to that of the plant's noise."""
        share = self._boost * max(EXCITATION_RATE / self.tracker.sample_count**0.5, MIN_EXCITATION_SHARE)
        count = self.tracker.count_since_alarm
        if count is not None and design.problem.has_setpoint:
            # At a constant set point, nothing else tells a change of the gain from a load.
            share = max(share, PROBING_SAMPLES / max(count, 1))
        return min(share, MAX_EXCITATION_SHARE)

    def to_saved(self) -> dict[str, Any]:
        """Return the arguments of `make_follower` that go on from the current model."""
        estimator = self.tracker.to_estimator().to_saved()
        return {"estimator": estimator, "excitation": self._excitation, "seed": self._seed}

    @limit_blas_threads
    def _search(self, current: Specification) -> tuple[Specification, CheckedDesign] | None:
        """Do one step: pose the problem, choose its adaptation, or check one design."""
        candidate = self._candidate
        try:
            if candidate is None or not candidate.specification.has_same_objective(current):
                self._candidate = self._pose_candidate(current)
                return None
            specification, problem, plants, detunings, adaptation = candidate
            if problem.has_setpoint and adaptation is None:
                self._candidate = candidate._replace(adaptation=specification.resolve_adaptation(problem))
                return None
            checked = check_design(make_detuned_design(problem, adaptation, detunings[0]), plants)
        except np.linalg.LinAlgError, NotStabilisableError:  # a degenerate model must not end a running loop
            self._end_search(is_nominal=False)
            return None
        if checked.is_safe:
            self._end_search(is_nominal=detunings[0].input_scale == 1)
            return specification, checked
        self._candidate = candidate._replace(detunings=detunings[1:])
        if len(detunings) == 1:
            self._end_search(is_nominal=False)
        return None

    def _end_search(self, is_nominal: bool) -> None:
        self._candidate = None
        self._boost = 1.0 if is_nominal else min(self._boost * BOOST_FACTOR, MAX_BOOST)

    def _pose_candidate(self, current: Specification) -> _Candidate:
        self._latest_model = self.tracker.model
        model, uncertainty = self.tracker.estimate_model()
        specification = replace(current, model=model, uncertainty=uncertainty)
        problem = specification.pose_problem()
        return _Candidate(specification, problem, sample_plants(problem, model, uncertainty), list_detunings(problem))


def make_follower(estimator: object, excitation: float | None, seed: int | None) -> ModelFollower | None:
    """Return None for an estimator with a fixed model."""
    if getattr(estimator, "is_adaptive", False):
        excitation = 1.0 if excitation is None else as_positive(excitation, "excitation", zero_ok=True)
        seed = None if seed is None else as_count(seed, "seed", minimum=0)
        return ModelFollower(cast(AdaptiveKalman, estimator).online(), excitation, seed)
    if excitation is not None or seed != 0:
        raise ValueError(
            f"excitation and seed apply to an AdaptiveKalman, not to a {type(estimator).__name__}. For a fixed model, "
            "lg.collect adds excitation to a policy."
        )
    return None


def _compute_excitation_root(design: Design, share: float) -> Array:
    """Return the map (p, p) from white noise that costs the same in each direction, up to the training level."""
    problem = design.problem
    regulator = design.regulator
    hessian = regulator.hessian - (regulator.input_scale - 1) * problem.weights.input
    scale = problem.model.input_std[problem.manipulated]
    budget = share * compute_noise_cost(design) / len(scale)
    scaled = scale[:, None] * hessian * scale + (budget + 1e-300) * np.eye(len(scale))
    return np.asarray(scale[:, None] * compute_covariance_root(budget * np.linalg.inv(scaled)))
