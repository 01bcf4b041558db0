"""One self-contained HTML page about a comparison."""

import base64
import io
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from latentgym.core.files import PathLike, write_atomically
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.base import Estimator
from latentgym.estimators.nonlinear_kalman import NonlinearKalman
from latentgym.estimators.plant_summary import describe_plant
from latentgym.estimators.summary import format_candidates
from latentgym.evaluation.holdout import LogScores
from latentgym.identification import FitDiagnostics, run_residual_tests
from latentgym.reporting import plots, response_plots
from latentgym.statespace.model import InnovationModel

_MAX_ROWS = 50_000
_MIN_HORIZON_ROWS = 60


class _Section(NamedTuple):
    """A part of the page. `image` is a PNG in Base64; it and `text` may be empty."""

    heading: str
    text: str
    image: str


def write_report(
    path: PathLike,
    *,
    title: str,
    rows: list[list[str]],
    remarks: list[str],
    subject: LogScores | Figure | None,
    final: Estimator | None,
) -> None:
    """Write the HTML page.

    Args:
        path: The output file.
        title: The caption of the score table.
        rows: The table's headings, then its rows.
        remarks: The lines below the table.
        subject: The scores on a log, which give several sections, or the one figure of a sweep.
        final: The estimator refitted on the whole log. If given, the page describes its model.
    """
    sections = []
    overview = None
    if isinstance(subject, LogScores):
        estimators = {
            label: final or outputs.estimator for label, outputs in subject.outputs.items() if label != "untrained"
        }
        overview = _make_overview(estimators)
        sections = _make_log_sections(subject, estimators)
    elif subject is not None:
        sections = [_make_section("Signals and scores", subject)]
    template_source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(template_source, autoescape=True)  # column names may contain markup
    page = template.render(title=title, rows=rows, remarks=remarks, sections=sections, overview=overview)
    with write_atomically(path) as temporary:
        temporary.write_text(page, "utf-8")


def _find_model_estimator(estimators: dict[str, Estimator]) -> tuple[str, ModelEstimator] | None:
    """Return the label and the estimator of the first `ModelEstimator`, if there is one."""
    for label, estimator in estimators.items():
        if isinstance(estimator, ModelEstimator):
            return label, estimator
    return None


def _make_overview(estimators: dict[str, Estimator]) -> dict[str, Any] | None:
    """Return the data for the top of the page: the verdict, the plant and the candidates."""
    if not (match := _find_model_estimator(estimators)):
        return None
    label, estimator = match
    diagnostics = getattr(estimator, "diagnostics_", None)
    candidates = diagnostics.candidates if isinstance(diagnostics, FitDiagnostics) else ()
    return {"label": label, "plant": describe_plant(estimator), "candidates": format_candidates(candidates)}


def _make_log_sections(scores: LogScores, estimators: dict[str, Estimator]) -> list[_Section]:
    """Return the sections on the signals, the responses, the poles, and each estimator's order and residuals."""
    all_models = {label: getattr(estimator, "model_", None) for label, estimator in estimators.items()}
    models = {label: model for label, model in all_models.items() if isinstance(model, InnovationModel)}
    tail = scores.tail[:_MAX_ROWS]
    output_figure = plots.plot_outputs(scores.tail, scores.outputs)
    sections = [_make_section("Measured against predicted and simulated outputs", output_figure)]
    if tail.u.size:
        sections.append(_make_section("Inputs over the held-out tail", plots.plot_inputs(tail)))
    if match := _find_model_estimator(estimators):
        sections += _make_response_sections(scores, *match, models)
    if models:
        sections.append(_make_section("Poles", plots.plot_poles(models)))
    for label, estimator in estimators.items():
        if isinstance(estimator, NonlinearKalman) and tail.u.size:
            curve_figure = response_plots.plot_steady_state(estimator)
            sections.append(
                _make_section(f"{label}: outputs at rest, with the other inputs at their means", curve_figure)
            )
        heading = f"{label}: choices, and the evidence for the order"
        sections.append(_make_section(heading, plots.plot_order(estimator), estimator.summary()))
        residuals = tail.y - scores.outputs[label].predicted[:_MAX_ROWS]
        tests = run_residual_tests(tail.u, residuals, order=0)
        heading = f"{label}: residual tests on the held-out tail"
        sections.append(_make_section(heading, plots.plot_residuals(tests, tail), "\n".join(tests.describe())))
    return sections


def _make_response_sections(
    scores: LogScores, label: str, estimator: ModelEstimator, models: dict[str, InnovationModel]
) -> list[_Section]:
    """Return the sections on the responses of `estimator`, and on the held-out fit of the row `label`."""
    sections = []
    if scores.tail.u.size:
        other_models = {other_label: model for other_label, model in models.items() if other_label != label}
        step_figure = response_plots.plot_step_response(estimator)
        bode_figure = response_plots.plot_frequency_response(estimator, scores.runs, others=other_models)
        sections.append(_make_section(f"{label}: step responses, with 95% bands", step_figure))
        sections.append(_make_section(f"{label}: frequency responses, with 95% bands", bode_figure))
    head_estimator = scores.outputs[label].estimator  # unlike `estimator`, it was never fitted on the tail
    if isinstance(head_estimator, ModelEstimator) and len(scores.tail) > _MIN_HORIZON_ROWS:
        horizon_figure = response_plots.plot_horizon_fit(head_estimator, scores.tail_runs)
        sections.append(_make_section(f"{label}: held-out fit against the horizon", horizon_figure))
    return sections


def _make_section(heading: str, figure: Figure | None, text: str = "") -> _Section:
    """Return a section with `figure` rendered as a PNG."""
    image = io.BytesIO()
    if figure is not None:
        figure.savefig(image, format="png", dpi=110)
    return _Section(heading, text, base64.b64encode(image.getvalue()).decode())
