"""How close an estimator comes to the true Kalman filter, or else to the outputs and the ground truth."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latentgym.estimators.base import Estimator
from latentgym.evaluation.metrics import compute_excess_error, count_parameters
from latentgym.evaluation.probes import START_UP_STEPS, StateProbe
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.statespace.holdout import compute_fit_percent, compute_known_mean

TRACE_SLICE = np.s_[:300, :4]  # the samples and channels that are kept for plots


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The measure that scores predictions and states on new runs.

    Attributes:
        start_up: The number of initial samples of each run that are not scored.
        keep_traces: Whether to add `traces`: the first samples of the reference and of its estimate.
    """

    start_up: int = START_UP_STEPS
    keep_traces: bool = False

    def __call__(self, trial: Trial) -> Scorer:
        """Collect the test runs of `trial`, and return the function that scores an estimator on them."""
        probe = StateProbe(trial, self.start_up)
        true_filter = probe.true_filter
        y = probe.stack_features(probe.test_runs, lambda run: run.y)
        optimal = probe.stack_features(probe.test_runs, true_filter.predict) if true_filter else y

        def score_estimator(estimator: Estimator) -> dict[str, Any]:
            predictions = probe.stack_features(probe.test_runs, estimator.predict)
            if not np.isfinite(predictions).all():
                raise ValueError("Its predictions are not finite.")
            scores: dict[str, Any] = {"prediction_fit": compute_known_mean(compute_fit_percent(y, predictions))}
            if true_filter is not None:
                model = true_filter.model_
                scores["excess_error"] = compute_excess_error(predictions, optimal, model.innovation_cov)
                scores["error_ratio"] = float(np.mean((y - predictions) ** 2) / np.mean((y - optimal) ** 2))
                scores["statistical_limit"] = count_parameters(model) / trial.steps

            if probe.test_states is None:
                scores["state_size"] = estimator.estimate(probe.test_runs[0][:2]).shape[1]
                traces = (y, predictions)
            else:
                scores |= vars(probe.score_encoder(estimator.estimate))
                traces = (probe.test_states, scores.pop("recovered"))
            if self.keep_traces:
                scores["traces"] = tuple(trace[TRACE_SLICE] for trace in traces)
            return scores

        return score_estimator
