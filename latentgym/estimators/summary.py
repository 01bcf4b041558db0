"""The text of `summary()`."""

import numpy as np

from latentgym.estimators.plant_summary import describe_plant
from latentgym.identification.diagnostics import (
    BETWEEN_JUMPS,
    BOX_JENKINS,
    JOINT,
    OUTPUT_ERROR,
    REGULARIZED,
    FitDiagnostics,
)
from latentgym.identification.options import FitOptions
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.uncertainty import ModelUncertainty

_ORDER_REASONS = {
    JOINT: "best penalised likelihood",
    BOX_JENKINS: "a plant and a separate noise model, by penalised likelihood",
    BETWEEN_JUMPS: "a plant fitted without the load steps in the outputs, and then a noise model",
    OUTPUT_ERROR: "a plant fitted to the free run and then a noise model, by held-out error",
    REGULARIZED: "a regularised ARX model, as the record is short",
}


def describe_delays(model: InnovationModel) -> list[str]:
    """Return a line with each input's dead time, or nothing if there is none."""
    delays = [
        f"{name} {delay} samples" + (f" ({delay * model.dt:.6g} s)" if model.dt else "")
        for name, delay in zip(model.input_names, model.input_delays, strict=True)
        if delay
    ]
    return [f"Dead time: {', '.join(delays)}"] if delays else []


def summarize_fit(
    title: str,
    model: InnovationModel,
    fit: FitDiagnostics,
    options: FitOptions,
    notes: list[str],
    uncertainty: ModelUncertainty | None,
) -> str:
    def explain(option: object, evidence: str) -> str:
        return evidence if option is None else "fixed by argument"

    core, order_reason = model.core, _ORDER_REASONS[fit.model_class]
    if fit.model_class == JOINT:
        alternatives = sorted(zip(fit.order_scores, fit.orders, strict=True))[1:3]
        order_reason += "".join(f"; order {order} is {score:.0f} worse" for score, order in alternatives)
    direct = ", ".join(np.array(model.input_names)[model.D.any(axis=0)])
    effect = "a significant" if fit.feedthrough else "feedback, or no" if fit.feedback else "no"
    offsets = zip(model.input_names + model.output_names, [*model.u_offset, *model.y_offset], strict=True)
    point = ", ".join(f"{name} = {value:.6g}" for name, value in offsets) if fit.intercept else "zero"
    poles = (f"{pole.real:.4g}" + f"±{pole.imag:.4g}j" * bool(pole.imag) for pole in core.poles if pole.imag >= 0)
    lines = [
        f"{title}, from {fit.sample_count:,} samples in {fit.run_count} run(s)"
        + (f", {model.dt:.6g} s apart" if model.dt else ""),
        *fit.warnings,
        *describe_plant(model, uncertainty, fit.residuals),
        f"Order: {core.order} ({explain(options.order, order_reason)})",
        *describe_delays(model),
        f"History: {fit.history} ({explain(options.history, f'best AIC of 1 to {fit.max_lag}')})",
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
