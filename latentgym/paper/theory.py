"""Measurements of the paper's Proposition 1 and its theorems. They concern the optimum, so the solver is exact."""

from typing import Any

import numpy as np
import pandas as pd

from latentgym.core.linalg import compute_spectral_radius
from latentgym.estimators.two_layer.estimator import TwoLayerAR
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.metrics import compute_mean_squared_norm
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.paper.protocol import (
    BASELINES,
    HISTORY,
    HORIZON,
    STEPS,
    Protocol,
    Result,
    align_states,
    as_linear_env,
    fit_log_slope,
    stack_lagged_signals,
    tabulate_medians,
)
from latentgym.reporting.layout import make_grid
from latentgym.rollout.collector import collect

LONG_HISTORY = 20  # at L = 10, the truncation bias dominates Theorem 2's error on long runs
MAX_SCORED_STEPS = 30_000  # of the training data; enough for a mean
RATE_LENGTHS = (2000, 10_000, 50_000, 250_000, 1_250_000)


def run_truncation_experiment(protocol: Protocol) -> Result:
    """Test Proposition 1: the filter unrolled over L samples has an error of about rho(F)^L."""
    env = as_linear_env("random")
    run = collect(env, 2000)
    model = env.system.steady_filter.model
    states = model.estimate(run)
    histories = np.arange(2, 31, 4)
    errors = []
    for history in histories.tolist():
        truncated_states = stack_lagged_signals(run.u, run.y, history) @ env.system.ctrb(history).T
        errors.append(np.sqrt(compute_mean_squared_norm(states[history:] - truncated_states)))

    radius = compute_spectral_radius(model.get_predictor().F)
    table = pd.DataFrame({"L": histories, "rms error": errors, "rho^L": radius**histories})
    figure, axes = make_grid(1, 1, width=5, height=3)
    table.plot(x="L", ax=axes[0, 0], logy=True, style=["o-", "--"])
    log_decay_rate, _ = np.polyfit(histories, np.log(errors), 1)
    note = f"It falls by {np.exp(log_decay_rate):.4f} per sample; rho(F) = {radius:.4f}."
    return Result("Proposition 1: truncation error", table, figure, [note])


def _measure_theorem_errors(trial: Trial) -> Scorer:
    """Return the scorer of the prediction, parameter and state errors on the training data."""
    system = trial.env.system
    train = trial.train[:MAX_SCORED_STEPS]
    regressors = stack_lagged_signals(train.u, train.y, LONG_HISTORY)
    reference = system.steady_filter.model.estimate(train)[LONG_HISTORY:]
    true_product = system.obsv_ctrb(LONG_HISTORY, HORIZON)
    sigma_n = np.linalg.svd(true_product, compute_uv=False)[len(system.A) - 1]

    def score_estimator(estimator: Any) -> dict[str, Any]:
        recovered = align_states(estimator.estimate(train)[LONG_HISTORY:], reference)
        scores: dict[str, Any] = {"state": compute_mean_squared_norm(recovered - reference)}
        if isinstance(estimator, TwoLayerAR):
            product_error = estimator.G2 @ estimator.G1 - true_product
            scores["prediction"] = compute_mean_squared_norm(regressors @ product_error.T)
            scores["parameter"] = np.sum(product_error**2)
            scores["condition"] = 2 * np.linalg.norm(product_error) / sigma_n
        return scores

    return score_estimator


def run_rates_experiment(protocol: Protocol) -> Result:
    """Test Theorems 2, 3 and 4: the squared prediction, parameter and state errors fall like 1/T."""
    network = TwoLayerAR(LONG_HISTORY, HORIZON, 4, intercept=False)
    runs = protocol.run_sweep("random", network, _measure_theorem_errors, seeds=5, steps=RATE_LENGTHS)
    baseline_runs = protocol.run_sweep("random", BASELINES, _measure_theorem_errors, seeds=5, steps=RATE_LENGTHS[:3])
    table = runs.groupby("steps")[["prediction", "parameter", "state", "condition"]].median()
    table = table.rename(columns={"prediction": "Theorem 2", "parameter": "Theorem 3", "state": "Theorem 4"})
    table = table.join(tabulate_medians(baseline_runs, "steps", "state").add_suffix(" state"))

    errors = table.drop(columns="condition")
    figure, axes = make_grid(1, 1, width=6, height=3.6)
    errors.plot(ax=axes[0, 0], loglog=True, marker="o", ylabel="squared error", xlabel="training steps")
    slopes = ", ".join(f"{name} {fit_log_slope(errors[name].dropna()):.2f}" for name in errors)
    notes = [f"Log-log slopes: {slopes}.", _describe_assumptions(table["condition"])]
    return Result(f"Theorems 2, 3 and 4 at L = {LONG_HISTORY}: median errors", table.reset_index(), figure, notes)


def _describe_assumptions(condition: pd.Series) -> str:
    """Return a note on whether the assumptions of Theorem 4 hold, given its `condition` by training length."""
    system = as_linear_env("random").system
    rank = np.linalg.matrix_rank(system.obsv(HORIZON))
    valid_lengths = condition.index[condition < 1]
    extent = f"from T = {valid_lengths[0]:,}" if len(valid_lengths) else "at none of these lengths"
    return (
        f"Theorem 4 needs Obsv of rank {len(system.A)} (it has {rank}), and "
        f"condition = 2 |G2 G1 - Obsv Ctrb| / sigma_n below 1: that holds {extent}."
    )


def _measure_excitation(trial: Trial) -> Scorer:
    """Return the scorer of the excess error, with the smallest eigenvalue of the regressors' covariance."""
    regressors = stack_lagged_signals(trial.train.u, trial.train.y, HISTORY)
    smallest_eigenvalue = np.linalg.svd(regressors, compute_uv=False)[-1] ** 2 / len(regressors)
    score_accuracy = Accuracy()(trial)
    return lambda estimator: {
        "smallest eigenvalue": smallest_eigenvalue,
        "excess error": score_accuracy(estimator)["excess_error"],
    }


def run_excitation_experiment(protocol: Protocol) -> Result:
    """Measure the persistence of excitation of each input signal, and the error that results."""
    network = TwoLayerAR(HISTORY, HORIZON, 4, intercept=False)
    signals = ("gaussian", "prbs", "multisine", "chirp", "ramp-sine")
    runs = pd.concat(
        protocol.run_sweep("random", network, _measure_excitation, seeds=3, excitation=name).assign(input=name)
        for name in signals
    )
    table = runs.groupby("input", sort=False)[["smallest eigenvalue", "excess error"]].median()
    figure, axes = make_grid(1, 2, width=4.5, height=2.6)
    for ax, name in zip(axes[0], table, strict=True):
        ax.semilogx(table[name].clip(1e-20), table.index, "o")
        ax.set_xlabel(name)
    note = "Excess error is on fresh data with a white input."
    return Result(f"Persistence of excitation at T = {STEPS:,}", table.reset_index(), figure, [note])
