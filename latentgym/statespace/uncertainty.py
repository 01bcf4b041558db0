"""The models that the data allow: a mixture of the fitted model and its alternatives, each with Gaussian errors."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.validation import Array, Indices
from latentgym.statespace.checks import ModelChecks
from latentgym.statespace.model import InnovationModel


class Estimate(NamedTuple):
    """Values and their standard deviations, of equal shape."""

    mean: Array
    std: Array


@dataclass(frozen=True, eq=False)
class ModelError:
    """Dynamics beyond the model's order, as a further term in its innovation.

    With s the past (u, y) through a first-order lag at each of the `poles`, that term is
    `to_outputs @ (mean + root @ Z).T @ s`, where Z is standard normal. Here u is the p inputs of the model's core,
    one per tap.
    """

    poles: Array  # (J,)
    mean: Array  # (J (p + m), r)
    root: Array  # (J (p + m), k)
    to_outputs: Array  # (m, r)


@dataclass(frozen=True, eq=False)
class Alternative:
    """A model that the data cannot tell from the fitted one. Its order and its taps may differ.

    Attributes:
        model: with the same channels.
        weight: the probability that it is the right one.
        uncertainty: the errors of its parameters. With None, they count as being as large as the fitted model's.
    """

    model: InnovationModel
    weight: float
    uncertainty: ModelUncertainty | None = None


@dataclass(frozen=True, eq=False)
class ModelUncertainty:
    """The error of [drift A B K; y_offset C D 0] of a model's core is `(left * (root @ z)) @ right.T`, z ~ N(0, I).

    Here n and p count the states and the inputs of the core, which has one input per tap.

    Attributes:
        left: (n + m, k).
        right: (1 + n + p + m, k).
        root: (k, k).
        alternatives: their weights sum to less than 1.
        unidentified_inputs: the indices of the inputs that never moved independently, so that any effect is possible.
        checks: what the training data say about the model as a whole.
        model_error: further dynamics on which a controller is checked.
    """

    left: Array
    right: Array
    root: Array
    alternatives: tuple[Alternative, ...] = ()
    unidentified_inputs: tuple[int, ...] = ()
    checks: ModelChecks = ModelChecks()
    model_error: ModelError | None = None

    def compute_changes(self, noise: Array) -> Array:
        """Return the errors (..., n + m, 1 + n + p + m) for the values `noise` (..., k) of z."""
        return np.asarray((self.left * (noise @ self.root.T)[..., None, :]) @ self.right.T)


class Draws(NamedTuple):
    """The draws that fall on one model of the mixture: `perturb_model(model, uncertainty, row)` for each row."""

    model: InnovationModel
    uncertainty: ModelUncertainty
    noise: Array  # (count, k)


def make_exact_uncertainty(model: InnovationModel) -> ModelUncertainty:
    """Return the uncertainty of a model without errors."""
    n = model.core.order
    m, p = model.core.D.shape
    return ModelUncertainty(np.zeros((n + m, 1)), np.zeros((1 + n + p + m, 1)), np.zeros((1, 1)))


def add_gain_errors(model: InnovationModel, uncertainty: ModelUncertainty, relative_std: Array) -> ModelUncertainty:
    """Return `uncertainty` with an independent factor on the effect of each tap, of deviation `relative_std` (p,)."""
    core = model.core
    columns = np.eye(len(uncertainty.right), len(relative_std), -1 - core.order)
    return replace(
        uncertainty,
        left=np.hstack([uncertainty.left, np.vstack([core.B, core.D])]),
        right=np.hstack([uncertainty.right, columns]),
        root=block_diag(uncertainty.root, np.diag(relative_std)),
    )


def list_gaussian_components(
    model: InnovationModel, uncertainty: ModelUncertainty
) -> list[tuple[InnovationModel, ModelUncertainty, float]]:
    """Return each model that has errors of its own, with those errors and their weight. The weights sum to 1.

    The mean square error of any response is the weighted sum of their variances, plus the weighted squares of each
    alternative's difference from `model` (Buckland, Burnham and Augustin, Biometrics 53, 1997).
    """
    others = [(each.model, each.uncertainty, each.weight) for each in uncertainty.alternatives if each.uncertainty]
    return [(model, uncertainty, 1 - sum(weight for *_, weight in others)), *others]


def perturb_model(model: InnovationModel, uncertainty: ModelUncertainty, noise: Array) -> InnovationModel:
    """Return `model` moved by `noise` (k,) standard deviations."""
    core = model.core
    change = uncertainty.compute_changes(noise)
    m, n = core.C.shape
    drift, A, B, K = np.split(change[:n], [1, 1 + n, -m], axis=1)
    offset, C, D, _ = np.split(change[n:], [1, 1 + n, -m], axis=1)
    moved = replace(
        core,
        A=core.A + A,
        B=core.B + B,
        C=core.C + C,
        D=core.D + D * core.D.any(axis=0),
        K=core.K + K,
        drift=core.drift + drift[:, 0],
        y_offset=core.y_offset + offset[:, 0],
    )
    return model.with_core(moved)


def draw_errors(
    model: InnovationModel, uncertainty: ModelUncertainty, count: int, rng: np.random.Generator
) -> list[Draws]:
    """Return `count` draws from the mixture, grouped by model. Both `sample_models` and the controllers use them."""
    weights = [each.weight for each in uncertainty.alternatives]
    counts = _divide_count(count, np.array([1 - sum(weights), *weights]), rng)
    # The fitted model's draws also carry the variance that is assumed for alternatives without errors of their own.
    scale = np.sqrt(list_gaussian_components(model, uncertainty)[0][2] / (1 - sum(weights)))
    groups = [Draws(model, uncertainty, scale * rng.standard_normal((counts[0], len(uncertainty.root))))]
    for alternative, draw_count in zip(uncertainty.alternatives, counts[1:], strict=True):
        errors = alternative.uncertainty or make_exact_uncertainty(alternative.model)
        groups.append(Draws(alternative.model, errors, rng.standard_normal((draw_count, len(errors.root)))))
    return [group for group in groups if len(group.noise)]


def sample_models(
    model: InnovationModel, uncertainty: ModelUncertainty, count: int, seed: int | None
) -> list[InnovationModel]:
    """Return the models of `draw_errors`, in random order."""
    rng = np.random.default_rng(seed)
    groups = draw_errors(model, uncertainty, count, rng)
    models = [perturb_model(each.model, each.uncertainty, noise) for each in groups for noise in each.noise]
    return [models[index] for index in rng.permutation(count)]


def _divide_count(count: int, weights: Array, rng: np.random.Generator) -> Indices:
    """Return counts in proportion to `weights`. Systematic sampling keeps each within 1 of its expectation."""
    positions = (np.arange(count) + rng.random()) / count
    return np.bincount(np.searchsorted(np.cumsum(weights[:-1]), positions), minlength=len(weights))
