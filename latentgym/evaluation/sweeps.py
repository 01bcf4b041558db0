"""The one sweep runner: envs x lengths x seeds x estimators."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
lazy import joblib
lazy import pandas as pd

from latentgym.core.files import PathLike, write_atomically
from latentgym.core.riccati import NotStabilisableError
from latentgym.core.runtime import limit_blas_threads
from latentgym.core.validation import as_count, as_size
from latentgym.envs.linear_env import LinearEnv
from latentgym.envs.registry import get_env_name
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.cache import compute_cache_key
from latentgym.evaluation.probes import as_trial_env
from latentgym.evaluation.specs import MAX_FLOOR_WIDTH, EstimatorSpec, as_estimator_specs, describe_error
from latentgym.evaluation.trial import Measure, Trial, choose_rollout
from latentgym.rollout.collector import DivergedError, StateGetter

DEFAULT_STEPS = 10_000
MAX_EPISODES = 1_000_000

type Progress = Callable[[int, int], None]


def as_labelled_envs(envs: Any, get_state: StateGetter | None = None) -> dict[str, gym.Env]:
    """From an env or its name, a list of them, or a dict of labels to them."""
    if not isinstance(envs, Mapping):
        listed = list(envs) if isinstance(envs, list | tuple) else [envs]
        envs = {get_env_name(env): env for env in listed}
        if len(envs) < len(listed):
            raise ValueError("Two envs have the same name; pass a dict to give each its own label.")
    return {label: as_trial_env(env, get_state) for label, env in envs.items()}


def has_true_filters(envs: Mapping[str, gym.Env]) -> bool:
    return all(type(env) is LinearEnv for env in envs.values())


def run_sweep(
    envs: Mapping[str, gym.Env],
    specs: list[EstimatorSpec],
    steps: int | Iterable[int] | None,
    seeds: int | Iterable[int],
    measure: Measure,
    rollout: Mapping[str, Any],
    jobs: int | None = None,
    cache: PathLike | None = None,
    progress: Progress | None = None,
    episodes: int | None = None,
) -> pd.DataFrame:
    episodes = as_size(episodes, "episodes", MAX_EPISODES)
    if episodes and steps is not None and not has_true_filters(envs):
        raise ValueError("Give steps or episodes, not both: this env decides the length of its episodes.")
    lengths = [
        as_count(each, "steps")
        for each in (steps if isinstance(steps, Iterable) else [DEFAULT_STEPS if steps is None else steps])
    ]
    seeds = (
        [as_count(each, "seed", 0) for each in seeds]
        if isinstance(seeds, Iterable)
        else range(as_count(seeds, "seeds"))
    )
    if not (envs and lengths and seeds) or jobs == 0:
        raise ValueError("A sweep needs at least one env, length, seed and job.")
    trials: list[tuple[str, Trial]] = []
    for label, env in envs.items():
        env = copy.deepcopy(env)
        env.reset(seed=0)  # so that the cache key does not depend on how the env was used before
        chosen = dict(rollout) | {"feedback": False}
        with suppress(NotStabilisableError):  # each trial reports it
            _ = isinstance(env, LinearEnv) and env.system.steady_filter  # solved once here, not in every trial
            chosen = choose_rollout(env, rollout, max(lengths), seeds)
        trials += [(label, Trial(env, length, seed, chosen, episodes)) for length in lengths for seed in seeds]

    tasks = (
        joblib.delayed(_run_cached)(
            trial, specs, measure, cache and Path(cache, compute_cache_key(trial, specs, measure))
        )
        for _, trial in trials
    )
    rows = []
    results = joblib.Parallel(n_jobs=jobs, return_as="generator")(tasks)
    for done, (scores, (label, trial)) in enumerate(zip(results, trials, strict=True), start=1):
        rows += [{"env": label, "steps": trial.steps, "seed": trial.seed} | row for row in scores]
        if progress:
            progress(done, len(trials))
    return pd.DataFrame(rows)


def _run_cached(trial: Trial, specs: list[EstimatorSpec], measure: Measure, path: Path | None) -> list[dict[str, Any]]:
    if path and path.is_file():
        return list(joblib.load(path))
    rows = _run_trial(replace(trial, env=copy.deepcopy(trial.env)), specs, measure)  # workers may be threads
    if path and not any(row["error"] for row in rows):  # a failure may have a passing cause
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary:
            joblib.dump(rows, temporary)
    return rows


@limit_blas_threads
def _run_trial(trial: Trial, specs: list[EstimatorSpec], measure: Measure) -> list[dict[str, Any]]:
    shared = {"feedback": trial.rollout["feedback"], "error": ""}
    try:
        train, score = trial.train, measure(trial)
    except (NotStabilisableError, DivergedError) as error:
        return [{"estimator": spec.label} | shared | {"error": str(error)} for spec in specs]
    rows, width = [], None
    for spec in specs:
        row: dict[str, Any] = {"estimator": spec.label} | shared
        try:
            estimator, seconds = spec.fit(train, trial.env if trial.has_true_filter else None, width)
            row |= score(estimator) | {"fit_seconds": seconds}
            width = width or min(row.get("state_size", 0), MAX_FLOOR_WIDTH) * spec.is_learned
        except Exception as error:  # a plugin may raise anything, and must not end the sweep
            row["error"] = describe_error(error)
        rows.append(row)
    return rows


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
    """Fit and score every estimator on every env, length and seed: one tidy row each.

    Args:
        envs: any env or its name, a list of them, or a dict of labels to them.
        estimators: names, instances, or a dict of labels to either; all by default.
        steps: the training length, 10,000 by default, or several; or else give `episodes`.
        seeds: how many, or which.
        measure: takes a `Trial` and returns a function from a fitted estimator to a dict of scores;
            by default those of `lg.compare`.
        jobs: joblib workers. The numbers, but for `fit_seconds`, do not depend on it or on the backend.
        cache: a directory of finished results, from which an interrupted sweep resumes. Editing an estimator
            or a measure invalidates them, and failures are not kept.
        progress: called with the numbers of finished and of all trials.
        rollout: arguments of `lg.collect`. By default an env gets feedback at every length if open loop
            diverges at the longest.

    An estimator that fails has the reason in its row's `error`.
    """
    envs = as_labelled_envs(envs, rollout.get("get_state"))
    specs = as_estimator_specs(estimators, has_system=has_true_filters(envs))
    return run_sweep(envs, specs, steps, seeds, measure or Accuracy(), rollout, jobs, cache, progress, episodes)
