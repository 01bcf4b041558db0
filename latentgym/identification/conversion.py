"""From a fitted realization to the model that the user gets."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_spectral_radius, invert_triangular, join_diagonal_blocks
from latentgym.core.riccati import solve_riccati
from latentgym.core.validation import Array, Indices
from latentgym.data.channels import make_default_names
from latentgym.identification.data.dataset import ChannelTransform, Dataset
from latentgym.identification.likelihood.bounds import MIN_FILTER_DECAY
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.realization import (
    Realization,
    change_basis,
    compute_whitened_predictor,
    find_principal_axes,
)
from latentgym.statespace.delays import Taps
from latentgym.statespace.equilibrium import solve_steady_state
from latentgym.statespace.model import InnovationModel, attach_registers
from latentgym.statespace.uncertainty import ModelUncertainty

INITIAL_STATE_SCALE = 3.0  # the prior of x[0], in standard deviations of the states on the training data
MAX_OPERATING_POINT_DISTANCE = 3.0  # standard deviations from the data's mean; a farther equilibrium is a trend


class ModelContext(NamedTuple):
    """What a model takes from its data.

    Attributes:
        transform: relates the dataset's channels to the user's.
        taps: of the user's inputs. One that is not in the dataset has a single tap, which the model does not read.
        input_correlation: of each of the user's inputs, at lag one.
        sample_count: the rows behind the model.
        keeps_basis: False puts the states on their principal axes.
        min_order: a smaller model gets further states that stay zero.
    """

    transform: ChannelTransform
    taps: Taps
    input_correlation: Array
    sample_count: int
    keeps_basis: bool = False
    min_order: int = 1

    @property
    def from_user(self) -> Array:
        """The map from the user's taps and outputs, less their means, to the inputs and outputs of the realization."""
        transform = self.transform
        read_taps = self.find_read_taps()[0]
        from_taps = np.eye(len(self.taps.channels))[read_taps] / transform.scale[self.taps.channels[read_taps], None]
        from_outputs = transform.from_user[len(transform.kept_inputs) :, len(transform.input_names) :]
        return join_diagonal_blocks(from_taps, from_outputs)

    @property
    def to_outputs(self) -> Array:
        """The map from the realization's outputs to the user's, less their means."""
        return self.transform.to_user[len(self.transform.input_names) :, len(self.transform.kept_inputs) :]

    def find_read_taps(self) -> tuple[Indices, Indices]:
        """Return, for each input of the realization, its index in `taps` and the dataset's input behind it."""
        taps, inputs = np.nonzero(self.taps.channels[:, None] == self.transform.kept_inputs)
        return taps, inputs


class _OperatingPoint(NamedTuple):
    state: Array  # (n,)
    signals: Array  # the dataset's inputs and outputs
    drift: Array  # (n,): what remains of x[t+1] - x[t]


class _Coordinates(NamedTuple):
    """The user's state is `axes @ (x - point.state)`."""

    point: _OperatingPoint
    axes: Array
    tap_channels: Indices  # the dataset's input behind each input of the realization


def make_context(
    dataset: Dataset, transform: ChannelTransform, taps: Taps, keeps_basis: bool = False, min_order: int = 1
) -> ModelContext:
    """Return the context of a model that reads the `taps` of the dataset's inputs."""
    is_unread = np.ones(len(transform.input_names), dtype=bool)
    is_unread[transform.kept_inputs] = False
    unread = np.flatnonzero(is_unread)
    channels = np.concatenate((transform.kept_inputs[taps.channels], unread))
    lags = np.concatenate((taps.lags, np.zeros_like(unread)))
    order = np.argsort(channels, kind="stable")
    user_taps = Taps(channels[order], lags[order])
    correlation = transform.scatter_inputs(dataset.input_correlation, 1)
    return ModelContext(transform, user_taps, correlation, len(dataset), keeps_basis, min_order)


def convert_to_model(model: Realization, sample: Array, context: ModelContext) -> InnovationModel:
    """Return `model` in the user's channels and units, with its state measured from an operating point.

    Args:
        model: in the dataset's units.
        sample: rows whose Gram matrix is the second moment of its (1, x, u) on the data.
        context: the user's channels, and the choice of basis.
    """
    transform = context.transform
    channels = context.taps.channels
    point, axes, _ = _choose_coordinates(model, sample, context)
    states = _center_states(sample, point.state) @ axes.T
    has_separate_plant = model.plant_order is not None
    model = change_basis(model._replace(plant_order=None), axes, axes.T)
    if has_separate_plant:  # an integrating plant needs a gain to forget its start
        model = _add_forgetting_gain(model, context.sample_count)

    from_user = context.from_user
    to_outputs = context.to_outputs
    from_taps = from_user[: model.p, : len(channels)]
    from_outputs = from_user[model.p :, len(channels) :]
    offsets = transform.restore_units(point.signals)
    root = to_outputs @ model.root
    has_delays = bool(context.taps.lags.any())
    core = InnovationModel(
        A=model.A,
        B=model.B @ from_taps,
        C=to_outputs @ model.C,
        D=to_outputs @ model.D @ from_taps,
        K=model.K @ from_outputs,
        innovation_cov=root @ root.T,
        u_offset=offsets[channels],
        y_offset=offsets[len(transform.input_names) :],
        drift=axes @ point.drift,
        dt=transform.dt,
        input_names=make_default_names("u", len(channels)) if has_delays else transform.input_names,
        output_names=transform.output_names,
        initial_excess_cov=INITIAL_STATE_SCALE**2 * (states.T @ states) + np.eye(model.order),
        input_std=transform.scale[channels],
        input_correlation=context.input_correlation[channels],
        time_unit=transform.time_unit,
    )
    return attach_registers(core, context.taps, transform.input_names) if has_delays else core


def _add_forgetting_gain(model: Realization, sample_count: int) -> Realization:
    """Return the output-normal `model` with the Kalman gain for a little noise on each state, if its filter is slow.

    Unlike a bound on the filter's poles, this also works where two integrators reach the outputs only as a sum.
    """
    whitened, F = compute_whitened_predictor(model)
    if compute_spectral_radius(F) <= 1 - min(MIN_FILTER_DECAY / sample_count, 0.1):
        return model
    model = model.copy()
    noise = model.noise[: model.order]
    covariance = noise @ noise.T + MIN_FILTER_DECAY**2 / sample_count * np.eye(model.order)
    noise[:] = solve_riccati(model.A.T, whitened.T, covariance, np.eye(model.m), noise).gain.T
    return model


def convert_errors(
    errors: ParameterErrors, model: Realization, sample: Array, context: ModelContext
) -> ModelUncertainty:
    """Return the `errors` of `model` as the uncertainty of `convert_to_model(model, sample, context)`."""
    point, axes, tap_channels = _choose_coordinates(model, sample, context)
    to_rows = join_diagonal_blocks(axes, context.to_outputs)
    # The map from the user's (1, x, u, e) to the realization's (1, x, u, w).
    whitening = join_diagonal_blocks(np.eye(model.p), invert_triangular(model.root, lower=True))
    from_signals = join_diagonal_blocks(np.ones((1, 1)), axes.T, whitening @ context.from_user)
    from_signals[1 : -model.m, 0] = np.append(point.state, point.signals[tap_channels])
    left = to_rows @ errors.left
    right = from_signals.T @ errors.right
    return ModelUncertainty(left, right, _make_square_root(errors.root))


def _make_square_root(root: Array) -> Array:
    """Return a (k, k) root of the same covariance as `root` (k, rank)."""
    size, rank = root.shape
    if rank <= size:
        return np.pad(root, ((0, 0), (0, size - rank)))
    return np.asarray(np.linalg.qr(root.T, mode="r").T)


def _center_states(sample: Array, state: Array) -> Array:
    """Return the columns of x - `state`, from those of (1, x, u) in `sample`."""
    return np.asarray(sample[:, 1 : 1 + len(state)] - sample[:, :1] * state)


def _choose_coordinates(model: Realization, sample: Array, context: ModelContext) -> _Coordinates:
    """With each state's size on an axis of its own, a huge state cannot dominate others in a controller's weights."""
    n = model.order
    input_count = len(context.transform.kept_inputs)
    tap_channels = context.find_read_taps()[1]
    first_taps = np.searchsorted(tap_channels, np.arange(input_count))
    if model.origin is None:
        # At rest, all taps of an input have the same value.
        input_columns = model.matrix[:, 1 + n : -model.m] @ np.eye(input_count)[tap_channels]
        system = np.concatenate((model.matrix[:, : 1 + n], input_columns), axis=1)
        mean = sample[:, 0] @ sample
        point = _find_operating_point(system, np.concatenate((mean[: 1 + n], mean[1 + n + first_taps])), n)
    else:
        signals = np.concatenate((model.origin[first_taps], model.origin[model.p :]))
        point = _OperatingPoint(np.zeros(n), signals, np.zeros(n))
    axes = np.eye(n) if context.keeps_basis else find_principal_axes(model, _center_states(sample, point.state))
    padded_axes = np.eye(max(n, context.min_order), n) @ axes
    return _Coordinates(point, padded_axes, tap_channels)


def _find_operating_point(system: Array, mean: Array, n: int) -> _OperatingPoint:
    """Return the equilibrium of `system` nearest the data, or else their `mean` (1, x, u) with the drift there.

    An integrator's drift goes into the input offset.
    """
    state, u = mean[1 : 1 + n], mean[1 + n :]
    following = system @ mean
    y = following[n:]
    drift = following[:n] - state
    at_mean = _OperatingPoint(state, np.concatenate((u, y)), drift)
    if not n:
        return at_mean

    # The shift of (x, u) that cancels the drift, and brings (y, u) closest to the dataset's mean, which is 0.
    target = -np.concatenate((y, u))[:, None]
    shift = solve_steady_state(system[:, 1:], drift[:, None], np.eye(len(target)), target)[:, 0]
    change = system[:, 1:] @ shift
    signals = at_mean.signals + np.concatenate((shift[n:], change[n:]))
    remaining_drift = np.abs(change[:n] - shift[:n] + drift).max()
    tolerance = 1e-6 * np.abs(drift).max() + 1e-12 * np.abs(shift).max()
    if np.abs(signals).max() > MAX_OPERATING_POINT_DISTANCE or remaining_drift > tolerance:
        return at_mean
    return _OperatingPoint(state + shift[:n], signals, np.zeros(n))
