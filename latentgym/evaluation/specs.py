"""The estimators of a comparison, in one form however the user specified them."""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.envs.linear_env import LinearEnv
from latentgym.estimators.base import Estimator
from latentgym.estimators.kalman import Kalman
from latentgym.estimators.registry import ON_REQUEST, Plugin, find_plugin, get_plugins
from latentgym.estimators.two_layer.estimator import TwoLayerAR

BASELINES = ("untrained", "raw-history")
UNTRAINED_HISTORY = 10
MAX_BASELINE_WIDTH = 50


@dataclass(frozen=True)
class EstimatorSpec:
    """A picklable description of how to build an estimator.

    Attributes:
        label: The name of its row in a table.
        source: A plugin to build, or an instance to copy.
        settings: The constructor arguments for a plugin.
    """

    label: str
    source: Plugin | Estimator
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_learned(self) -> bool:
        """Whether the estimator is neither a baseline nor built from the true system."""
        return not (self.label in BASELINES or isinstance(self.source, Kalman) or _needs_system(self.source))

    @property
    def is_fitted(self) -> bool:
        """Whether the source is a learned estimator that already has fitted attributes."""
        return self.is_learned and any(name.endswith("_") and not name.endswith("__") for name in vars(self.source))

    def fit(
        self, data: Trajectory | list[Trajectory], env: LinearEnv | None, width: int | None = None
    ) -> tuple[Estimator, float]:
        """Return a new fitted estimator, and the seconds that building and fitting it took.

        Args:
            data: The training data. The estimator gets its own copy of u and y, and never x.
            env: Gives the true system to a plugin that needs it.
            width: The default number of hidden units of the untrained baseline.
        """
        runs = [copy_without_state(run) for run in as_runs(data)]
        start_time = time.perf_counter()
        estimator = self._build_estimator(env, width, max(map(len, runs)))
        estimator.fit(runs if len(runs) > 1 else runs[0])
        return estimator, time.perf_counter() - start_time

    def _build_estimator(self, env: LinearEnv | None, width: int | None, run_length: int) -> Estimator:
        """Return a new estimator for runs of up to `run_length` samples."""
        if not isinstance(self.source, Plugin):
            return copy.deepcopy(self.source)
        defaults: dict[str, Any] = {}
        if self.source.name == "kalman" and env is not None:
            defaults = {"initial_mean": env.initial_mean, "initial_cov": env.initial_cov}
        elif self.source.name == "untrained" and width and "hidden" not in self.settings:
            max_history = max(run_length // 4, 1)
            history = min(max(UNTRAINED_HISTORY, width), max_history)
            defaults = {"history": history, "horizon": 1, "hidden": width}
        system = None if env is None else env.system
        return self.source.build(system, **defaults | self.settings)


def copy_without_state(run: Trajectory) -> Trajectory:
    """Return a copy of `run` for a user's code, which may modify u and y and must not read x."""
    return replace(run, u=run.u.copy(), y=run.y.copy(), x=None)


def describe_error(error: Exception) -> str:
    """Return the text of a failed row's `error` column."""
    return str(error) if isinstance(error, ValueError | ImportError) else f"{type(error).__name__}: {error}"


def as_estimator_specs(
    estimators: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    baselines: tuple[str, ...] = (),
    has_system: bool = True,
) -> list[EstimatorSpec]:
    """Return a spec for each estimator and baseline.

    Args:
        estimators: Names, instances, a dict of labels to either, or None for the default estimators.
        settings: Constructor arguments. Each goes to the named estimators that take it.
        baselines: The names of the baselines to add, unless `estimators` lists them.
        has_system: Whether the default estimators include those that need the true system.
    """
    settings = {name: value for name, value in (settings or {}).items() if value is not None}
    specs: dict[str, EstimatorSpec] = {}
    for label, source in _list_sources(estimators, has_system):
        spec = _make_spec(label, source, settings)
        if spec.label in specs:
            raise ValueError(f"{spec.label} is listed twice; pass a dict to give each its own label.")
        specs[spec.label] = spec
    for name in baselines:
        if name not in specs:
            sizes = _get_network_sizes(list(specs.values()), settings) if name == "untrained" else {}
            specs[name] = EstimatorSpec(name, find_plugin(name), sizes)

    for name in settings:
        if all(name not in spec.settings for spec in specs.values()):
            raise ValueError(f"None of these estimators takes the setting {name!r}.")
    if not specs:
        raise ValueError("Name at least one estimator.")
    return list(specs.values())


def _list_sources(estimators: Any, has_system: bool) -> list[tuple[str | None, Any]]:
    """Return each estimator's label, or None if it has none, with its name or instance."""
    if isinstance(estimators, Mapping):
        return list(estimators.items())
    if estimators is None:
        names = [name for name in get_plugins() if name not in ON_REQUEST]
        estimators = [name for name in names if has_system or not _needs_system(find_plugin(name))]
    elif isinstance(estimators, str | Estimator):
        estimators = [estimators]
    return [(None, source) for source in estimators]


def _make_spec(label: str | None, source: Any, settings: Mapping[str, Any]) -> EstimatorSpec:
    """Return the spec of an instance, or of a name with those `settings` that its plugin takes."""
    if isinstance(source, Estimator):
        return EstimatorSpec(label or repr(source), source)
    if not isinstance(source, str):
        raise ValueError(f"An estimator must be a name or an lg.Estimator instance, not {source!r}.")
    plugin = find_plugin(source)
    accepted_settings = {name: value for name, value in settings.items() if plugin.accepts(name)}
    return EstimatorSpec(label or source, plugin, accepted_settings)


def _get_network_sizes(specs: list[EstimatorSpec], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sizes of the first `TwoLayerAR` instance in `specs`, or else those in `settings`."""
    network = next((spec.source for spec in specs if isinstance(spec.source, TwoLayerAR)), None)
    sizes = network.settings() if network else settings
    return {name: sizes[name] for name in ("hidden", "history", "horizon") if sizes.get(name)}


def _needs_system(source: Plugin | Estimator) -> bool:
    """Return whether `source` is a plugin that is built from the true system."""
    try:
        return isinstance(source, Plugin) and source.needs_system
    except ValueError:
        return False  # a plugin that cannot be imported gets a row with that error
