"""One trial of a sweep, and the interface of the measures that score it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.data.trajectory import Trajectory
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.registry import as_env
from latentgym.envs.wrappers import get_plain_linear_env
from latentgym.estimators.base import Estimator
from latentgym.rollout.collector import Collector, DivergedError, StateGetter, collect
from latentgym.rollout.excitation import compute_excitation_scale

type Scorer = Callable[[Estimator], dict[str, Any]]

MAX_STABLE_RADIUS = 1 + 1e-9  # an integrator does not count as unstable


def as_trial_env(env: gym.Env | str, get_state: StateGetter | None = None) -> gym.Env:
    """Return the unwrapped `LinearEnv` if its true filter is the reference, and otherwise an env of another type."""
    env = as_env(env)
    linear_env = get_plain_linear_env(env)
    if get_state is None:
        return linear_env or env
    # The wrapper makes `Trial.has_true_filter` false, so that `get_state` gives the reference.
    return gym.Wrapper(env) if linear_env is env else env


def choose_rollout(env: gym.Env, rollout: Mapping[str, Any], steps: int, seeds: Iterable[int]) -> dict[str, Any]:
    """Return the arguments of `collect` for every trial on `env` of up to `steps` rows.

    Args:
        env: The env of the trials.
        rollout: The user's arguments. `feedback=None` enables feedback if open loop diverges, and "unstable" if the
            plant is unstable. `scale="auto"` raises an excitation that is small relative to the plant's noise.
        steps: The length at which to test for divergence.
        seeds: The seeds with which to test for divergence.
    """
    feedback = rollout.get("feedback")
    if not (feedback is None or isinstance(feedback, bool) or feedback == "unstable"):
        raise ValueError(f'feedback must be True, False, None or "unstable", not {feedback!r}.')
    linear_env = get_plain_linear_env(env)
    arguments = dict(rollout)
    if isinstance(rollout.get("scale"), str) and rollout["scale"] == "auto":
        arguments["scale"] = 1.0 if linear_env is None else compute_excitation_scale(linear_env.system)
    if isinstance(feedback, bool):
        return arguments

    open_loop = arguments | {"feedback": False}
    if linear_env is None or rollout.get("policy"):
        return open_loop
    is_unstable = compute_spectral_radius(linear_env.system.A) > MAX_STABLE_RADIUS
    if is_unstable and (feedback == "unstable" or _has_diverging_run(linear_env, steps, seeds, open_loop)):
        return arguments | {"feedback": True}
    return open_loop


def _has_diverging_run(env: LinearEnv, steps: int, seeds: Iterable[int], rollout: Mapping[str, Any]) -> bool:
    """Return whether a run of `steps` rows diverges for any of the `seeds`."""
    try:
        for seed in seeds:
            collect(env, steps, seed, **rollout)
    except DivergedError:
        return True
    return False


@dataclass
class Trial:
    """One env, training length and seed of a sweep. All estimators of a trial get the same training data.

    Attributes:
        env: An `lg.LinearEnv` if the env has a true filter, and otherwise any Gymnasium env.
        steps: The number of training samples.
        seed: The seed of the training data.
        rollout: The arguments of `lg.collect`.
        episodes: The number of training episodes, or None to collect `steps` samples.

    Examples:
        >>> import latentgym as lg
        >>> def measure_sizes(trial):
        ...     return lambda estimator: {"row_count": len(trial.train)}
        >>> lg.sweep("random", "ho-kalman", 500, 1, measure_sizes)["row_count"].tolist()
        [500]
    """

    env: Any
    steps: int
    seed: int
    rollout: dict[str, Any]
    episodes: int | None = None

    @property
    def has_true_filter(self) -> bool:
        """Whether the env is linear, with a known Kalman filter."""
        return type(self.env) is LinearEnv

    @cached_property
    def train(self) -> Any:
        """The training data: a `Trajectory`, or a list of them if there are several episodes."""
        runs = self._collect_runs(self.seed, self.steps, self.episodes, self.rollout)
        return runs if len(runs) > 1 else runs[0]

    def make_test_seed(self, stream: int) -> int:
        """Derive a seed for test data.

        Args:
            stream: The index of the random stream. Different indices give independent seeds.

        Returns:
            A seed that no training run uses.
        """
        seed_sequence = np.random.SeedSequence([self.seed, stream])
        return int(seed_sequence.generate_state(1, np.uint64)[0])

    def collect_test_runs(self, stream: int, steps: int, **changes: Any) -> list[Trajectory]:
        """Collect new data with white excitation, under feedback if the training data were or if open loop diverges.

        Args:
            stream: The index of the random stream, as for `make_test_seed`.
            steps: The total number of samples.
            **changes: Arguments of `lg.collect` that replace those in `rollout`.

        Returns:
            One run, or several for an env whose episodes end.
        """
        seed = self.make_test_seed(stream)
        rollout = self.rollout | {"excitation": "gaussian"} | changes
        if not rollout["feedback"]:
            rollout = choose_rollout(self.env, rollout | {"feedback": None}, steps, [seed])
        return self._collect_runs(seed, steps, None, rollout)

    def _collect_runs(self, seed: int, steps: int, episodes: int | None, rollout: dict[str, Any]) -> list[Trajectory]:
        """Return `episodes` runs, or as many as give `steps` samples."""
        max_steps = None
        if self.has_true_filter:
            if not episodes:
                return [collect(self.env, steps, seed, **rollout)]
            max_steps = max(steps // episodes, 1)
        collector = Collector(self.env, **rollout)
        return [episode.trajectory for episode in collector.run_episodes(seed, episodes, steps, max_steps)]


class Measure(Protocol):
    """Defines the scores of a sweep."""

    def __call__(self, trial: Trial) -> Scorer:
        """Do the work that all estimators of `trial` share, and return the function that scores one of them."""
        ...
