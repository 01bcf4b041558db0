"""Reports what the data leave undecided between feedthrough and same-sample feedback."""

from dataclasses import replace
from functools import partial

import numpy as np

from latentgym.data.trajectory import Trajectory
from latentgym.identification import STATE_SPACE, FitOptions, PreparedData, identify
from latentgym.statespace.holdout import HoldoutSplit, simulate_run

HOLDOUT_SHARE = 1 / 3


def describe_undecided_inputs(runs: list[Trajectory], options: FitOptions, data: PreparedData) -> tuple[str, ...]:
    """Return a warning with the held-out scores with and without feedthrough, or nothing if every input is decided."""
    coupling = data.coupling
    if not coupling.undecided.any():
        return ()
    names = np.array(data.transform.input_names, dtype=object)[data.transform.kept_inputs]
    undecided_names = ", ".join(map(repr, names[coupling.undecided]))
    certain_feedthrough = list(names[coupling.feedthrough])
    possible_feedthrough = list(names[coupling.feedthrough | coupling.undecided])
    lines = [
        f"The data cannot determine whether {undecided_names} acts on the outputs within a sample or reacts to them, "
        "so its D is kept at 0. On the last third of the data, unrefined models score:",
        f"  D = 0: {_describe_holdout_scores(runs, options, certain_feedthrough)}",
        f"  feedthrough: {_describe_holdout_scores(runs, options, possible_feedthrough)}",
        "Feedthrough always predicts better, as a controller's reaction reveals the output. If the plant does have "
        f"it, pass feedthrough={possible_feedthrough}.",
    ]
    return ("\n".join(lines),)


def _describe_holdout_scores(runs: list[Trajectory], options: FitOptions, feedthrough: list[str]) -> str:
    """Return the held-out fits of an unrefined model in which the inputs named in `feedthrough` have it."""
    try:
        split = HoldoutSplit(runs, HOLDOUT_SHARE)
        unrefined_options = replace(options, methods=(STATE_SPACE,), feedthrough=feedthrough, polish=False)
        model = identify(split.head, unrefined_options).model
        prediction_fit = split.compute_fit(model.predict)
        simulation_fit = split.compute_fit(partial(simulate_run, model))
    except ValueError as error:
        return f"no score ({error})"
    return f"prediction fit {prediction_fit:.4g}%, simulation fit {simulation_fit:.4g}%"
