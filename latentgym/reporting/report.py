"""One self-contained HTML page about a comparison."""

import base64
import io
from importlib.resources import files
from typing import Any

import jinja2
from matplotlib.figure import Figure

from latentgym.core.files import PathLike, write_atomically
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.base import Estimator
from latentgym.estimators.plant_summary import describe_plant
from latentgym.estimators.summary import format_candidates
from latentgym.evaluation.holdout import LogScores
from latentgym.identification import FitDiagnostics, run_residual_tests
from latentgym.reporting import plots, response_plots

_MAX_ROWS = 50_000
_MIN_HORIZON_ROWS = 60


def write_report(
    path: PathLike,
    title: str,
    rows: list[list[str]],
    remarks: list[str],
    subject: LogScores | Figure | None,
    final: Estimator | None,
) -> None:
    """`final` is the estimator refitted on all data; the page then describes its model."""
    sections, overview = [], None
    if isinstance(subject, LogScores):
        estimators = {label: final or each.estimator for label, each in subject.outputs.items() if label != "untrained"}
        overview = _make_overview(estimators)
        sections = _make_log_sections(subject, estimators)
    elif subject is not None:
        sections = [_make_section("Signals and scores", subject)]
    # Autoescaping keeps users' column names as text.
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(title=title, rows=rows, remarks=remarks, sections=sections, overview=overview)
    with write_atomically(path) as temporary:
        temporary.write_text(page, "utf-8")


def _find_described(estimators: dict[str, Estimator]) -> tuple[str, ModelEstimator] | None:
    """Return the first estimator that can describe the plant, with its label."""
    return next(((label, each) for label, each in estimators.items() if isinstance(each, ModelEstimator)), None)


def _make_overview(estimators: dict[str, Estimator]) -> dict[str, Any] | None:
    """Return what leads the page: the verdict, the plant and the candidates."""
    if not (described := _find_described(estimators)):
        return None
    label, estimator = described
    diagnostics = getattr(estimator, "diagnostics_", None)
    candidates = diagnostics.candidates if isinstance(diagnostics, FitDiagnostics) else ()
    return {"label": label, "plant": describe_plant(estimator), "candidates": format_candidates(candidates)}


def _make_log_sections(scores: LogScores, estimators: dict[str, Estimator]) -> list[dict[str, Any]]:
    scored = scores.outputs
    models = {label: each.model_ for label, each in estimators.items() if hasattr(each, "model_")}
    tail = scores.tail[:_MAX_ROWS]
    sections = [
        _make_section(
            "Measured against predicted and simulated outputs", plots.plot_outputs(scores.tail, scores.outputs)
        )
    ]
    if tail.u.size:
        sections.append(_make_section("Inputs over the held-out tail", response_plots.plot_inputs(tail)))
    if described := _find_described(estimators):
        label, first = described
        if tail.u.size:
            others = {other: model for other, model in models.items() if other != label}
            bode = response_plots.plot_frequency_response(first, scores.runs, others=others)
            sections.append(
                _make_section(f"{label}: step responses, with 95% bands", response_plots.plot_step_response(first))
            )
            sections.append(_make_section(f"{label}: frequency responses, with 95% bands", bode))
        if isinstance(held_out := scored[label].estimator, ModelEstimator) and len(tail) > _MIN_HORIZON_ROWS:
            heading = f"{label}: held-out fit against the horizon"
            sections.append(_make_section(heading, response_plots.plot_horizon_fit(held_out, scores.tail_runs)))
    if models:
        sections.append(_make_section("Poles", plots.plot_poles(models)))
    for label, estimator in estimators.items():
        sections.append(
            _make_section(
                f"{label}: choices, and the evidence for the order",
                plots.plot_order(estimator),
                estimator.summary(),
            )
        )
        tests = run_residual_tests(tail.u, tail.y - scored[label].predicted[:_MAX_ROWS], order=0)
        heading = f"{label}: residual tests on the held-out tail"
        sections.append(_make_section(heading, plots.plot_residuals(tests, tail), "\n".join(tests.describe())))
    return sections


def _make_section(heading: str, figure: Figure | None, text: str = "") -> dict[str, Any]:
    image = io.BytesIO()
    if figure is not None:
        figure.savefig(image, format="png", dpi=110)
    return {"heading": heading, "text": text, "image": base64.b64encode(image.getvalue()).decode()}
