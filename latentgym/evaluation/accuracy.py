"""How close an estimator comes to the true Kalman filter, or else to the outputs and the ground truth."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from latentgym.estimators.base import Estimator
from latentgym.evaluation.metrics import compute_excess_error, count_parameters
from latentgym.evaluation.probes import START_UP_STEPS, StateProbe
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.statespace.holdout import compute_fit_percent, compute_known_mean

TRACE_SHAPE = np.s_[:300, :4]


@dataclass(frozen=True)
class Accuracy:
    """Scores predictions and states on fresh runs, after the filters' start-up."""

    start_up: int = START_UP_STEPS
    keep_traces: bool = False

    def __call__(self, trial: Trial) -> Scorer:
        probe = StateProbe(trial, self.start_up)
        true_filter, y = probe.true_filter, probe.stack(probe.test_runs, lambda run: run.y)
        optimal = probe.stack(probe.test_runs, true_filter.predict) if true_filter else y

        def score(estimator: Estimator) -> dict[str, Any]:
            predictions = probe.stack(probe.test_runs, estimator.predict)
            if not np.isfinite(predictions).all():
                raise ValueError("Its predictions are not finite.")
            scores: dict[str, Any] = {"prediction_fit": compute_known_mean(compute_fit_percent(y, predictions))}
            if true_filter is not None:
                model = true_filter.model_
                scores |= {
                    "excess_error": compute_excess_error(predictions, optimal, model.innovation_cov),
                    "error_ratio": float(np.mean((y - predictions) ** 2) / np.mean((y - optimal) ** 2)),
                    "statistical_limit": count_parameters(model) / trial.steps,
                }
            traces = y, predictions
            if probe.states is None:
                scores["state_size"] = estimator.estimate(probe.test_runs[0][:2]).shape[1]
            else:
                scores |= vars(probe.score(estimator.estimate))
                traces = probe.states, scores.pop("recovered")
            return scores | {"traces": tuple(each[TRACE_SHAPE] for each in traces)} if self.keep_traces else scores

        return score
