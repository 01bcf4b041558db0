"""In-context filtering: one transformer, trained across systems, on systems that it has not seen."""

import numpy as np
import pandas as pd

from latentgym.core.validation import Array
from latentgym.data.trajectory import Trajectory
from latentgym.envs.random_system import make_random_env
from latentgym.estimators.kalman import Kalman
from latentgym.estimators.learned_kalman import LearnedKalman
from latentgym.estimators.sequence.estimator import TransformerEstimator
from latentgym.evaluation.holdout import predict_by_persistence
from latentgym.paper.protocol import Protocol, Result
from latentgym.reporting.layout import make_grid
from latentgym.rollout.collector import collect, collect_episodes

CONTEXT = 48
SCORED_STEPS = 16  # after the context
TRAINING_SYSTEMS = 2000
TEST_SYSTEMS = 100
ITERATIONS = 3000


def run_in_context_experiment(protocol: Protocol) -> Result:
    """Compare predictors on unseen systems with two states, one input, one output and spectral radius 0.9."""
    env = make_random_env(2, 1, 1, 0.9, resample_system=True)
    run_steps = CONTEXT + SCORED_STEPS
    rows = []
    for seed in range(protocol.seeds or 1):
        training_runs = collect_episodes(env, TRAINING_SYSTEMS, seed, max_steps=run_steps)
        transformer = TransformerEstimator(
            32, 1, context=CONTEXT, iterations=ITERATIONS, learning_rate=0.005, seed=seed
        )
        transformer.fit(training_runs)
        for index in range(TEST_SYSTEMS):
            run = collect(env, run_steps, seed=(seed + 1) * TEST_SYSTEMS + index)
            predictions = {
                "transformer": transformer.predict(run),
                "LearnedKalman on the context": LearnedKalman().fit(run[:CONTEXT]).predict(run),
                "repeat the last sample": predict_by_persistence(run),
            }
            oracle_error = _compute_error(run, Kalman(env.system).predict(run))
            rows.append({label: _compute_error(run, y_hat) / oracle_error for label, y_hat in predictions.items()})

    ratios = pd.DataFrame(rows)
    figure, axes = make_grid(1, 1, width=7, height=2.8)
    axes[0, 0].boxplot(ratios, orientation="horizontal", tick_labels=ratios.columns)
    axes[0, 0].set(xscale="log", xlabel="one-step squared error / the oracle's, per unseen system")
    table = ratios.quantile([0.25, 0.5, 0.75]).T.set_axis(["lower quartile", "median", "upper quartile"], axis=1)
    return Result("Error over the oracle's on unseen systems", table.rename_axis("predictor").reset_index(), figure)


def _compute_error(run: Trajectory, predictions: Array) -> float:
    """Return the mean squared error of `predictions` (T, m) after the context."""
    return float(np.mean((run.y - predictions)[CONTEXT:] ** 2))
