"""The paper's open questions: the horizon, other noise, and larger plants."""

import pandas as pd
from matplotlib.figure import Figure

from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.paper.protocol import BASELINES, Protocol, Result, make_paper_env, tabulate_medians
from latentgym.reporting.layout import add_legend, make_grid

HORIZONS = (2, 3, 5, 8, 13, 21)


def _measure_with_horizon(trial: Trial) -> Scorer:
    """Return the scorer of `Accuracy`, extended by the estimator's `horizon`."""
    score_accuracy = Accuracy()(trial)
    return lambda estimator: score_accuracy(estimator) | {"horizon": getattr(estimator, "horizon_", None)}


def run_horizon_experiment(protocol: Protocol) -> Result:
    """Measure the error against the horizon: a short one leaves states unobserved, and a long one adds input noise."""
    networks = {f"H={horizon}": protocol.make_network(4, horizon=horizon) for horizon in HORIZONS}
    networks["automatic"] = protocol.make_network(4, horizon=None)
    errors_by_env = {}
    notes = []
    figure, axes = make_grid(1, 2, width=5, height=3.2)
    for ax, name in zip(axes[0], ("random", "umv"), strict=True):
        runs = protocol.run_sweep(make_paper_env(name), networks | BASELINES, _measure_with_horizon, seeds=5)
        errors = runs.groupby("estimator", sort=False)["excess_error"].median()
        errors_by_env[name] = errors
        fixed_errors = errors[: len(HORIZONS)]
        chosen_horizons = runs.loc[runs["estimator"] == "automatic", "horizon"]
        notes.append(
            f"{name}: the automatic choice (H = {', '.join(f'{horizon:g}' for horizon in chosen_horizons)}) has "
            f"{errors['automatic'] / fixed_errors.min():.2f} times the error of the best, {fixed_errors.idxmin()}."
        )
        ax.semilogy(HORIZONS, fixed_errors, "o-", label="fixed H")
        for index, label in enumerate(("automatic", *BASELINES), start=1):
            ax.axhline(errors[label], color=f"C{index}", linestyle="--", label=label)
        ax.set(title=name, xlabel="horizon H", ylabel="excess error")
    add_legend(figure, axes[0, 0])
    table = pd.DataFrame(errors_by_env).reset_index()
    return Result("The horizon, at h = 4: median excess error", table, figure, notes)


def _plot_bars(table: pd.DataFrame, label: str) -> Figure:
    """Return a logarithmic bar chart with a group per row of `table`, and `label` on its y axis."""
    figure, axes = make_grid(1, 1, width=6.5, height=3.2)
    table.plot.bar(ax=axes[0, 0], logy=True, rot=0, ylabel=label, xlabel="", legend=False)
    add_legend(figure, axes[0, 0])
    return figure


def run_noise_experiment(protocol: Protocol) -> Result:
    """Measure the error from the best linear filter, under non-Gaussian noise of the same covariance."""
    envs = {name: make_paper_env("random", noise=name) for name in ("gaussian", "uniform", "rademacher", "student-t")}
    runs = protocol.run_sweep(envs, {"two-layer": protocol.make_network(4)} | BASELINES, Accuracy(), seeds=5)
    table = tabulate_medians(runs, "env", "excess_error").rename_axis("noise")
    return Result("Other noise: median excess error", table.reset_index(), _plot_bars(table, "excess error"))


def run_larger_experiment(protocol: Protocol) -> Result:
    """Fit ControlGym plants of 30, 48 and 120 states, with every size chosen from the data."""
    envs = {name: make_paper_env(name) for name in ("je1", "lah", "cdp")}
    network = protocol.make_network(None, history=None, horizon=None)
    runs = protocol.run_sweep(envs, {"two-layer": network} | BASELINES, Accuracy(start_up=1000), seeds=2)
    table = runs.groupby(["env", "estimator"], sort=False)[["state_size", "error_ratio", "r2_mean"]].median()
    figure = _plot_bars(tabulate_medians(runs, "env", "excess_error"), "excess error")
    return Result("Larger plants: medians, with the one-step error relative to Kalman's", table.reset_index(), figure)
