"""What a controller needs to follow a model that goes on learning: new designs, a smooth switch, and excitation."""

from typing import Any, cast

import numpy as np

from latentgym.control.design import ControlProblem, Design, pose_problem
from latentgym.control.robustness import INPUT_SCALES, CheckedDesign, Plants, check_design, sample_plants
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
JUMP_DECAY = 0.1  # per sample


class ModelFollower:
    """Runs an adaptive tracker beside a controller. It checks at most one design per sample, to bound their time."""

    def __init__(
        self, tracker: AdaptiveTracker, adaptation: float, from_zero: bool, excitation: float, seed: int | None
    ) -> None:
        self.tracker, self._adaptation, self._from_zero = tracker, adaptation, from_zero
        self._excitation, self._seed, tracker.is_in_loop = excitation, seed, True

    def reset(self, is_safe: bool) -> None:
        """`is_safe` tells whether the first design passed its check."""
        self.tracker.reset()
        self._boost = 1.0 if is_safe else MAX_BOOST
        self._rng, self._latest_model = np.random.default_rng(self._seed), self.tracker.model
        self._candidate: tuple[ControlProblem, list[Plants]] | None = None
        self._scale_index = 0
        self._root_key: tuple[Design, int, float] | None = None

    def restart(self) -> None:
        self.tracker.restart()
        self._jump: Array | None = None

    def advance(self, u: Array, problem: ControlProblem) -> tuple[ControlProblem, CheckedDesign] | None:
        """Take the applied inputs. Return `problem` on a newer model, once that has a safe design."""
        self.tracker.advance(u)
        return self._search(problem) if self._candidate or self.tracker.model is not self._latest_model else None

    def absorb_jump(self, jump: Array, decay: float | None) -> None:
        """Add `jump` to the coming actions, less `decay` of it at each sample."""
        self._jump, self._jump_decay = jump if self._jump is None else self._jump + jump, decay or JUMP_DECAY

    def compute_addition(self, problem: ControlProblem, design: Design) -> Array:
        """Return what is added to the next action."""
        key = design, self.tracker.sample_count, self._boost
        if self._root_key is None or self._root_key[0] is not design or self._root_key[1:] != key[1:]:
            share = min(self._boost * max(EXCITATION_RATE / key[1] ** 0.5, MIN_EXCITATION_SHARE), MAX_EXCITATION_SHARE)
            self._root_key, self._root = key, self._excitation * _compute_excitation_root(problem, design, share)
        addition: Array = self._root.dot(self._rng.standard_normal(len(self._root)))
        if self._jump is not None:
            addition += self._jump
            self._jump *= 1 - self._jump_decay
        return addition

    def to_saved(self) -> dict[str, Any]:
        """Return the arguments of `make_follower` that go on from the current model."""
        settings = {"adaptation": self._adaptation, "from_zero": self._from_zero, "excitation": self._excitation}
        return settings | {"estimator": self.tracker.to_estimator().to_saved(), "seed": self._seed}

    @limit_blas_threads
    def _search(self, current: ControlProblem) -> tuple[ControlProblem, CheckedDesign] | None:
        try:
            if self._candidate is None or self._candidate[0].has_setpoint != current.has_setpoint:
                self._latest_model, self._scale_index = self.tracker.model, 0
                self._candidate = self._pose_candidate(current)
                return None
            (problem, plants), self._scale_index = self._candidate, self._scale_index + 1
            checked = check_design(problem, plants, INPUT_SCALES[self._scale_index - 1], self._adaptation)
        except np.linalg.LinAlgError, NotStabilisableError:  # a degenerate model must not end a running loop
            checked = None
        if checked is None or checked.is_safe or self._scale_index == len(INPUT_SCALES):
            is_nominal = checked is not None and checked.design.input_scale == 1
            self._candidate, self._boost = None, 1.0 if is_nominal else min(self._boost * BOOST_FACTOR, MAX_BOOST)
        return (problem, checked) if checked and checked.is_safe else None

    def _pose_candidate(self, current: ControlProblem) -> tuple[ControlProblem, list[Plants]]:
        weights = current.output_weight, current.input_weight, current.rate_weight
        problem = pose_problem(
            self.tracker.minimal_model, current.manipulated, *weights, current.has_setpoint, self._from_zero
        )
        return problem, sample_plants(problem, *self.tracker.estimate_model())


def make_follower(
    estimator: object, adaptation: float, from_zero: bool, excitation: float | None, seed: int | None
) -> ModelFollower | None:
    """Return None for an estimator with a fixed model."""
    if getattr(estimator, "is_adaptive", False):
        excitation = 1.0 if excitation is None else as_positive(excitation, "excitation", zero_ok=True)
        seed = None if seed is None else as_count(seed, "seed", minimum=0)
        return ModelFollower(cast(AdaptiveKalman, estimator).online(), adaptation, from_zero, excitation, seed)
    if excitation is not None or seed != 0:
        raise ValueError(
            f"excitation and seed apply to an AdaptiveKalman, not to a {type(estimator).__name__}. For a fixed model, "
            "lg.collect adds excitation to a policy."
        )
    return None


def _compute_excitation_root(problem: ControlProblem, design: Design, share: float) -> Array:
    """Return the map (p, p) from white noise that costs the same in each direction, up to the training level."""
    hessian = design.hessian - (design.input_scale - 1) * problem.input_weight
    scale = problem.model.input_std[problem.manipulated]
    budget = share * design.noise_cost / len(scale)
    scaled = scale[:, None] * hessian * scale + (budget + 1e-300) * np.eye(len(scale))
    return np.asarray(scale[:, None] * compute_covariance_root(budget * np.linalg.inv(scaled)))
