"""Converts a controller's specification and design to their saved fields, and back."""

from typing import Any

from latentgym.control.design import design_regulator, make_design
from latentgym.control.problem import Weights
from latentgym.control.robustness import MIN_STABLE_SHARE, CheckedDesign
from latentgym.control.specification import Specification
from latentgym.persistence.schema import SavedController
from latentgym.statespace.regulator import Cost


def describe_design(specification: Specification, checked: CheckedDesign) -> dict[str, Any]:
    """Return the fields of `SavedController` from which `restore_design` gives the arguments back."""
    return {
        "model": specification.model,
        "uncertainty": specification.uncertainty,
        "manipulated": specification.manipulated,
        "weights": tuple(specification.weights),
        "from_zero": specification.from_zero,
        "adaptation": specification.adaptation,
        "cost": None if specification.cost is None else tuple(specification.cost),
        "correction_gain": specification.correction_gain,
        "input_scale": checked.design.regulator.input_scale,
        "load_filter": checked.design.load_filter,
        "stability_probability": checked.stability_probability,
    }


def restore_design(saved: SavedController) -> tuple[Specification, CheckedDesign]:
    """Return the design as it was saved. It is not chosen again, as a later release might choose another."""
    specification = Specification(
        model=saved.model,
        uncertainty=saved.uncertainty,
        manipulated=saved.manipulated,
        weights=Weights(*saved.weights),
        has_setpoint=saved.setpoint is not None,
        from_zero=saved.from_zero,
        adaptation=saved.adaptation,
        cost=None if saved.cost is None else Cost(*saved.cost),
        correction_gain=saved.correction_gain,
    )
    problem = specification.pose_problem()
    design = make_design(problem, design_regulator(problem, saved.input_scale), saved.load_filter)
    is_safe = not saved.stability_probability < MIN_STABLE_SHARE  # NaN counts as safe
    return specification, CheckedDesign(design, saved.stability_probability, is_safe)
