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
    rows = []
    for candidate in candidates:
        properties = [getattr(candidate, name) for name in CANDIDATE_COLUMNS]
        rows.append([*properties, *candidate.errors, candidate.reason])
    return pd.DataFrame(rows, columns=columns)


def format_candidates(candidates: Sequence[CandidateSummary]) -> list[list[str]]:
    """Return the headings, and then each candidate's name, errors and outcome as text."""
    rows = [["Model", *(f"Error at {horizon}" for horizon in HORIZONS), "Outcome"]]
    for candidate in candidates:
        errors = ["-" if np.isnan(error) else f"{error:.3g}" for error in candidate.errors]
        rows.append([_format_candidate_name(candidate), *errors, candidate.reason])
    return rows


def _format_candidate_name(candidate: CandidateSummary) -> str:
    """Return the method and, if it gave a model, the order and any instability."""
    if np.isnan(candidate.log_likelihood):
        return candidate.method
    name = f"{candidate.method}, order {candidate.order}"
    return name if candidate.is_stable else f"{name}, unstable"


def describe_candidates(fit: FitDiagnostics) -> list[str]:
    """Return the winning method and, if there was a comparison, a line for each candidate."""
    if len(fit.candidates) < 2:
        reason = f" ({fit.candidates[0].reason})" if fit.candidates else ""
        return [f"Method: {fit.method}{reason}"]
    horizons = ", ".join(map(str, HORIZONS))
    lines = [f"Method: {fit.method}. The candidates, with their held-out errors at {horizons} samples ahead:"]
    for name, *errors, reason in format_candidates(fit.candidates)[1:]:
        has_errors = set(errors) != {"-"}
        outcome = f"{' '.join(errors)}; {reason}" if has_errors else reason
        lines.append(f"  {name}: {outcome}")
    return lines


def describe_delays(model: InnovationModel) -> list[str]:
    """Return a line with the dead time that each input has to every output, or nothing if there is none."""
    axis = model.time_axis
    delays = []
    for name, delay in zip(model.input_names, model.input_delays, strict=True):
        if delay > 0:
            duration = f" ({delay * axis.step:.6g} {axis.unit})" if model.dt else ""
            delays.append(f"{name} {delay} samples{duration}")
    return [f"Dead time to every output: {', '.join(delays)}"] if delays else []


def summarize_fit(
    title: str,
    model: InnovationModel,
    fit: FitDiagnostics,
    options: FitOptions,
    *,
    notes: list[str],
    plant_lines: list[str],
) -> str:
    """Return the text of `LearnedKalman.summary()`.

    Args:
        title: the estimator's class name.
        model: the fitted model.
        fit: what the fit chose, and its tests.
        options: the user's constraints.
        notes: the warnings that end the text.
        plant_lines: the result of `summarize_plant`.
    """
    axis = model.time_axis
    spacing = f", {axis.step:.4g} {axis.unit} apart" if model.dt else ""
    lines = [
        f"{title}, from {fit.sample_count:,} samples in {fit.run_count} run(s){spacing}",
        *fit.warnings,
        *plant_lines,
        *describe_candidates(fit),
        _format_choice("Order", model.core.order, options.order, _explain_order(fit)),
        *describe_delays(model),
        _format_choice("History", fit.history, options.history, _explain_history(fit)),
        _format_choice("Feedthrough", _format_feedthrough(model), options.feedthrough, _explain_feedthrough(fit)),
        _describe_operating_point(model, fit, options),
        f"Feedback: the inputs {'react' if fit.feedback else 'show no reaction'} to the outputs",
        f"Polish: {fit.status}",
        f"Poles: {_format_poles(model)}",
    ]
    if fit.outlier_count:
        lines.append(f"{fit.outlier_count} sample(s) were spikes or sentinel values, and count as missing.")
    lines += fit.residuals.describe()
    lines += notes
    lines.append("No data can determine the state basis, the split into process and sensor noise, or x[t|t].")
    return "\n".join(lines)


def _format_choice(label: str, value: object, argument: object, evidence: str) -> str:
    """Return the line "label: value (reason)". The reason is `evidence`, unless the user gave an `argument`."""
    reason = evidence if argument is None else "fixed by argument"
    return f"{label}: {value} ({reason})"


def _explain_order(fit: FitDiagnostics) -> str:
    """Return the evidence for the order: the scores of the two next best ones."""
    ranking = sorted(zip(fit.order_scores, fit.orders, strict=True))
    alternatives = [f"order {order} scores {score:.0f} worse" for score, order in ranking[1:3]]
    return "; ".join(["chosen from the data", *alternatives])


def _explain_history(fit: FitDiagnostics) -> str:
    """Return the evidence for the history."""
    return "the most lags tried" if fit.history == fit.max_lag else f"best AIC of 1 to {fit.max_lag}"


def _explain_feedthrough(fit: FitDiagnostics) -> str:
    """Return the evidence for or against feedthrough."""
    if fit.feedthrough:
        return "a significant same-sample effect"
    if fit.feedback:
        return "feedback, or no same-sample effect"
    return "no same-sample effect"


def _format_feedthrough(model: InnovationModel) -> str:
    """Return the names of the inputs with feedthrough, or "none"."""
    names = np.array(model.input_names)[model.D.any(axis=0)]
    return ", ".join(names) or "none"


def _describe_operating_point(model: InnovationModel, fit: FitDiagnostics, options: FitOptions) -> str:
    """Return the line with the offset of each channel."""
    if not fit.intercept:
        return _format_choice("Operating point", "zero", options.intercept, "no offset shows")
    names = model.input_names + model.output_names
    offsets = [*model.u_offset, *model.y_offset]
    values = ", ".join(f"{name} = {offset:.6g}" for name, offset in zip(names, offsets, strict=True))
    return _format_choice("Operating point", values, options.intercept, "fitted")


def _format_poles(model: InnovationModel) -> str:
    """Return the poles without those of dead time, with each conjugate pair as one entry."""
    entries = []
    for pole in model.core.poles:
        if pole.imag > 0:
            entries.append(f"{pole.real:.4g}±{pole.imag:.4g}j")
        elif pole.imag == 0:
            entries.append(f"{pole.real:.4g}")
    return ", ".join(entries)
