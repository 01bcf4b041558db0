"""The sweep runner: envs x lengths x seeds x estimators."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
lazy import joblib
lazy import pandas as pd

from latentgym.core.files import PathLike
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import as_count, as_size
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.registry import get_env_name
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.specs import MAX_BASELINE_WIDTH, EstimatorSpec, as_estimator_specs, describe_error
from latentgym.evaluation.trial import Measure, Trial, as_trial_env, choose_rollout
from latentgym.rollout.collector import DivergedError, StateGetter
lazy from latentgym.evaluation.cache import compute_cache_key, load_or_compute

DEFAULT_STEPS = 10_000
MAX_EPISODES = 1_000_000

type Progress = Callable[[int, int], None]


def sweep(
    envs: Any,
    estimators: Any = None,
    steps: int | Iterable[int] | None = None,
    seeds: int | Iterable[int] = 5,
    measure: Measure | None = None,
    *,
    jobs: int | None = None,
    cache: PathLike | None = None,
    progress: Progress | None = None,
    episodes: int | None = None,
    **rollout: Any,
) -> pd.DataFrame:
    """Fit and score every estimator on every env, training length and seed.

    Args:
        envs: Any env or its name, a list of them, or a dict of labels to them.
        estimators: Names, instances, or a dict of labels to either. The default is that of `lg.compare`.
        steps: The training length, 10,000 by default, or several lengths.
        seeds: The number of seeds, or the seeds themselves.
        measure: A function that takes a `Trial` and returns a function from a fitted estimator to a dict of scores.
            The default gives the scores of `lg.compare`.
        jobs: The number of joblib workers. No result except `fit_seconds` depends on it or on the backend.
        cache: A directory of finished trials, from which an interrupted sweep resumes. Editing an estimator or a
            measure invalidates its entries. Failures are not stored, and a damaged entry is recomputed.
        progress: Called after each trial with the number of finished trials and the total.
        episodes: Train on this many episodes. On latentgym's linear envs they share the `steps`.
        **rollout: Arguments of `lg.collect`. By default an env gets feedback at every length if open loop diverges
            at the longest.

    Returns:
        A row per env, length, seed and estimator, with the columns `env`, `steps`, `seed`, `estimator`, `feedback`,
        `error`, `fit_seconds` and the scores. If an estimator fails, `error` has the reason.

    Raises:
        ValueError: If an env or estimator is unknown, two have the same label, or a count is out of range.

    Examples:
        >>> import latentgym as lg
        >>> runs = lg.sweep("random", "ho-kalman", steps=[500, 1000], seeds=2)
        >>> runs["steps"].tolist()
        [500, 500, 1000, 1000]
    """
    envs = as_labelled_envs(envs, rollout.get("get_state"))
    specs = as_estimator_specs(estimators, has_system=has_true_filters(envs))
    return run_sweep(
        envs,
        specs,
        measure or Accuracy(),
        steps=steps,
        seeds=seeds,
        rollout=rollout,
        jobs=jobs,
        cache=cache,
        progress=progress,
        episodes=episodes,
    )


def as_labelled_envs(envs: Any, get_state: StateGetter | None = None) -> dict[str, gym.Env]:
    """Return envs by label, from an env or its name, a list of them, or a dict of labels to them."""
    if not isinstance(envs, Mapping):
        env_list = list(envs) if isinstance(envs, list | tuple) else [envs]
        envs = {get_env_name(env): env for env in env_list}
        if len(envs) < len(env_list):
            raise ValueError("Two envs have the same name; pass a dict to give each its own label.")
    return {label: as_trial_env(env, get_state) for label, env in envs.items()}


def has_true_filters(envs: Mapping[str, gym.Env]) -> bool:
    """Return whether every env has a true Kalman filter."""
    return all(type(env) is LinearEnv for env in envs.values())


def run_sweep(
    envs: Mapping[str, gym.Env],
    specs: list[EstimatorSpec],
    measure: Measure,
    *,
    steps: int | Iterable[int] | None,
    seeds: int | Iterable[int],
    rollout: Mapping[str, Any],
    jobs: int | None = None,
    cache: PathLike | None = None,
    progress: Progress | None = None,
    episodes: int | None = None,
) -> pd.DataFrame:
    """Return the rows of `sweep`, for envs and estimators that are already labelled."""
    episodes = as_size(episodes, "episodes", MAX_EPISODES)
    if episodes and steps is not None and not has_true_filters(envs):
        raise ValueError("Give steps or episodes, not both: this env decides the length of its episodes.")
    lengths = _as_lengths(steps)
    seeds = _as_seeds(seeds)
    if not (envs and lengths and seeds) or jobs == 0:
        raise ValueError("A sweep needs at least one env, length, seed and job.")

    trials: list[tuple[str, Trial]] = []
    for label, env in envs.items():
        trial_env, trial_rollout = _prepare_env(env, rollout, max(lengths), seeds)
        for length in lengths:
            trials += [(label, Trial(trial_env, length, seed, trial_rollout, episodes)) for seed in seeds]

    # All keys are computed before any trial runs, because a trial may modify a plugin's globals.
    tasks = [_make_task(trial, specs, measure, cache) for _, trial in trials]
    results = joblib.Parallel(n_jobs=jobs, return_as="generator")(tasks)
    rows = []
    for finished_count, (trial_rows, (label, trial)) in enumerate(zip(results, trials, strict=True), start=1):
        rows += [{"env": label, "steps": trial.steps, "seed": trial.seed} | row for row in trial_rows]
        if progress:
            progress(finished_count, len(trials))
    return pd.DataFrame(rows)


def _as_lengths(steps: int | Iterable[int] | None) -> list[int]:
    """Return the validated training lengths."""
    if steps is None:
        return [DEFAULT_STEPS]
    lengths = steps if isinstance(steps, Iterable) else [steps]
    return [as_count(length, "steps") for length in lengths]


def _as_seeds(seeds: int | Iterable[int]) -> Sequence[int]:
    """Return the validated seeds, from their count or from the seeds themselves."""
    if isinstance(seeds, Iterable):
        return [as_count(seed, "seed", minimum=0) for seed in seeds]
    return range(as_count(seeds, "seeds"))


def _prepare_env(
    env: gym.Env, rollout: Mapping[str, Any], max_steps: int, seeds: Sequence[int]
) -> tuple[gym.Env, dict[str, Any]]:
    """Return a reset copy of `env`, and the arguments of `collect` that all of its trials share."""
    env = copy.deepcopy(env)
    env.reset(seed=0)  # so that the cache key does not depend on how the env was used before
    with suppress(NotStabilisableError):  # each trial reports it
        if isinstance(env, LinearEnv):
            _ = env.system.steady_filter  # solved once here, not in every trial
        return env, choose_rollout(env, rollout, max_steps, seeds)
    return env, dict(rollout) | {"feedback": False}


def _make_task(trial: Trial, specs: list[EstimatorSpec], measure: Measure, cache: PathLike | None) -> Any:
    """Return the joblib task that gives the rows of one trial."""
    compute_rows = partial(_run_trial, trial, specs, measure)
    if not cache:
        return joblib.delayed(compute_rows)()
    entry_directory = Path(cache, compute_cache_key(trial, specs, measure))
    return joblib.delayed(load_or_compute)(entry_directory, compute_rows)


@limit_blas_threads
def _run_trial(trial: Trial, specs: list[EstimatorSpec], measure: Measure) -> list[dict[str, Any]]:
    """Return a row of scores for each estimator, or the reason for its failure."""
    trial = replace(trial, env=copy.deepcopy(trial.env))  # workers may be threads
    rows = [{"estimator": spec.label, "feedback": trial.rollout["feedback"], "error": ""} for spec in specs]
    try:
        train = trial.train
        score_estimator = measure(trial)
    except (NotStabilisableError, DivergedError) as error:
        return [row | {"error": str(error)} for row in rows]

    linear_env = trial.env if trial.has_true_filter else None
    baseline_width = None
    for spec, row in zip(specs, rows, strict=True):
        try:
            estimator, fit_seconds = spec.fit(train, linear_env, baseline_width)
            row |= score_estimator(estimator) | {"fit_seconds": fit_seconds}
            if spec.is_learned and not baseline_width:
                baseline_width = min(row.get("state_size", 0), MAX_BASELINE_WIDTH)
        except Exception as error:  # a plugin may raise anything, and must not end the sweep
            row["error"] = describe_error(error)
    return rows
