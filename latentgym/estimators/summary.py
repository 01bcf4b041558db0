"""The text of `summary()`."""

from collections.abc import Sequence

import numpy as np
lazy import pandas as pd

from latentgym.identification import HORIZONS, CandidateSummary, FitDiagnostics, FitOptions
from latentgym.statespace.model import InnovationModel

CANDIDATE_COLUMNS = ("method", "order", "is_stable", "parameter_count", "log_likelihood")


def tabulate_candidates(candidates: Sequence[CandidateSummary]) -> pd.DataFrame:
    """Return the table of `LearnedKalman.candidates_`."""
    columns = [*CANDIDATE_COLUMNS, *(f"error_{horizon}" for horizon in HORIZONS), "reason"]
    rows = [[*(getattr(each, name) for name in CANDIDATE_COLUMNS), *each.errors, each.reason] for each in candidates]
    return pd.DataFrame(rows, columns=columns)


def format_candidates(candidates: Sequence[CandidateSummary]) -> list[list[str]]:
    """Return the headings, and then each candidate's name, errors and outcome as text."""
    rows = [["Model", *(f"Error at {horizon}" for horizon in HORIZONS), "Outcome"]]
    for each in candidates:
        has_model = not np.isnan(each.log_likelihood)
        name = (
            f"{each.method}, order {each.order}{'' if each.is_stable else ', unstable'}" if has_model else each.method
        )
        rows.append([name, *("-" if np.isnan(error) else f"{error:.3g}" for error in each.errors), each.reason])
    return rows


def describe_candidates(fit: FitDiagnostics) -> list[str]:
    """Return the winning method and, if there was a comparison, a line for each candidate."""
    if len(fit.candidates) < 2:
        return [f"Method: {fit.method}" + "".join(f" ({each.reason})" for each in fit.candidates)]
    horizons = ", ".join(map(str, HORIZONS))
    lines = [f"Method: {fit.method}. The candidates, with their held-out errors at {horizons} samples ahead:"]
    for name, *errors, reason in format_candidates(fit.candidates)[1:]:
        lines.append(f"  {name}: {reason}" if set(errors) == {"-"} else f"  {name}: {' '.join(errors)}; {reason}")
    return lines


def describe_delays(model: InnovationModel) -> list[str]:
    """Return a line with the dead time that each input has to every output, or nothing if there is none."""
    axis = model.time_axis
    delays = [
        f"{name} {delay} samples" + (f" ({delay * axis.step:.6g} {axis.unit})" if model.dt else "")
        for name, delay in zip(model.input_names, model.input_delays, strict=True)
        if delay
    ]
    return [f"Dead time to every output: {', '.join(delays)}"] if delays else []


def summarize_fit(
    title: str,
    model: InnovationModel,
    fit: FitDiagnostics,
    options: FitOptions,
    notes: list[str],
    plant: list[str],
) -> str:
    """Return the text of `LearnedKalman.summary()`, given the lines about the `plant`."""

    def explain(option: object, evidence: str) -> str:
        return evidence if option is None else "fixed by argument"

    core, axis = model.core, model.time_axis
    alternatives = sorted(zip(fit.order_scores, fit.orders, strict=True))[1:3]
    order_reason = "chosen from the data"
    order_reason += "".join(f"; order {order} scores {score:.0f} worse" for score, order in alternatives)
    history_reason = "the most lags tried" if fit.history == fit.max_lag else f"best AIC of 1 to {fit.max_lag}"
    direct = ", ".join(np.array(model.input_names)[model.D.any(axis=0)])
    effect = "a significant" if fit.feedthrough else "feedback, or no" if fit.feedback else "no"
    offsets = zip(model.input_names + model.output_names, [*model.u_offset, *model.y_offset], strict=True)
    point = ", ".join(f"{name} = {value:.6g}" for name, value in offsets) if fit.intercept else "zero"
    poles = (f"{pole.real:.4g}" + f"±{pole.imag:.4g}j" * bool(pole.imag) for pole in core.poles if pole.imag >= 0)
    lines = [
        f"{title}, from {fit.sample_count:,} samples in {fit.run_count} run(s)"
        + (f", {axis.step:.4g} {axis.unit} apart" if model.dt else ""),
        *fit.warnings,
        *plant,
        *describe_candidates(fit),
        f"Order: {core.order} ({explain(options.order, order_reason)})",
        *describe_delays(model),
        f"History: {fit.history} ({explain(options.history, history_reason)})",
        f"Feedthrough: {direct or 'none'} ({explain(options.feedthrough, effect + ' same-sample effect')})",
        f"Operating point: {point} ({explain(options.intercept, 'fitted' if fit.intercept else 'no offset shows')})",
        f"Feedback: the inputs {'react' if fit.feedback else 'show no reaction'} to the outputs",
        f"Polish: {fit.status}",
        f"Poles: {', '.join(poles)}",
        *[f"{fit.outlier_count} sample(s) were spikes or sentinel values, and count as missing."]
        * bool(fit.outlier_count),
        *fit.residuals.describe(),
        *notes,
        "No data can determine the state basis, the split into process and sensor noise, or x[t|t].",
    ]
    return "\n".join(lines)
