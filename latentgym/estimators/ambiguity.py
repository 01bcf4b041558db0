"""Reports what the data leave undecided between feedthrough and same-sample feedback."""

from dataclasses import replace
from functools import partial

import numpy as np

from latentgym.data.trajectory import Trajectory
from latentgym.identification import STATE_SPACE, FitOptions, PreparedData, identify
from latentgym.statespace.holdout import HoldoutSplit, simulate_run


def describe_undecided_inputs(runs: list[Trajectory], options: FitOptions, data: PreparedData) -> tuple[str, ...]:
    """Return a warning with the held-out scores of both readings, or nothing if every input is decided."""
    coupling, transform = data.coupling, data.transform
    if not coupling.undecided.any():
        return ()
    names = np.array(transform.input_names, dtype=object)[transform.kept_inputs]
    readings = {"D = 0": coupling.feedthrough, "feedthrough": coupling.feedthrough | coupling.undecided}
    lines = [
        f"The data cannot determine whether {', '.join(map(repr, names[coupling.undecided]))} acts on the outputs "
        "within a sample or reacts to them, so its D is kept at 0. "
        "On the last third of the data, unrefined models score:"
    ]
    for label, feedthrough in readings.items():
        try:
            split = HoldoutSplit(runs, 1 / 3)
            reading = replace(options, methods=(STATE_SPACE,), feedthrough=list(names[feedthrough]), polish=False)
            model = identify(split.head, reading).model
            prediction, simulation = split.compute_fit(model.predict), split.compute_fit(partial(simulate_run, model))
            lines.append(f"  {label}: prediction fit {prediction:.4g}%, simulation fit {simulation:.4g}%")
        except ValueError as error:
            lines.append(f"  {label}: no score ({error})")
    lines.append(
        "Feedthrough always predicts better, as a controller's reaction reveals the output. If the plant does have "
        f"it, pass feedthrough={list(names[readings['feedthrough']])}."
    )
    return ("\n".join(lines),)
