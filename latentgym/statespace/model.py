"""The model that every estimator yields."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
lazy import control
lazy import torch

from latentgym.core.linalg import (
    compute_covariance_root,
    compute_eigenvalues,
    compute_signed_factors,
)
from latentgym.core.recursion import propagate_ahead
from latentgym.core.runtime import import_optional
from latentgym.core.validation import (
    Array,
    Indices,
    as_choice,
    as_count,
    as_floats,
    as_matrix,
    as_per_channel,
    as_positive,
    as_signal,
    as_symmetric,
)
from latentgym.data.channels import as_channel_names
from latentgym.data.time_units import TIME_UNITS
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.statespace.delays import (
    Taps,
    as_dead_time,
    as_lags,
    get_register_layout,
    shift_inputs,
)
from latentgym.statespace.filtering import (
    FilterMatrices,
    FilterResult,
    Predictor,
    compute_log_likelihood,
    run_filter,
)
from latentgym.statespace.frozen import Immutable, NamedChannels, as_dynamics
from latentgym.statespace.initial_state import estimate_initial_state
from latentgym.statespace.missing_inputs import impute_inputs, impute_tap_signals
from latentgym.statespace.open_loop import (
    Forecast,
    as_future_inputs,
    as_simulated_inputs,
    compute_forecast,
    compute_impulse_response,
    evaluate_transfer,
    run_open_loop,
)
from latentgym.statespace.python_control import make_continuous_plant, make_filter_system, make_state_space
from latentgym.statespace.registers import attach_registers, check_registers, remove_registers
from latentgym.statespace.square_root_filter import GainPlanner, make_excess_covariance
lazy from latentgym.statespace.torch_filter import TorchFilter

__all__ = ["Forecast", "InnovationModel", "attach_registers"]


@dataclass(frozen=True, eq=False, init=False, repr=False)
class InnovationModel(Immutable, NamedChannels):
    """A state-space model in the form of its own steady Kalman filter.

    ```text
    x[t+1]          = A x[t] + B (u[t] - u_offset) + K e[t] + drift
    y[t] - y_offset = C x[t] + D (u[t] - u_offset) + e[t],     cov(e) = innovation_cov
    ```

    `x[t]` is the predicted state, from samples before t, and x = 0 is the operating point. The model is immutable.
    Each argument becomes the attribute of the same name. A number stands for the same value on every channel.

    Attributes:
        A: (n, n). The matrices describe the whole plant: the last states are one shift register per delayed input.
        B: (n, p). Pass None for a model without inputs.
        C: (m, n).
        D: (m, p). Pass None for no feedthrough.
        K: (n, m) the steady predictor gain.
        innovation_cov: (m, m).
        u_offset: (p,) the inputs at the operating point.
        y_offset: (m,) the outputs at the operating point.
        drift: (n,) zero unless the outputs have a trend that no input can cancel.
        dt: the sample time in seconds, or None.
        input_names: p distinct names; by default u1, u2, ...
        output_names: m distinct names; by default y1, y2, ...
        input_delays: (p,) the dead time in samples that each input has to every output. See `with_input_delays`
            and `core`.
        initial_mean: the prior mean of `x[0]`, without the delay states.
        initial_excess_cov: its covariance in excess of the steady one, so None starts the filter at the gain K.
        input_std: (p,) the standard deviation of the AR(1) model that imputes a missing input.
        input_correlation: (p,) the coefficient of that model. By default, a missing input is held.
        input_taps: the lags at which the plant reads its inputs, if it reads any input at several; else None.
            Each register is as long as its input's largest lag, and `input_delays` is the smallest. See `taps`.
        time_unit: in which summaries and plots show times.

    Raises:
        ValueError: if a shape does not match, a value is not finite, `innovation_cov` is not positive semidefinite,
            or the last states are not the shift registers of `input_delays`.

    Examples:
        >>> import numpy as np
        >>> import latentgym as lg
        >>> model = lg.InnovationModel(A=0.5, B=1.0, C=1.0, D=None, K=0.2)
        >>> model.simulate(np.ones(4)).ravel().tolist()
        [0.0, 1.0, 1.5, 1.75]
        >>> model.with_input_delays(1).impulse_response(4).ravel().tolist()
        [0.0, 0.0, 1.0, 0.5]
    """

    A: Array
    B: Array
    C: Array
    D: Array
    K: Array
    innovation_cov: Array
    u_offset: Array
    y_offset: Array
    drift: Array
    dt: float | None
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    input_delays: Indices
    initial_mean: Array
    initial_excess_cov: Array | None
    input_std: Array
    input_correlation: Array
    input_taps: Taps | None
    time_unit: str

    def __init__(
        self,
        A: ArrayLike,
        B: ArrayLike | None,
        C: ArrayLike,
        D: ArrayLike | None,
        K: ArrayLike,
        innovation_cov: ArrayLike = 1.0,
        u_offset: ArrayLike = 0.0,
        y_offset: ArrayLike = 0.0,
        drift: ArrayLike = 0.0,
        dt: float | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        input_delays: ArrayLike = 0,
        initial_mean: ArrayLike = 0.0,
        initial_excess_cov: ArrayLike | None = None,
        input_std: ArrayLike = 0.0,
        input_correlation: ArrayLike = 1.0,
        input_taps: Taps | None = None,
        time_unit: str = "s",
    ) -> None:
        vars(self).update(as_dynamics(A, B, C, D))
        n = len(self.A)
        m, p = self.D.shape
        delays, input_taps = as_dead_time(input_delays, input_taps, p)
        register_lengths = delays if input_taps is None else input_taps.register_lengths
        core_order = as_count(n - int(register_lengths.sum()), "The order less the delay states of input_delays")
        if initial_excess_cov is not None:
            initial_excess_cov = as_symmetric(initial_excess_cov, "initial_excess_cov", core_order, indefinite_ok=True)
        vars(self).update(
            K=as_matrix(K, "K", n, m),
            innovation_cov=as_symmetric(innovation_cov, "innovation_cov", m),
            u_offset=as_per_channel(u_offset, "u_offset", p),
            y_offset=as_per_channel(y_offset, "y_offset", m),
            drift=as_per_channel(drift, "drift", n),
            dt=None if dt is None else as_positive(dt, "dt"),
            input_names=as_channel_names(input_names, "u", p),
            output_names=as_channel_names(output_names, "y", m),
            input_delays=delays,
            initial_mean=as_per_channel(initial_mean, "initial_mean", core_order),
            initial_excess_cov=initial_excess_cov,
            input_std=as_per_channel(input_std, "input_std", p),
            input_correlation=as_per_channel(input_correlation, "input_correlation", p),
            input_taps=input_taps,
            time_unit=as_choice(time_unit, "time_unit", tuple(TIME_UNITS)),
        )
        if p and (min(self.input_std.min(), self.input_correlation.min()) < 0 or self.input_correlation.max() > 1):
            raise ValueError(
                f"input_std={self.input_std} must be non-negative, and input_correlation={self.input_correlation} "
                "must lie in [0, 1]."
            )
        if core_order < n:
            check_registers(self, core_order)

    def __repr__(self) -> str:
        return f"InnovationModel(order={self.order}, inputs={self.input_names}, outputs={self.output_names})"

    @property
    def order(self) -> int:
        """The number of states, delay states included."""
        return len(self.A)

    @property
    def has_feedthrough(self) -> bool:
        """Whether an output depends on an input of the same sample."""
        return bool(self.D.any())

    @cached_property
    def taps(self) -> Taps:
        """The delayed inputs that `core` reads: tap i is input `channels[i]`, `lags[i]` samples late. Each is (k,)."""
        if self.input_taps is not None:
            return self.input_taps
        taps = Taps.from_delays(self.input_delays)
        taps.channels.flags.writeable = False
        return taps

    @property
    def core(self) -> InnovationModel:
        """The model without its dead time and delay states. It has one input for each of the `taps`."""
        return self._core if self.input_taps is not None or self.input_delays.any() else self

    @cached_property
    def _core(self) -> InnovationModel:
        return remove_registers(self)

    def with_core(self, core: InnovationModel) -> InnovationModel:
        """Return `core` behind this model's dead time, with this model's input names.

        Args:
            core: a model without dead time, of any order, that has one input for each of the `taps`.

        Returns:
            The whole model, whose `core` has the matrices of the argument.

        Raises:
            ValueError: if `core` does not suit the taps; see `attach_registers`.
        """
        return attach_registers(core, self.taps, self.input_names)

    def with_input_delays(self, input_delays: ArrayLike) -> InnovationModel:
        """Return the same `core` with other dead times.

        Args:
            input_delays: (p,) the smallest lag of each input, in samples. An input's taps move together.

        Returns:
            The model with those `input_delays`.

        Raises:
            ValueError: if a lag is negative, fractional or too long, or if a delayed input has a nonzero column in D.
        """
        delays = as_lags(input_delays, "input_delays", len(self.input_names))
        if self.input_taps is None and not delays.any():
            return self.core
        return attach_registers(self.core, self.taps.with_delays(delays), self.input_names)

    @property
    def poles(self) -> Array:
        """The eigenvalues of A, (n,), largest modulus first. Each delay state has one at zero."""
        poles = compute_eigenvalues(self.core.A)
        poles = np.pad(poles[np.argsort(-np.abs(poles), kind="stable")], (0, self.order - len(poles)))
        return poles if poles.imag.any() else poles.real

    @cached_property
    def noise_root(self) -> Array:
        """A root (m, m) of `innovation_cov`, which maps unit white noise to innovations."""
        return as_matrix(compute_covariance_root(self.innovation_cov), "noise_root")

    def get_predictor(self) -> Predictor:
        """Return the steady filter `x[t+1] = F x[t] + from_u u[t] + K y[t] + constant`, in the user's units."""
        from_u = self.B - self.K @ self.D
        constant = self.drift - from_u @ self.u_offset - self.K @ self.y_offset
        return Predictor(self.A - self.K @ self.C, from_u, self.K, constant)

    @cached_property
    def filter_matrices(self) -> FilterMatrices:
        """The filter of `core`, for inputs measured from `u_offset`."""
        core = self.core
        state_rows = np.column_stack([core.drift, core.A, core.B])
        output_rows = np.column_stack([core.y_offset, core.C, core.D])
        system = np.vstack([state_rows, output_rows])
        steady = core.get_predictor()._replace(constant=core.drift - core.K @ core.y_offset)
        return FilterMatrices(system, steady, self._make_planner(system, corrections=False))

    @cached_property
    def correction_planner(self) -> GainPlanner:
        """A planner whose gains also give the expected state error and steady innovation."""
        return self._make_planner(self.filter_matrices.system, corrections=True)

    def _make_planner(self, system: Array, *, corrections: bool) -> GainPlanner:
        """Return the planner of the core's gains, from the model's initial covariance."""
        core = self.core
        if self.initial_excess_cov is None:
            start = make_excess_covariance(np.zeros((0, core.order)))
        else:
            start = make_excess_covariance(*compute_signed_factors(self.initial_excess_cov))
        noise = np.vstack([core.K @ self.noise_root, self.noise_root])
        return GainPlanner(system[:, 1:], noise, start, corrections=corrections)

    def estimate(self, data: Trajectory) -> Array:
        """Return the predicted states `x[t|t-1]`.

        Args:
            data: one run. It may have missing values.

        Returns:
            The states (T, n). Row t uses the samples before t.

        Raises:
            ValueError: if `data` is not a Trajectory with the model's channels.
        """
        u, y = self.select_signals(data)
        states = self._filter(*self.prepare_inputs(u), y).states
        if self.core is self:
            return states
        channels, lags = get_register_layout(self.taps)
        deviations = impute_inputs(u - self.u_offset, self.input_std, self.input_correlation)[0]
        return np.hstack([states, shift_inputs(deviations[:, channels], lags, fill_value=0.0)])

    def predict(self, data: Trajectory, horizon: int = 1) -> Array:
        """Return the predictions of the outputs, `horizon` samples ahead.

        Args:
            data: one run. It may have missing values.
            horizon: in samples, at least 1.

        Returns:
            The predictions (T, m). Row t uses the outputs up to t - `horizon`, and the inputs up to t.

        Raises:
            ValueError: if `data` is not a Trajectory with the model's channels, or `horizon` is invalid.
        """
        u, y = self.select_signals(data)
        u, input_std = self.prepare_inputs(u)
        states = self._filter(u, input_std, y).states
        lead = min(as_count(horizon, "horizon") - 1, len(u))
        if lead > 0:
            drive = u @ self.core.B.T + self.core.drift
            states = propagate_ahead(self.core.A, states, drive, lead)
        return self.compute_outputs(states, u)

    def compute_log_likelihood(self, data: Trajectory | list[Trajectory]) -> float:
        """Return the Gaussian log-likelihood of the outputs given the inputs, with its 2 pi term.

        Each run starts from the model's initial prior. Missing outputs are marginalised. Missing inputs, and those
        before the first row, are imputed with their errors. Under a singular `innovation_cov`, an output that is
        constant or follows exactly from earlier outputs is left out.

        Args:
            data: a Trajectory, or a list of independent runs.

        Returns:
            The sum over all samples, in nats; -inf if the filter diverges.

        Raises:
            ValueError: if `data` is not a Trajectory or a list of them, or has other channels than the model.
        """
        total = 0.0
        for run in as_runs(data):
            u, y = self.select_signals(run)
            u, input_std = self.prepare_inputs(u)
            total += compute_log_likelihood(self.filter_matrices, self.initial_mean, u, input_std, y)
        return total

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        """Return the outputs after the end of a run.

        Args:
            data: the run so far.
            u: (steps, p) the future inputs.
            steps: in place of `u`, the number of samples for which the last input is held.

        Returns:
            `.mean` and `.std`, each (steps, m). The deviations count future noise and recent gaps, not the error
                of the model itself.

        Raises:
            ValueError: if neither `u` nor `steps` is given, if they disagree, or if the channels do not match.
        """
        past_u, past_y = self.select_signals(data)
        return compute_forecast(self, past_u, past_y, as_future_inputs(past_u, self.u_offset, u, steps))

    def simulate(self, u: ArrayLike, y: ArrayLike | None = None) -> Array:
        """Return the free run, with no noise and no measurements.

        Args:
            u: (T, p) the inputs. A model without inputs takes the number of steps.
            y: (k, m) the first few outputs. With them, the run starts at the posterior mean of the initial state,
                and otherwise at `initial_mean`.

        Returns:
            The outputs (T, m).

        Raises:
            ValueError: if `u` or `y` has the wrong number of channels.
        """
        u, input_std = self.prepare_inputs(as_simulated_inputs(u, len(self.input_names)))
        start = self.initial_mean
        if y is not None:
            y = as_signal(y, "y", len(self.C))[: len(u)]
            start = estimate_initial_state(self.filter_matrices, start, u, input_std, y)
        return run_open_loop(self, u, start)

    def impulse_response(self, steps: int = 50) -> Array:
        """Return the response to a unit pulse on each input: D, C B, C A B, ...

        Args:
            steps: the number of samples.

        Returns:
            An array (steps, m, p), whose entry k is the output k samples after the pulse.

        Raises:
            ValueError: if `steps` is not a positive integer.
        """
        return compute_impulse_response(self, as_count(steps, "steps"))

    def frequency_response(self, omega: ArrayLike) -> Array:
        """Return the transfer matrix `C (z I - A)^-1 B + D` at `z = exp(i omega dt)`.

        Args:
            omega: (N,) in rad/s, or in rad/sample if `dt` is None.

        Returns:
            The complex gains (N, m, p).

        Raises:
            ValueError: if `omega` is not finite.
        """
        angles = as_floats(omega, "omega").ravel() * (self.dt or 1.0)
        return evaluate_transfer(self, np.exp(1j * angles))

    def to_control(self) -> control.StateSpace:
        """Return the plant as a python-control StateSpace, in deviations from the operating point."""
        return make_state_space((self.A, self.B, self.C, self.D), self.dt, self.input_names, self.output_names)

    def to_torch(self, trainable: bool = False) -> torch.nn.Module:
        """Return the filter as a differentiable float64 module.

        Args:
            trainable: whether A, B, C, D and K of `core` are its parameters.

        Returns:
            A module from u (batch, T, p) and y (batch, T, m) to the states of `estimate`, (batch, T, n).

        Raises:
            ImportError: if PyTorch is not installed.
        """
        import_optional("torch", "torch")
        return TorchFilter(self, trainable=trainable)

    def to_continuous(self) -> control.StateSpace:
        """Return the continuous-time plant whose zero-order-hold sampling is this one.

        Modes that the inputs do not drive are left out. Without a sample time, time is in samples.

        Returns:
            A python-control StateSpace. That has no dead time, so its attribute `dead_time` (m, p) holds it, in
                seconds.

        Raises:
            ValueError: if a real pole is negative, and too slow to stand for dead time.
        """
        return make_continuous_plant(self)

    def filter_to_control(self) -> control.StateSpace:
        """Return the steady filter as a python-control StateSpace from (u, y) to (yhat, x), in deviations."""
        return make_filter_system(self)

    def prepare_inputs(self, u: Array) -> tuple[Array, Array]:
        """Return the imputed deviations (T, k) that reach `core` from the inputs `u` (T, p), and their errors."""
        deviations = u - self.u_offset if self.u_offset.any() or not u.flags.writeable else u
        return impute_tap_signals(deviations, self.input_std, self.input_correlation, self.taps)

    def _filter(self, u: Array, input_std: Array, y: Array) -> FilterResult:
        return run_filter(self.filter_matrices, self.initial_mean, u, input_std, y)

    def compute_outputs(self, states: Array, u: Array) -> Array:
        """Return the outputs (T, m) for `states` (T, n) of `core`, and inputs as `prepare_inputs` gives them."""
        y: Array = np.dot(states, np.ascontiguousarray(self.core.C.T))
        if self.D.any():
            y += u @ self.core.D.T
        if self.y_offset.any():
            y += self.y_offset
        return y
