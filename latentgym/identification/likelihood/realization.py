"""The model as the stages handle it: one matrix in the dataset's units, without validation."""

from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_cholesky, compute_gramian, compute_triangular_factor, invert_triangular
from latentgym.core.validation import Array, Mask

EXACT_RESOLUTIONS = 10.0
MAX_EXACT_DEVIATION = 1e-3  # of the signal's


class Realization(NamedTuple):
    """(x[t+1], y[t]) = matrix @ (1, x[t], u[t], w[t]), where w is unit white noise.

    matrix = [drift     A  B  K root]
             [y_offset  C  D    root]      root is lower triangular, with a positive diagonal

    In a joint model, inputs and noise drive every state. In a Box-Jenkins model the inputs alone drive the
    first `plant_order` states, and the noise alone drives the rest.
    """

    matrix: Array
    order: int
    feedthrough: Mask  # (p,): the columns of D that are free
    origin: Array | None  # a fixed operating point (u, y), or None if the offsets are free
    plant_order: int | None = None  # None for a joint model

    @property
    def p(self) -> int:
        """The number of inputs."""
        return len(self.feedthrough)

    @property
    def m(self) -> int:
        """The number of outputs."""
        return len(self.matrix) - self.order

    @property
    def A(self) -> Array:
        """(n, n). Like B, C, D, `noise` and `root`, it is a view of `matrix`."""
        return self.matrix[: self.order, 1 : 1 + self.order]

    @property
    def B(self) -> Array:
        """(n, p)."""
        return self.matrix[: self.order, 1 + self.order : -self.m]

    @property
    def C(self) -> Array:
        """(m, n)."""
        return self.matrix[self.order :, 1 : 1 + self.order]

    @property
    def D(self) -> Array:
        """(m, p)."""
        return self.matrix[self.order :, 1 + self.order : -self.m]

    @property
    def noise(self) -> Array:
        """[K root; root], (n + m, m)."""
        return self.matrix[:, -self.m :]

    @property
    def root(self) -> Array:
        """(m, m): the Cholesky factor of the innovation covariance."""
        return self.matrix[self.order :, -self.m :]

    @property
    def K(self) -> Array:
        """(n, m): the steady predictor gain."""
        return np.asarray(self.noise[: self.order].dot(invert_triangular(self.root, lower=True)))

    @property
    def noise_states(self) -> slice:
        """The states that the noise drives."""
        return slice(self.plant_order or 0, self.order)

    @property
    def blocks(self) -> list[slice]:
        """The sets of states that a change of basis may mix."""
        return [self.noise_states] if not self.plant_order else [slice(0, self.plant_order), self.noise_states]

    @property
    def parameter_count(self) -> int:
        """The number that data can determine, with the offsets."""
        input_driven = self.order if self.plant_order is None else self.plant_order
        noise_driven = self.order - (self.plant_order or 0)
        per_output = self.order + noise_driven + 1 + int(np.count_nonzero(self.feedthrough))
        return self.m * per_output + self.p * input_driven

    def copy(self) -> Realization:
        """Return the model with a `matrix` of its own."""
        return Realization(self.matrix.copy(), *self[1:])


def assemble_realization(
    A: Array, B: Array, C: Array, D: Array, noise: Array, feedthrough: Mask, origin: Array | None
) -> Realization:
    """Return the joint model whose operating point is `origin`, or the dataset's mean."""
    dynamics = np.concatenate((np.concatenate((A, B), axis=1), np.concatenate((C, D), axis=1)))
    matrix = np.concatenate((np.zeros((len(noise), 1)), dynamics, noise), axis=1)
    return anchor_to_origin(Realization(matrix, len(A), feedthrough, origin))


def is_exact_model(model: Realization, resolution: Array) -> bool:
    """Return whether the model's innovations are no more than rounding at the `resolution` (p + m,) would cause."""
    deviations = np.linalg.norm(model.root, axis=1)
    if deviations.max() > MAX_EXACT_DEVIATION:
        return False
    from_inputs = (np.abs(model.C @ model.B) + np.abs(model.D)) @ resolution[: model.p]
    return bool((deviations < EXACT_RESOLUTIONS * (resolution[model.p :] + from_inputs)).all())


def anchor_to_origin(model: Realization) -> Realization:
    """Return `model` with the constants that make x = 0 at its `origin` an equilibrium; unchanged if it has none."""
    origin = model.origin
    if origin is None:
        return model
    model = model.copy()
    model.matrix[:, 0] = -model.matrix[:, 1 + model.order : -model.m].dot(origin[: model.p])
    model.matrix[model.order :, 0] += origin[model.p :]
    return model


def change_basis(model: Realization, forward: Array, back: Array) -> Realization:
    """Return `model` with the state `forward @ x`, from which `back` recovers x. Either may truncate."""
    n = model.order
    rows = np.concatenate((forward.dot(model.matrix[:n]), model.matrix[n:]))
    matrix = np.concatenate((rows[:, :1], rows[:, 1 : 1 + n].dot(back), rows[:, 1 + n :]), axis=1)
    return model._replace(matrix=matrix, order=len(forward))


def scale_noise(model: Realization, scale: Array) -> Realization:
    """Return `model` with the noise `scale @ w`, for lower-triangular `scale` (m, m). K is unchanged."""
    model = model.copy()
    noise = model.noise.dot(scale)
    model.noise[:] = noise * np.sign(noise[model.order :].diagonal())
    return model


def compute_whitened_predictor(model: Realization, diagonal_only: bool = True) -> tuple[Array, Array]:
    """Return root^-1 C, and F = A - K C: by default only its blocks on the diagonal, which hold its poles."""
    whitened = invert_triangular(model.root, lower=True).dot(model.C)
    F = model.A - model.noise[: model.order].dot(whitened)
    if diagonal_only and model.plant_order:
        F[model.noise_states, : model.plant_order] = 0.0
    return whitened, F


def normalize_basis(model: Realization, sample_count: int) -> Realization:
    """Return `model` in output-normal form: a unit of state error costs, over time, a unit of whitened error.

    Raises LinAlgError if the predictor is unstable.
    """
    if not model.order:
        return model
    whitened, F = compute_whitened_predictor(model)
    weight = whitened.T.dot(whitened)
    if model.plant_order:
        plant, noise = model.blocks
        weight[plant, noise] = weight[noise, plant] = 0.0
    gramian = compute_gramian(F * (1 - 0.5 / sample_count), weight)  # the discount admits integrators
    ridge = 1e-24 * gramian.trace() + 1e-300  # for an unobservable state
    gramian.flat[:: model.order + 1] = gramian.diagonal() * (1 + 1e-14) + ridge
    forward = compute_cholesky(gramian)
    return change_basis(model, forward, invert_triangular(forward))


def find_principal_axes(model: Realization, states: Array) -> Array:
    """Return the orthogonal matrix (n, n) to the principal axes of the sample `states` (k, n), block by block.

    In output-normal form, the last axis of a block matters least: dropping it is a balanced truncation.
    """
    axes = np.zeros((model.order, model.order))
    for block in model.blocks:
        if block.stop > block.start:
            axes[block, block] = np.linalg.svd(compute_triangular_factor(states[:, block]))[2]
    outputs = model.C.dot(axes.T)
    # The sign of an axis is arbitrary, so its largest effect on an output is made positive.
    largest_effects = outputs[np.abs(outputs).argmax(axis=0), np.arange(model.order)]
    return np.asarray(axes * np.copysign(1.0, largest_effects)[:, None])
