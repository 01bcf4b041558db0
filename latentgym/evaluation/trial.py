"""One cell of a sweep, and the shape of what scores it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.data.trajectory import Trajectory
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.wrappers import get_plain_linear_env
from latentgym.estimators.base import Estimator
from latentgym.rollout.collector import Collector, DivergedError, collect
from latentgym.rollout.excitation import compute_excitation_scale

type Scorer = Callable[[Estimator], dict[str, Any]]


def choose_rollout(env: gym.Env, rollout: Mapping[str, Any], steps: int, seeds: Iterable[int]) -> dict[str, Any]:
    """Return the arguments of `collect` that serve every trial on `env` of up to `steps` rows.

    `feedback` None means where open loop diverges, and "unstable" also wherever the plant is unstable.
    `scale` "auto" raises the excitation where it is small beside the plant's noise.
    """
    core, chosen, feedback = get_plain_linear_env(env), dict(rollout), rollout.get("feedback")
    if not (feedback is None or isinstance(feedback, bool) or feedback == "unstable"):
        raise ValueError(f'feedback must be True, False, None or "unstable", not {feedback!r}.')
    if isinstance(rollout.get("scale"), str) and rollout["scale"] == "auto":
        chosen["scale"] = 1.0 if core is None else compute_excitation_scale(core.system)
    if isinstance(feedback, bool):
        return chosen
    chosen["feedback"] = False
    if core is not None and compute_spectral_radius(core.system.A) > 1 + 1e-9 and not rollout.get("policy"):
        try:
            for seed in seeds if feedback is None else ():
                collect(core, steps, seed, **chosen)
            chosen["feedback"] = feedback is not None
        except DivergedError:
            chosen["feedback"] = True
    return chosen


@dataclass
class Trial:
    """One env, length and seed: the training data that every estimator gets."""

    env: Any  # an `lg.LinearEnv` if it has a true filter, and otherwise any Gymnasium env
    steps: int
    seed: int
    rollout: dict[str, Any]  # the arguments of `collect`
    episodes: int | None = None  # in place of `steps`

    @property
    def has_true_filter(self) -> bool:
        return type(self.env) is LinearEnv

    @cached_property
    def train(self) -> Any:
        """A Trajectory; a list of them for an env whose episodes end."""
        runs = self._collect_runs(self.seed, self.steps, self.episodes, self.rollout)
        return runs if len(runs) > 1 else runs[0]

    def make_test_seed(self, stream: int) -> int:
        """Return a seed that no training run uses."""
        return int(np.random.SeedSequence([self.seed, stream]).generate_state(1, np.uint64)[0])

    def collect_test_runs(self, stream: int, steps: int, **changes: Any) -> list[Trajectory]:
        """Return new data with white excitation, under feedback if the training data were, or if they need it."""
        rollout, seed = self.rollout | {"excitation": "gaussian"} | changes, self.make_test_seed(stream)
        if not rollout["feedback"]:
            rollout = choose_rollout(self.env, rollout | {"feedback": None}, steps, [seed])
        return self._collect_runs(seed, steps, None, rollout)

    def _collect_runs(self, seed: int, steps: int, episodes: int | None, rollout: dict[str, Any]) -> list[Trajectory]:
        if self.has_true_filter and not episodes:
            return [collect(self.env, steps, seed, **rollout)]
        max_steps = max(steps // episodes, 1) if episodes and self.has_true_filter else None
        return [
            each.trajectory for each in Collector(self.env, **rollout).run_episodes(seed, episodes, steps, max_steps)
        ]


class Measure(Protocol):
    """Does the work that all estimators of a trial share, and returns what scores one of them."""

    def __call__(self, trial: Trial) -> Scorer: ...
