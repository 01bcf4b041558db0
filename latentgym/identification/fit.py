"""What every method returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array, Indices
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.realization import Realization
from latentgym.identification.likelihood.stability import Version
from latentgym.identification.options import Constraints
from latentgym.statespace.delays import Taps
from latentgym.statespace.uncertainty import Estimate


class OrderEvidence(NamedTuple):
    """How a method chose its sizes.

    Attributes:
        history: the lags of its regression.
        max_lag: the most lags that it tried.
        orders: the orders that it scored.
        scores: their penalised -2 log-likelihood, above the best.
        singular_values: the strength of each hidden unit, where noise alone reaches about 1.
    """

    history: int
    max_lag: int
    orders: Indices = np.zeros(0, dtype=np.int64)
    scores: Array = np.zeros(0)
    singular_values: Array = np.zeros(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """One method's model of a `Dataset`.

    Attributes:
        method: the method's name.
        model: has one input for each of the `taps`.
        sample: rows whose Gram matrix is the second moment of (1, x, u) on the data.
        taps: the input and the lag that each input of `model` reads.
        parameter_count: the number of parameters; under a prior, their effective number.
        status: why the optimiser stopped.
        evidence: how the sizes were chosen.
        estimate_errors: computes the errors of `model.matrix`, which is too costly to do for every candidate.
        list_alternatives: likewise computes the method's other models that the data allow.
        remove_level_shifts: returns the record without the level shifts that the method found, and the same plant with
            the noise model of that record; None if there are none.
        resting_outputs: the indices of those that are taken to start at rest.
        is_sparse: whether zeros in `model.matrix` separate the paths, so that its basis must stay as it is.
        dead_time: (m, p) in samples, if the method estimates it.
        stabilize: computes `stable_version`.
        refit: makes the final fit of a method that has won, to these rows or more; None if that is the plain method.
        notes: what the user should know.
    """

    method: str
    model: Realization
    sample: Array
    taps: Taps
    parameter_count: float
    status: Status
    evidence: OrderEvidence
    estimate_errors: Callable[[], ParameterErrors | None] = field(repr=False)
    list_alternatives: Callable[[], list[WeightedFit]] = field(default=list, repr=False)
    remove_level_shifts: Callable[[], tuple[Fit, Dataset] | None] = field(default=lambda: None, repr=False)
    resting_outputs: tuple[int, ...] = ()
    is_sparse: bool = False
    dead_time: Estimate | None = None
    stabilize: Callable[[], Fit | None] | None = field(default=None, repr=False)
    refit: Method | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()

    @property
    def is_stable(self) -> bool:
        """Whether no pole is outside the unit circle, but for rounding."""
        return compute_spectral_radius(self.model.A) <= 1 + 1e-9

    @cached_property
    def stable_version(self) -> Fit | None:
        """The best stable model, if this one is significantly unstable."""
        return None if self.stabilize is None else self.stabilize()

    def change_versions(self, change: Callable[[Fit], Fit]) -> Fit:
        """Return `change(self)`, whose stable version gets the same change."""

        def stabilize() -> Fit | None:
            return None if self.stable_version is None else change(self.stable_version)

        return change(self) if self.stabilize is None else replace(change(self), stabilize=stabilize)


class WeightedFit(NamedTuple):
    """An alternative to a fit.

    Attributes:
        fit: of the same record, or of its first rows.
        weight: the probability that it is the right one.
        has_own_errors: whether its parameters' errors count too, and not only its difference from the fit.
    """

    fit: Fit
    weight: float
    has_own_errors: bool = False


def convert_version(version: Version, make_fit: Callable[[Version], Fit]) -> Fit:
    """Return `make_fit(version)`, whose stable version is made in the same way at first use."""

    def stabilize() -> Fit | None:
        stable = None if version.stabilize is None else version.stabilize()
        return None if stable is None else make_fit(stable)

    return make_fit(version) if version.stabilize is None else replace(make_fit(version), stabilize=stabilize)


type Method = Callable[[Dataset, Constraints], Fit]
