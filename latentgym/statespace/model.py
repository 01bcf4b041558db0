"""The model that every estimator yields."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import control
lazy import torch

from latentgym.core.linalg import (
    compute_covariance_root,
    compute_eigenvalues,
    compute_observability,
    compute_signed_factors,
)
from latentgym.core.recursion import propagate_ahead, propagate_state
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
from latentgym.data.channels import as_channel_names, make_default_names
from latentgym.data.time_units import TIME_UNITS, TimeAxis, make_time_axis
from latentgym.data.trajectory import Trajectory, as_runs
from latentgym.statespace.continuous import convert_to_continuous
from latentgym.statespace.delays import (
    Taps,
    append_delay_states,
    as_dead_time,
    as_lags,
    as_taps,
    get_register_layout,
    remove_delay_states,
    shift_inputs,
)
from latentgym.statespace.filtering import (
    FilterMatrices,
    FilterResult,
    Predictor,
    compute_log_likelihood,
    run_filter,
)
from latentgym.statespace.initial_state import estimate_initial_state
from latentgym.statespace.missing_inputs import impute_inputs, impute_tap_signals
from latentgym.statespace.python_control import make_state_space
from latentgym.statespace.square_root_filter import GainPlanner, make_excess_covariance
lazy from latentgym.statespace.torch_filter import TorchFilter


class Forecast(NamedTuple):
    """Expected outputs and their standard deviations, each (steps, m)."""

    mean: Array
    std: Array


def as_dynamics(A: ArrayLike, B: ArrayLike | None, C: ArrayLike, D: ArrayLike | None) -> dict[str, Array]:
    """Validated A, B, C and D; B = None means no inputs, and D = None no feedthrough."""
    n = len(as_matrix(A, "A"))
    B = as_matrix(np.zeros((n, 0)) if B is None else B, "B", rows=n)
    C = as_matrix(C, "C", columns=n)
    shape = len(C), B.shape[1]
    D = as_matrix(np.zeros(shape) if D is None else D, "D", *shape)
    return {"A": as_matrix(A, "A", n, n), "B": B, "C": C, "D": D}


class Immutable:
    """Copies and pickles go through the constructor, so they are validated and read-only too."""

    def __reduce__(self: Any) -> tuple[type, tuple[object, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True, eq=False, init=False, repr=False)
class InnovationModel(Immutable):
    """A state-space model in the form of its own steady Kalman filter::

        x[t+1]          = A x[t] + B (u[t] - u_offset) + K e[t] + drift
        y[t] - y_offset = C x[t] + D (u[t] - u_offset) + e[t],     cov(e) = innovation_cov

    `x[t]` is the predicted state, from samples before t; x = 0 is the operating point (`u_offset`,
    `y_offset`). `drift` is zero unless the outputs have a trend that no input can cancel.

    Attributes:
        input_delays: (p,) the dead time in samples that each input has to every output. The matrices describe the
            whole plant: the last states are one shift register per input. See `with_input_delays` and `core`.
        input_taps: the lags at which the plant reads its inputs, if it reads any input at several; else None.
            Each register is as long as its input's largest lag, and `input_delays` is the smallest. See `taps`.
        initial_mean, initial_excess_cov: the prior of x[0], without the delay states. The covariance is in
            excess of the steady one, so None starts the filter at the gain K.
        input_std, input_correlation: (p,) the AR(1) model that imputes a missing input. By default it is held.
        time_unit: in which summaries and plots show times. `dt` is in seconds.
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
        n, (m, p) = len(self.A), self.D.shape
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
            self._check_registers(core_order)

    def _check_registers(self, core_order: int) -> None:
        """Raise unless the states after `core_order` are shift registers that the plant reads only at its taps."""
        taps = self.taps
        expected_A, expected_B = append_delay_states(*remove_delay_states(self.A, self.B, taps), taps)
        must_be_zero = (
            self.A - expected_A,
            self.B - expected_B,
            self.C[:, core_order:],
            self.D[:, self.input_delays > 0],
            self.K[core_order:],
            self.drift[core_order:],
        )
        if not any(map(np.any, must_be_zero)):
            return
        has_taps = self.input_taps is not None
        argument = f"input_taps={taps}" if has_taps else f"input_delays={self.input_delays}"
        raise ValueError(
            f"{argument}, but the last {self.order - core_order} states are not their shift registers. "
            f"Build the model without delays, then call {'attach_registers' if has_taps else 'with_input_delays'}."
        )

    def __repr__(self) -> str:
        return f"InnovationModel(order={self.order}, inputs={self.input_names}, outputs={self.output_names})"

    @property
    def order(self) -> int:
        """The number of states, delay states included."""
        return len(self.A)

    @property
    def time_axis(self) -> TimeAxis:
        """The sample time in `time_unit`, with that unit's name; in samples if `dt` is None."""
        return make_time_axis(self.dt, self.time_unit)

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
        channels, lags = self.taps
        A, B = remove_delay_states(self.A, self.B, self.taps)
        n = len(A)
        names = self.input_names
        if self.input_taps is not None:
            names = tuple(f"{names[channel]}[t-{lag}]" for channel, lag in zip(channels, lags, strict=True))
        return replace(
            self,
            A=A,
            B=B,
            C=self.C[:, :n],
            D=np.where(lags == 0, self.D[:, channels], 0.0),
            K=self.K[:n],
            drift=self.drift[:n],
            u_offset=self.u_offset[channels],
            input_names=names,
            input_delays=np.zeros_like(lags),
            input_std=self.input_std[channels],
            input_correlation=self.input_correlation[channels],
            input_taps=None,
        )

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
        """(m, m): maps unit white noise to innovations."""
        return as_matrix(compute_covariance_root(self.innovation_cov), "noise_root")

    def get_predictor(self) -> Predictor:
        """Return the steady filter, in the user's units."""
        from_u = self.B - self.K @ self.D
        constant = self.drift - from_u @ self.u_offset - self.K @ self.y_offset
        return Predictor(self.A - self.K @ self.C, from_u, self.K, constant)

    @cached_property
    def filter_matrices(self) -> FilterMatrices:
        """The filter of `core`, for inputs measured from `u_offset`."""
        core = self.core
        system = np.vstack([np.column_stack([core.drift, core.A, core.B]), np.c_[core.y_offset, core.C, core.D]])
        steady = core.get_predictor()._replace(constant=core.drift - core.K @ core.y_offset)
        return FilterMatrices(system, steady, self._make_planner(system, corrections=False))

    @cached_property
    def correction_planner(self) -> GainPlanner:
        """A planner whose gains also give the expected state error and steady innovation."""
        return self._make_planner(self.filter_matrices.system, corrections=True)

    def _make_planner(self, system: Array, corrections: bool) -> GainPlanner:
        excess, core = self.initial_excess_cov, self.core
        factors = (np.zeros((0, core.order)),) if excess is None else compute_signed_factors(excess)
        noise = np.vstack([core.K @ self.noise_root, self.noise_root])
        return GainPlanner(system[:, 1:], noise, make_excess_covariance(*factors), corrections)

    def select_signals(self, data: Trajectory) -> tuple[Array, Array]:
        """Return `u` (T, p) and `y` (T, m) of a Trajectory, in the order of this model's channels."""
        if not isinstance(data, Trajectory):
            raise ValueError(f"Expected one Trajectory, not {type(data).__name__}; use lg.Trajectory(u=u, y=y).")
        return data.select(self.input_names, self.output_names)

    def estimate(self, data: Trajectory) -> Array:
        """Return the predicted states (T, n) of a Trajectory; row t uses samples before t."""
        u, y = self.select_signals(data)
        states = self._filter(*self.prepare_inputs(u), y).states
        if self.core is self:
            return states
        channels, lags = get_register_layout(self.taps)
        deviations = impute_inputs(u - self.u_offset, self.input_std, self.input_correlation)[0]
        return np.hstack([states, shift_inputs(deviations[:, channels], lags, fill_value=0.0)])

    def predict(self, data: Trajectory, horizon: int = 1) -> Array:
        """Return predictions (T, m) of a Trajectory; row t uses outputs up to t - `horizon` and inputs up to t."""
        u, y = self.select_signals(data)
        u, input_std = self.prepare_inputs(u)
        states = self._filter(u, input_std, y).states
        if (lead := min(as_count(horizon, "horizon") - 1, len(u))) > 0:
            states = propagate_ahead(self.core.A, states, u @ self.core.B.T + self.core.drift, lead)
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

    def check_sample_time(self, dt: float | None) -> None:
        """Raise if data with the sample time `dt` do not suit this model."""
        if self.dt and dt and abs(dt / self.dt - 1) > 0.02:
            raise ValueError(
                f"The model's sample time is {self.dt:g} s, but that of the data is {dt:g} s; resample them."
            )

    def forecast(self, data: Trajectory, u: ArrayLike | None = None, steps: int | None = None) -> Forecast:
        """Return the outputs after the end of the Trajectory `data`, under future inputs `u` (steps, p).

        With `steps` in place of `u`, the last input is held. The deviations count future noise and recent
        gaps, not the error of the model itself.
        """
        (past_u, y), core = self.select_signals(data), self.core
        if u is None:
            last = impute_inputs(past_u - self.u_offset, 0 * self.input_std, np.ones(past_u.shape[1]))[0][-1:]
            u = np.repeat(last + self.u_offset, as_count(steps, "steps (or give the future inputs u)"), axis=0)
        u = as_signal(u, "u", len(self.input_names))
        if steps not in (None, len(u)):
            raise ValueError(f"steps is {steps}, but u has {len(u)} rows; give one or the other.")
        inputs, input_std = self.prepare_inputs(np.vstack([past_u, u]))
        _, state, excess = self._filter(inputs[: len(y)], input_std[: len(y)], y)
        response = compute_observability(core.A, core.C, len(u))
        step_variances = np.sum((response @ (core.K @ self.noise_root)) ** 2, axis=2)
        variances = np.diag(self.innovation_cov) + np.cumsum(step_variances, axis=0) - step_variances
        variances += excess.compute_variances(response)
        return Forecast(self._run_open_loop(inputs[len(y) :], state), np.sqrt(variances.clip(0)))

    def simulate(self, u: ArrayLike, y: ArrayLike | None = None) -> Array:
        """Return the free run (T, m) under inputs `u` (T, p), with no noise and no measurements.

        It starts at `initial_mean` or, given the first few outputs `y` (k, m), at the posterior mean of the
        initial state. A model without inputs takes the number of steps for `u`.
        """
        if not self.input_names and np.ndim(u) == 0:
            u = np.zeros((as_count(u, "the number of steps"), 0))
        u, input_std = self.prepare_inputs(as_signal(u, "u", len(self.input_names)))
        start = self.initial_mean
        if y is not None:
            y = as_signal(y, "y", len(self.C))[: len(u)]
            start = estimate_initial_state(self.filter_matrices, start, u, input_std, y)
        return self._run_open_loop(u, start)

    def impulse_response(self, steps: int = 50) -> Array:
        """Return (steps, m, p): entry k is the output k samples after a unit pulse: D, C B, C A B, ..."""
        core = self.core
        m, tap_count = core.D.shape
        later = compute_observability(core.A, core.C, as_count(steps, "steps") - 1) @ core.B
        response = np.concatenate([core.D[None], later]).reshape(steps, m * tap_count)
        delayed = shift_inputs(response, np.tile(self.taps.lags, m), fill_value=0.0)
        return self.taps.sum_by_input(delayed.reshape(steps, m, tap_count))

    def frequency_response(self, omega: ArrayLike) -> Array:
        """Return complex gains (len(omega), m, p), with `omega` in rad/s, or in rad/sample if `dt` is None."""
        core, points = self.core, np.exp(1j * as_floats(omega, "omega").ravel() * (self.dt or 1.0))
        gains = np.array([core.C @ np.linalg.solve(z * np.eye(core.order) - core.A, core.B) for z in points])
        return self.taps.combine_responses(gains + core.D, points)

    def to_control(self) -> control.StateSpace:
        """Return the plant as a python-control StateSpace, in deviations from the operating point."""
        return make_state_space((self.A, self.B, self.C, self.D), self.dt, self.input_names, self.output_names)

    def to_torch(self, trainable: bool = False) -> torch.nn.Module:
        """Return the filter as a float64 module from u (batch, T, p) and y (batch, T, m) to `estimate` (batch, T, n).

        With `trainable`, A, B, C, D and K of `core` are its parameters.
        """
        import_optional("torch", "torch")
        return TorchFilter(self, trainable)

    def to_continuous(self) -> control.StateSpace:
        """Return the continuous-time plant whose zero-order-hold sampling is this one.

        python-control has no dead time, so the result holds it in the attribute `dead_time` (m, p), in seconds. Modes
        that the inputs do not drive are left out. Without a sample time, time is in samples.

        Raises:
            ValueError: if a real pole is negative, and too slow to stand for dead time.
        """
        core, taps, dt = self.core, self.taps, self.dt or 1.0
        *matrices, delays = convert_to_continuous(core.A, taps.sum_by_input(core.B), core.C, self.D, dt)
        plant = make_state_space(matrices, 0, self.input_names, self.output_names)
        # Two adjacent taps share a fractional dead time, in proportion to their effects.
        effects = np.abs(core.impulse_response(core.order + 1)).sum(axis=0)
        totals = taps.sum_by_input(effects)
        plant.dead_time = dt * (taps.sum_by_input(effects * taps.lags) / totals.clip(1e-300) + delays * (totals > 0))
        return plant

    def filter_to_control(self) -> control.StateSpace:
        """Return the steady filter as a python-control StateSpace from (u, y) to (yhat, x), in deviations."""
        F, from_u, K, _ = self.get_predictor()
        n, (m, p) = self.order, self.D.shape
        direct = np.zeros((m + n, p + m))
        direct[:m, :p] = self.D
        outputs = [f"{name}_hat" for name in self.output_names] + list(make_default_names("x", n))
        matrices = F, np.hstack([from_u, K]), np.vstack([self.C, np.eye(n)]), direct
        return make_state_space(matrices, self.dt, self.input_names + self.output_names, outputs)

    def prepare_inputs(self, u: Array) -> tuple[Array, Array]:
        """Return the imputed deviations (T, k) that reach `core` from the inputs `u` (T, p), and their errors."""
        deviations = u - self.u_offset if self.u_offset.any() or not u.flags.writeable else u
        return impute_tap_signals(deviations, self.input_std, self.input_correlation, self.taps)

    def _filter(self, u: Array, input_std: Array, y: Array) -> FilterResult:
        return run_filter(self.filter_matrices, self.initial_mean, u, input_std, y)

    def compute_outputs(self, states: Array, u: Array) -> Array:
        """From states of `core` (T, n), and inputs as `prepare_inputs` gives them."""
        y: Array = np.dot(states, np.ascontiguousarray(self.core.C.T))
        if self.D.any():
            y += u @ self.core.D.T
        if self.y_offset.any():
            y += self.y_offset
        return y

    def _run_open_loop(self, u: Array, start: Array) -> Array:
        states = u @ self.core.B.T + self.core.drift
        propagate_state(self.core.A, states, start)
        return self.compute_outputs(states, u)


def attach_registers(core: InnovationModel, taps: Taps, input_names: Sequence[str]) -> InnovationModel:
    """Return the model in which `core` reads the `taps` of one shift register per input.

    Args:
        core: a model without dead time that has k inputs, one per tap. Its `u_offset`, `input_std` and
            `input_correlation` repeat the values of each tap's input. Its input names are ignored.
        taps: the k taps.
        input_names: the names of the p inputs.

    Returns:
        A model with p inputs. Its states are those of `core`, then each input's register, up to its largest lag.

    Raises:
        ValueError: if `taps` are invalid, or if `core` has dead time, another number of inputs, feedthrough from
            a tap whose lag is not 0, or different offsets or imputation models among the taps of one input.
    """
    taps = as_taps(taps, "taps", len(input_names))
    _check_core(core, taps)
    A, B = append_delay_states(core.A, core.B, taps)
    delay_state_count = len(A) - core.order
    first_taps = taps.first_indices
    return replace(
        core,
        A=A,
        B=B,
        C=np.pad(core.C, ((0, 0), (0, delay_state_count))),
        D=core.D[:, first_taps],
        K=np.pad(core.K, ((0, delay_state_count), (0, 0))),
        drift=np.pad(core.drift, (0, delay_state_count)),
        u_offset=core.u_offset[first_taps],
        input_names=tuple(input_names),
        input_delays=taps.delays,
        input_std=core.input_std[first_taps],
        input_correlation=core.input_correlation[first_taps],
        input_taps=taps,
    )


def _check_core(core: InnovationModel, taps: Taps) -> None:
    """Raise unless the inputs of `core` can be the signals at `taps`."""
    if core.core is not core:
        raise ValueError(f"core has dead time of its own, with lags {core.taps.lags}; pass core.core.")
    if len(core.input_names) != len(taps.lags):
        raise ValueError(f"core has {len(core.input_names)} input(s), but needs one for each of {len(taps.lags)} taps.")
    if (has_delayed_feedthrough := core.D.any(axis=0) & (taps.lags > 0)).any():
        raise ValueError(
            f"D is nonzero for input(s) {taps.channels[has_delayed_feedthrough]} at lag(s) "
            f"{taps.lags[has_delayed_feedthrough]}, but only lag 0 may have feedthrough. Set that column of D to 0, "
            "and pass the term through a state."
        )
    first_of_same_input = taps.first_indices[taps.channels]
    for name in ("u_offset", "input_std", "input_correlation"):
        values = getattr(core, name)
        rounding_error = 1e-12 * np.abs(values).max(initial=0)
        if (np.abs(values - values[first_of_same_input]) > rounding_error).any():
            raise ValueError(
                f"core.{name}={values} differs among the taps of one input, with channels={taps.channels}; "
                "repeat each input's value for all of its taps."
            )
