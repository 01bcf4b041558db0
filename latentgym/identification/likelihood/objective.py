"""What the optimiser minimises: -2 log-likelihood, computed from the moments or from the samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array
from latentgym.identification.likelihood.criterion import compute_penalty
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.realization import Realization


class Evaluation(NamedTuple):
    """A model and its cost.

    Attributes:
        model: in output-normal form, with the innovation covariance of its residuals.
        cost: -2 log-likelihood, up to a constant.
        sample: (rows, 1 + n + p), whose Gram matrix is the second moment of (1, x, u).
    """

    model: Realization
    cost: float
    sample: Array

    @property
    def states(self) -> Array:
        """(rows, n): the columns of x in `sample`."""
        return self.sample[:, 1 : 1 + self.model.order]


class Linearization(NamedTuple):
    """cost(step) is about cost + 2 gradient' step + step' information step."""

    directions: Directions
    gradient: Array
    information: Array  # Fisher's: the inverse of the covariance of the parameters


class Objective(ABC):
    """The cost of a model on one dataset.

    Attributes:
        count: the number of scored samples.
        redundancy: see `Dataset`.
        has_free_covariance: whether the innovation covariance lacks a closed form, and so is a parameter.
    """

    count: int
    redundancy: float
    has_free_covariance = False

    @abstractmethod
    def evaluate(self, model: Realization) -> Evaluation:
        """Return the cost of `model`. Raises LinAlgError if its filter is unstable."""

    @abstractmethod
    def linearize(self, directions: Directions) -> Linearization:
        """Return the gradient and the information matrix at `directions.model`."""

    @abstractmethod
    def estimate_step_work(self, order: int) -> float:
        """Return the multiplications in one iteration of the optimiser on a joint model of that order."""

    def try_evaluate(self, build: Callable[..., Realization], *arguments: object) -> Evaluation | None:
        """Return `evaluate(build(*arguments))`, or None for a candidate that has no working filter."""
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                evaluation = self.evaluate(build(*arguments))
        except np.linalg.LinAlgError, FloatingPointError, NotStabilisableError:
            return None
        return evaluation if np.isfinite(evaluation.cost) else None

    def compute_penalty(self, evaluation: Evaluation) -> float:
        """Return what the model-selection criterion adds to the cost."""
        model = evaluation.model
        # A joint model gives each state to both plant and noise, so a Box-Jenkins model pays for its larger block.
        state_count = max(block.stop - block.start for block in model.blocks)
        return compute_penalty(model.parameter_count, state_count * self.redundancy**2, self.count, model.m)

    def compute_score(self, evaluation: Evaluation | None) -> float:
        """Return the penalised cost; lower is better."""
        return np.inf if evaluation is None else evaluation.cost + self.compute_penalty(evaluation)
