"""A known linear system, and its true Kalman filter."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentgym.core.linalg import compute_covariance_root, compute_observability
from latentgym.core.riccati import solve_riccati
from latentgym.core.runtime import import_optional
from latentgym.core.validation import Array, as_count, as_matrix, as_positive, as_symmetric
from latentgym.statespace.continuous import discretize
from latentgym.statespace.frozen import Immutable, as_dynamics
from latentgym.statespace.model import InnovationModel


class SteadyFilter(NamedTuple):
    """The steady-state Kalman filter of a `LinearSystem`.

    Attributes:
        model: the system in innovation form.
        error_cov: (n, n) the covariance of the predicted state.
        correction_gain: (n, m) from the innovation to `x[t|t] - x[t|t-1]`.
    """

    model: InnovationModel
    error_cov: Array
    correction_gain: Array


@dataclass(frozen=True, eq=False, init=False, repr=False)
class LinearSystem(Immutable):
    """A discrete-time system with white noise.

    ```text
    x[t+1] = A x[t] + B u[t] + w[t]        cov(w) = W, cov(v) = V, cov(w, v) = S
    y[t]   = C x[t] + D u[t] + v[t]
    ```

    The system is immutable. Each argument becomes the attribute of the same name.

    Attributes:
        A: (n, n).
        B: (n, p). Pass None for a system without inputs.
        C: (m, n).
        W: (n, n). Pass a number, a diagonal or a matrix. It may be singular.
        V: (m, m), likewise.
        S: (n, m), zero by default.
        D: (m, p), zero by default.
        dt: the sample time in seconds, or None.

    Raises:
        ValueError: if a shape does not match, a value is not finite, or the noise covariance is not positive
            semidefinite.

    Examples:
        >>> import latentgym as lg
        >>> system = lg.LinearSystem(A=1.0, B=None, C=1.0, W=1.0, V=1.0)
        >>> round(system.steady_filter.model.K.item(), 3)
        0.618
    """

    A: Array
    B: Array
    C: Array
    W: Array
    V: Array
    S: Array
    D: Array
    dt: float | None

    def __init__(
        self, A: Any, B: Any, C: Any, W: Any, V: Any, S: Any = None, D: Any = None, dt: float | None = None
    ) -> None:
        vars(self).update(as_dynamics(A, B, C, D))
        m, n = self.C.shape
        vars(self).update(
            W=as_symmetric(W, "W", n),
            V=as_symmetric(V, "V", m),
            S=as_matrix(np.zeros((n, m)) if S is None else S, "S", n, m),
            dt=None if dt is None else as_positive(dt, "dt"),
        )
        if self.S.any():
            as_symmetric(self.noise_cov, "The joint noise covariance [[W, S], [S', V]]", n + m)

    @classmethod
    def from_control(cls, system: Any, dt: float | None = None, W: Any = 0.0, V: Any = 0.0) -> LinearSystem:
        """Return a python-control StateSpace or TransferFunction as a discrete system with noise.

        Args:
            system: a continuous one is sampled with held inputs.
            dt: the sample time in seconds. A discrete system supplies its own.
            W: the intensity of the white process noise of a continuous system, or the covariance per sample of a
                discrete one.
            V: the covariance of each measurement.

        Returns:
            The discrete system.

        Raises:
            ValueError: if `system` has another type, or `dt` is missing or contradicts that of the system.
            ImportError: if python-control is not installed.
        """
        control = import_optional("control", "control")
        if not isinstance(system, control.StateSpace | control.TransferFunction):
            raise ValueError(
                f"system must be a python-control StateSpace or TransferFunction, not {type(system).__name__}."
            )
        system = control.ss(system)
        dt = None if dt is None else as_positive(dt, "dt")
        A = system.A
        B = system.B
        W = as_symmetric(W, "W", system.nstates)
        if not system.isdtime(strict=True):
            if dt is None:
                raise ValueError("The system is in continuous time, so it needs the sample time dt.")
            A, B, W = discretize(A, B, W, dt)
        elif system.dt is not True:
            if dt is not None and not np.isclose(dt, system.dt, atol=0):
                raise ValueError(f"dt={dt:g}, but the discrete system has the sample time {system.dt:g}.")
            dt = system.dt
        return cls(A, B, system.C, W, V, D=system.D, dt=dt)

    def __repr__(self) -> str:
        return f"LinearSystem(states={len(self.A)}, inputs={self.B.shape[1]}, outputs={len(self.C)})"

    @property
    def noise_cov(self) -> Array:
        """The covariance of (w, v), (n + m, n + m)."""
        return np.block([[self.W, self.S], [self.S.T, self.V]])

    def compute_noise_map(self) -> Array:
        """Return the matrix (n + m, n + m) that turns unit white noise into (w, v)."""
        return compute_covariance_root(self.noise_cov)

    @cached_property
    def steady_filter(self) -> SteadyFilter:
        """The steady-state Kalman filter."""
        P, gain, innovation_cov = solve_riccati(self.A.T, self.C.T, self.W, self.V, self.S)
        model = InnovationModel(self.A, self.B, self.C, self.D, gain.T, innovation_cov, dt=self.dt)
        correction_gain = np.linalg.solve(innovation_cov, self.C @ P).T
        return SteadyFilter(model, as_matrix(P, "error_cov"), as_matrix(correction_gain, "correction_gain"))

    def obsv(self, horizon: int) -> Array:
        """Return the observability matrix `[C; C A; ...; C A^(horizon-1)]`.

        Args:
            horizon: the number of blocks.

        Returns:
            A matrix (m horizon, n).
        """
        return np.vstack(list(compute_observability(self.A, self.C, as_count(horizon, "horizon"))))

    def ctrb(self, history: int) -> Array:
        """Return the steady filter unrolled over the last L = `history` samples.

        ```text
        z = (y[t-1], ..., y[t-L], u[t-1], ..., u[t-L])
        x[t] ~ [K, F K, ..., F^(L-1) K, G, F G, ..., F^(L-1) G] z,     F = A - K C, G = B - K D
        ```

        Args:
            history: the number of past samples.

        Returns:
            A matrix (n, (m + p) history).
        """
        F, from_u, K, _ = self.steady_filter.model.get_predictor()
        history = as_count(history, "history")
        return np.hstack([block.T for gain in (K, from_u) for block in compute_observability(F.T, gain.T, history)])

    def obsv_ctrb(self, history: int, horizon: int) -> Array:
        """Return `obsv(horizon) @ ctrb(history)`, which the two-layer network's product G2 G1 approaches.

        Args:
            history: the number of past samples.
            horizon: the number of predicted samples.

        Returns:
            The map (m horizon, (m + p) history) from the past samples to the next outputs.
        """
        return self.obsv(horizon) @ self.ctrb(history)
