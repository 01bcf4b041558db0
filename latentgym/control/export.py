"""A filter or an LQG as dependency-free C99."""

import re
from pathlib import Path
from typing import Any

import numpy as np
lazy import jinja2

from latentgym.control import ramps
from latentgym.control.filtering import GATE_DEVIATIONS
from latentgym.control.lqg import LQG
from latentgym.core.files import PathLike, write_atomically
from latentgym.core.validation import Array, as_choice
from latentgym.estimators.base import Estimator
from latentgym.nonlinear.model import NonlinearModel
from latentgym.statespace import outlier_gate
from latentgym.statespace.equilibrium import compute_rest_map
from latentgym.statespace.model import InnovationModel


def export_c(source: Estimator | InnovationModel | LQG, path: PathLike, precision: str = "double") -> None:
    """Write the steady filter of a model, or an LQG with its filter, as one C99 file without dependencies.

    The code allocates no memory, and its first comment shows how to call it. A nonlinear filter needs `math.h`.

    Args:
        source: a fitted estimator with `model_`, an `InnovationModel`, or an `LQG`. An adaptive one is exported with
            its current model.
        path: the file to write. Its stem is the prefix of the C symbols.
        precision: the C type of the numbers, "double" or "float".

    Raises:
        ValueError: if `source` is an `MPC` or has no model, or a number exceeds the range of `precision`.

    Examples:
        >>> import tempfile
        >>> from pathlib import Path
        >>> import latentgym as lg
        >>> estimator = lg.Kalman(lg.LinearSystem(A=0.9, B=0.5, C=1, W=0.01, V=0.01))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "tank.c")
        ...     lg.export_c(estimator, path, precision="float")
        ...     "tank_state" in path.read_text()
        True
    """
    controller = source if isinstance(source, LQG) else None
    model = controller.design.filter_model if controller else getattr(source, "model_", source)
    if not isinstance(model, InnovationModel | NonlinearModel):
        raise ValueError(f"Only an LQG, or an estimator with a model_, can be exported; not {type(source).__name__}.")
    dtype: Any = np.float32 if as_choice(precision, "precision", ("double", "float")) == "float" else np.float64
    is_nonlinear = isinstance(model, NonlinearModel)
    arrays = _collect_filter_arrays(model)
    if controller:
        arrays |= _collect_controller_arrays(controller, float(np.finfo(dtype).max))
    if any(np.abs(values).max(initial=0) > np.finfo(dtype).max for values in arrays.values()):
        raise ValueError("The model's numbers exceed the range of float; export it in double.")

    def format_array(values: Any) -> str:
        rows = np.atleast_2d(values if values.size else [0.0]).astype(dtype).tolist()
        suffix = "f" if precision == "float" else ""
        return ",\n    ".join(", ".join(f"{value!r}{suffix}" for value in row) for row in rows)

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True)
    code = templates.get_template("nonlinear_filter.c.jinja" if is_nonlinear else "filter.c.jinja").render(
        name=re.sub(r"^(?=[\d_])", "lg_", re.sub(r"[^A-Za-z0-9]", "_", Path(path).stem)),
        real=precision,
        model=model,
        problem=controller.design.problem if controller else None,
        arrays={name: format_array(values) for name, values in arrays.items()},
        input_names=_quote_names(model.input_names),
        output_names=_quote_names(model.output_names),
        gate=outlier_gate,
        gate_ratio=GATE_DEVIATIONS**2,
        ramps=ramps,
    )
    with write_atomically(path) as temporary:
        temporary.write_text(code + "\n", "ascii")


def _collect_filter_arrays(model: InnovationModel | NonlinearModel) -> dict[str, Array]:
    """Return the constants of the filter, by their names in its template."""
    if isinstance(model, NonlinearModel):
        network = model.network
        return {
            "inner": network.W1,
            "outer": np.hstack([network.M, network.W2]),
            "gain": network.K,
            "limits": network.state_limits,
            "ranges": network.signal_ranges,
            "means": model.scaling.means,
            "scales": model.scaling.scales,
        }
    return {
        "transition": np.column_stack([model.A, model.B, model.K, model.drift]),
        "readout": np.hstack([model.C, model.D]),
        "u_offset": model.u_offset,
        "y_offset": model.y_offset,
        "start": np.pad(model.initial_mean, (0, model.order - model.core.order)),
    }


def _collect_controller_arrays(controller: LQG, max_value: float) -> dict[str, Array]:
    """Return the constants of the controller's part of the file. A limit of `max_value` stands for none."""
    design = controller.design
    low, high = np.clip(controller.action_limit, -max_value, max_value)
    return {
        "action": design.action,
        "target": design.problem.target_input,
        "rest": compute_rest_map(design.filter_model),
        "variance": design.filter_model.innovation_cov.diagonal(),
        "low": low,
        "high": high,
    }


def _quote_names(names: tuple[str, ...]) -> str:
    """Return C string literals, in which all but letters, digits and spaces are octal escapes; then a null pointer."""
    escaped = (re.sub(rb"[^A-Za-z0-9_ ]", lambda match: b"\\%03o" % match[0][0], name.encode()) for name in names)
    return "".join(f'"{text.decode()}", ' for text in escaped) + "0"
