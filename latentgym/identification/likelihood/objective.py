"""What the optimiser minimises: -2 log-likelihood, computed from the moments or from the samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from latentgym.core.riccati import NotStabilisableError
from latentgym.core.validation import Array
from latentgym.identification.budget import WorkBudget
from latentgym.identification.likelihood.criterion import compute_penalty
from latentgym.identification.likelihood.directions import Directions
from latentgym.identification.likelihood.realization import Realization


class Evaluation(NamedTuple):
    model: Realization  # in output-normal form, with the innovation covariance of its residuals
    cost: float  # -2 log-likelihood, up to a constant
    sample: Array  # (rows, 1 + n + p), whose Gram matrix is the second moment of (1, x, u)

    @property
    def states(self) -> Array:
        return self.sample[:, 1 : 1 + self.model.order]


class Linearization(NamedTuple):
    """cost(step) is about cost + 2 gradient' step + step' information step."""

    directions: Directions
    gradient: Array
    information: Array  # Fisher's: the inverse of the covariance of the parameters


class Objective(ABC):
    count: int  # of scored samples
    redundancy: float  # see `Dataset`
    has_free_covariance = False  # whether the innovation covariance lacks a closed form
    budget: WorkBudget

    @abstractmethod
    def evaluate(self, model: Realization) -> Evaluation:
        """Return the cost of `model`. Raises LinAlgError if its filter is unstable."""

    @abstractmethod
    def linearize(self, directions: Directions) -> Linearization:
        """Return the gradient and the information matrix at `directions.model`."""

    def try_evaluate(self, build: Callable[..., Realization], *arguments: object) -> Evaluation | None:
        """Return `evaluate(build(*arguments))`, or None for a candidate that has no working filter."""
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                evaluation = self.evaluate(build(*arguments))
        except np.linalg.LinAlgError, FloatingPointError, NotStabilisableError:
            return None
        return evaluation if np.isfinite(evaluation.cost) else None

    def compute_penalty(self, evaluation: Evaluation) -> float:
        model = evaluation.model
        # A joint model gives each state to both plant and noise, so a Box-Jenkins model pays for its larger block.
        state_count = max(block.stop - block.start for block in model.blocks)
        if model.effective_parameters is not None:  # the evidence has already charged for them
            state_count = 0
        return compute_penalty(model.parameter_count, state_count * self.redundancy**2, self.count, model.m)

    def compute_score(self, evaluation: Evaluation | None) -> float:
        """Return the penalised cost; lower is better."""
        return np.inf if evaluation is None else evaluation.cost + self.compute_penalty(evaluation)
