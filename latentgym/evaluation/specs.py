"""The estimators that take part in a comparison, however the user named them."""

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

FLOORS = ("untrained", "raw-history")
UNTRAINED_HISTORY = 10
MAX_FLOOR_WIDTH = 50


@dataclass(frozen=True)
class EstimatorSpec:
    """A labelled recipe for a fresh estimator, which can travel to another process."""

    label: str
    source: Plugin | Estimator
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_learned(self) -> bool:
        return self.label not in FLOORS and not (isinstance(self.source, Kalman) or _needs_system(self.source))

    @property
    def is_fitted(self) -> bool:
        return self.is_learned and any(name.endswith("_") and not name.endswith("__") for name in vars(self.source))

    def fit(
        self, data: Trajectory | list[Trajectory], env: LinearEnv | None, width: int | None = None
    ) -> tuple[Estimator, float]:
        """Return a new fitted estimator and the seconds that it took. It gets its own copy of u and y, never x.

        `env` gives the true system to a plugin that needs it. `width` is the default of the untrained floor.
        """
        runs = [replace(run, u=run.u.copy(), y=run.y.copy(), x=None) for run in as_runs(data)]
        start, settings = time.perf_counter(), self.settings
        if not isinstance(self.source, Plugin):
            estimator = copy.deepcopy(self.source)
        else:
            if self.source.name == "kalman" and env is not None:
                settings = {"initial_mean": env.initial_mean, "initial_cov": env.initial_cov} | settings
            elif self.source.name == "untrained" and width and "hidden" not in settings:
                history = min(max(UNTRAINED_HISTORY, width), max(max(map(len, runs)) // 4, 1))
                settings = {"history": history, "horizon": 1, "hidden": width} | settings
            estimator = self.source.build(None if env is None else env.system, **settings)
        estimator.fit(runs if len(runs) > 1 else runs[0])
        return estimator, time.perf_counter() - start


def describe_error(error: Exception) -> str:
    """The reason that a failed row gives."""
    return str(error) if isinstance(error, ValueError | ImportError) else f"{type(error).__name__}: {error}"


def as_estimator_specs(
    estimators: Any,
    settings: Mapping[str, Any] | None = None,
    floors: tuple[str, ...] = (),
    has_system: bool = True,
) -> list[EstimatorSpec]:
    """From None (all), names, instances, or a dict of labels to either.

    Each of `settings` goes to the named estimators that take it. `floors` are added unless they are listed.
    """
    if estimators is None:
        estimators = [
            name
            for name in get_plugins()
            if name not in ON_REQUEST and (has_system or not _needs_system(find_plugin(name)))
        ]
    elif isinstance(estimators, str | Estimator):
        estimators = [estimators]
    labelled = list(estimators.items() if isinstance(estimators, Mapping) else ((None, each) for each in estimators))
    settings = {name: value for name, value in (settings or {}).items() if value is not None}
    specs: list[EstimatorSpec] = []
    for label, source in labelled:
        if isinstance(source, str):
            plugin = find_plugin(source)
            spec = EstimatorSpec(
                label or source,
                plugin,
                {key: value for key, value in settings.items() if plugin.accepts(key)},
            )
        elif isinstance(source, Estimator):
            spec = EstimatorSpec(label or repr(source), source)
        else:
            raise ValueError(f"An estimator must be a name or an lg.Estimator instance, not {source!r}.")
        if any(spec.label == other.label for other in specs):
            raise ValueError(f"{spec.label} is listed twice; pass a dict to give each its own label.")
        specs.append(spec)
    if "untrained" in floors and all(spec.label != "untrained" for spec in specs):
        network = next((each.source for each in specs if isinstance(each.source, TwoLayerAR)), None)
        sizes = network.settings() if network else settings
        names = {"history", "horizon", "hidden"} & sizes.keys()
        specs.append(
            EstimatorSpec(
                "untrained", find_plugin("untrained"), {name: sizes[name] for name in sorted(names) if sizes[name]}
            )
        )
    if "raw-history" in floors and all(spec.label != "raw-history" for spec in specs):
        specs.append(EstimatorSpec("raw-history", find_plugin("raw-history")))
    if unused := [name for name in settings if all(name not in spec.settings for spec in specs)]:
        raise ValueError(f"None of these estimators takes the setting {unused[0]!r}.")
    if not specs:
        raise ValueError("Name at least one estimator.")
    return specs


def _needs_system(source: Plugin | Estimator) -> bool:
    try:
        return isinstance(source, Plugin) and source.needs_system
    except ValueError:
        return False  # a plugin that cannot be imported gets a row that says so
