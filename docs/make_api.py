"""Writes api.md from the docstrings of the public names: python docs/make_api.py."""

import inspect
from annotationlib import Format
from functools import cached_property
from pathlib import Path

import latentgym as lg
from latentgym.control.base import ModelController
from latentgym.estimators.adaptive_tracker import AdaptiveTracker
from latentgym.estimators.analysis import ModelEstimator
from latentgym.estimators.monitor import MonitoredTracker
from latentgym.estimators.tracker import ModelTracker
from latentgym.reporting.results import Comparison

PATH = Path(__file__).with_name("api.md")
# Users get instances of these, and never name them.
RETURNED_CLASSES = (ModelEstimator, ModelTracker, MonitoredTracker, AdaptiveTracker, ModelController, Comparison)
# Other packages of latentgym call these; they may change.
INTERNAL_MEMBERS = {
    "check_sample_time", "compute_outputs", "compute_steady_equivalent", "correction_planner", "discard", "disturbance",
    "estimate_model", "filter_matrices", "format_cells", "get_law_state", "get_remarks", "has_steady_measurement",
    "observed_mask", "prepare_inputs", "run_compiled", "select_signals", "start", "take_over", "with_learner",
    "count_since_alarm", "from_saved", "set_state", "start_from",
}  # fmt: skip


def format_signature(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    shown = (each.replace(annotation=each.empty) for each in parameters if each.name != "self")
    return f"({', '.join(map(str, shown))})"


def describe_members(kind):
    for name, member in vars(kind).items():
        is_attribute = isinstance(member, property | cached_property)
        is_documented = (is_attribute or inspect.isroutine(member)) and member.__doc__
        if is_documented and not name.startswith("_") and name not in INTERNAL_MEMBERS:
            call = name if is_attribute else name + format_signature(getattr(kind, name))
            yield f"- `{call}`: {' '.join(member.__doc__.split())}"


def describe_name(value):
    is_public, is_class = value not in RETURNED_CLASSES, inspect.isclass(value)
    lines = [f"## {'lg.' * is_public}{value.__name__}", ""]
    listed = [base.__name__ for base in getattr(value, "__mro__", ())[1:] if base in get_values()]
    lines += [f"Also has the members of {', '.join(f'`{name}`' for name in listed)}.", ""] * bool(listed)
    has_arguments = not is_class or (inspect.isfunction(value.__init__) and value is not lg.Controller)
    call = [value.__name__ + format_signature(value), ""] if is_public and has_arguments else []
    members = list(describe_members(value)) if is_class else []
    return [*lines, "```text", *call, inspect.getdoc(value), "```", "", *members, *[""] * bool(members)]


def get_values():
    return [*(getattr(lg, name) for name in lg.__all__), *RETURNED_CLASSES]


def make_page():
    head = ["# API reference", "", "Generated from the docstrings by `python docs/make_api.py`.", ""]
    return "\n".join(head + [line for value in get_values() for line in describe_name(value)])


if __name__ == "__main__":
    PATH.write_text(make_page(), "utf-8")
