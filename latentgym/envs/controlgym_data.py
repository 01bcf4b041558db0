"""ControlGym's linear plants, read from its data files, because importing the package also imports PyTorch."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import loadmat
from scipy.linalg import expm

from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array, as_choice
from latentgym.statespace.regulator import Cost

# On these plants, ControlGym's R is the identity times the largest eigenvalue of D12' D12.
ISOTROPIC_INPUT_WEIGHT_PLANTS = ("ac1", "ac6", "ac8")


class PlantMatrices(NamedTuple):
    """A discrete-time plant in ControlGym's notation, with a disturbance d of size k.

    ```text
    x[t+1] = A x[t] + B1 d[t] + B2 u[t]
    y[t]   = C x[t] + D21 d[t]
    ```

    Attributes:
        A: (n, n).
        B1: (n, k).
        B2: (n, p).
        C: (m, n).
        D21: (m, k).
        cost: the stage cost, which is the negative reward.
        initial_mean: (n,) the mean of the initial state.
    """

    A: Array
    B1: Array
    B2: Array
    C: Array
    D21: Array
    cost: Cost
    initial_mean: Array


def read_plant(name: str, sample_time: float) -> PlantMatrices:
    """Return the plant `name`, discretised at `sample_time` seconds.

    Raises:
        ImportError: if ControlGym is not installed.
        ValueError: if it has no linear plant of that name.
    """
    paths = _find_plant_files()
    matrices = loadmat(paths[as_choice(name, "plant", paths)])
    state_size, disturbance_size = matrices["B1"].shape
    A, B = discretize_zero_order_hold(matrices["A"], np.hstack([matrices["B1"], matrices["B2"]]), sample_time)
    return PlantMatrices(
        A=A,
        B1=B[:, :disturbance_size],
        B2=B[:, disturbance_size:],
        C=matrices["C"],
        D21=matrices["D21"],
        cost=_compute_cost(name, matrices["C1"], matrices["D12"]),
        initial_mean=matrices.get("x_0", np.zeros(state_size)).ravel(),
    )


def discretize_zero_order_hold(A: Array, B: Array, sample_time: float) -> tuple[Array, Array]:
    """Return Ad (n, n) and Bd (n, p) of dx/dt = A x + B u, for an input that is constant over each sample.

    ```text
    exp([A B; 0 0] sample_time) = [Ad Bd; 0 I]
    ```
    """
    n, p = B.shape
    augmented = np.vstack([np.hstack([A, B]), np.zeros((p, n + p))])
    exponential = expm(sample_time * augmented)
    return exponential[:n, :n], exponential[:n, n:]


def _find_plant_files() -> dict[str, Path]:
    """Return the path of each plant's .mat file in the installed package, by plant name."""
    # If the package is missing, import_optional raises the ImportError with the install command.
    spec = find_spec("controlgym") or import_optional("controlgym", "controlgym").__spec__
    assert spec and spec.submodule_search_locations
    data_directory = Path(spec.submodule_search_locations[0], "envs", "linear_control_src")
    return {path.stem: path for path in sorted(data_directory.glob("*.mat"))}


def _compute_cost(name: str, C1: Array, D12: Array) -> Cost:
    """Return the squared norm of the performance output C1 x + D12 u as a stage cost; some plants replace its R."""
    input_weight = D12.T @ D12
    if name in ISOTROPIC_INPUT_WEIGHT_PLANTS:
        input_weight = np.linalg.eigvalsh(input_weight).max() * np.eye(len(input_weight))
    return Cost(Q=C1.T @ C1, R=input_weight, S=C1.T @ D12)
