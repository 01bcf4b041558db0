"""The paper's propositions and theorems, as measurements. They concern the optimum, so the solver is exact."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from latentgym.core.linalg import compute_spectral_radius
from latentgym.core.validation import Array
from latentgym.estimators.two_layer.estimator import TwoLayerAR
from latentgym.evaluation.accuracy import Accuracy
from latentgym.evaluation.metrics import apply_alignment, fit_alignment
from latentgym.evaluation.trial import Scorer, Trial
from latentgym.paper.protocol import (
    BASELINES,
    HISTORY,
    HORIZON,
    STEPS,
    Protocol,
    Result,
    as_linear,
    fit_log_slope,
    make_paper_env,
    stack_lagged_signals,
    tabulate_medians,
)
from latentgym.reporting.plots import make_grid
from latentgym.rollout.collector import collect

_LONG_HISTORY = 20  # at L = 10 the truncation leaves a floor in Theorem 2's error


def run_truncation_experiment(protocol: Protocol) -> Result:
    """Proposition 1: the filter unrolled over L samples is off by about rho(F)^L."""
    env = as_linear("random")
    run, model = collect(env, 2000), env.system.steady_filter.model
    states, rho, histories = model.estimate(run), compute_spectral_radius(model.get_predictor()[0]), np.arange(2, 31, 4)
    errors = [
        np.sqrt(
            np.mean(np.sum((states[L:] - stack_lagged_signals(run.u, run.y, L) @ env.system.ctrb(L).T) ** 2, axis=1))
        )
        for L in histories.tolist()
    ]
    table = pd.DataFrame({"L": histories, "rms error": errors, "rho^L": rho**histories})
    figure, axes = make_grid(1, 1, width=5, height=3)
    table.plot(x="L", ax=axes[0, 0], logy=True, style=["o-", "--"])
    rate = np.exp(np.polyfit(histories, np.log(errors), 1)[0])
    return Result(
        "Proposition 1: truncation error",
        table,
        figure,
        [f"It falls by {rate:.4f} per sample; rho(F) = {rho:.4f}."],
    )


def run_landscape_experiment(protocol: Protocol) -> Result:
    """Proposition 2, without weight decay: no local minimum but the global one, and only strict saddles."""
    history, horizon, hidden = 3, 2, 2
    run = collect(make_paper_env("random", spectral_radius=0.8), 2000)
    z = stack_lagged_signals(run.u, run.y, history)[: len(run) - history - horizon + 1]
    future = np.hstack([run.y[history + ahead :][: len(z)] for ahead in range(horizon)])
    gram, cross, total = z.T @ z / future.size, future.T @ z / future.size, np.mean(future**2)
    optimum = TwoLayerAR(history, horizon, hidden, intercept=False).fit(run).loss_

    def compute_loss(product: Array) -> Any:
        return total + np.sum((product @ gram - 2 * cross) * product, axis=(-2, -1))

    rng, starts, gaps = np.random.default_rng(0), 5 * (protocol.seeds or 10), []
    G1, G2 = (
        0.3 * rng.standard_normal((starts, hidden, z.shape[1])),
        0.3 * rng.standard_normal((starts, len(cross), hidden)),
    )
    rate = 0.1 / np.linalg.norm(gram, 2)
    for _ in range(8000):
        gradient = 2 * rate * (G2 @ G1 @ gram - cross)
        G1, G2 = G1 - G2.transpose(0, 2, 1) @ gradient, G2 - gradient @ G1.transpose(0, 2, 1)
        gaps.append(compute_loss(G2 @ G1) / optimum - 1)

    # Every critical point keeps some of the principal directions of the least-squares fit.
    full = np.linalg.solve(gram, cross.T).T
    directions, rows = np.linalg.eigh(full @ cross.T)[1][:, ::-1], []
    for kept in (subset for size in range(hidden + 1) for subset in combinations(range(len(cross)), size)):
        decoder = np.pad(directions[:, list(kept)], ((0, 0), (0, hidden - len(kept))))
        encoder = decoder.T @ full
        gradient = 2 * (decoder @ encoder @ gram - cross)
        gradient_norm = np.hypot(np.linalg.norm(decoder.T @ gradient), np.linalg.norm(gradient @ encoder.T))
        rows.append(
            (
                kept == tuple(range(hidden)),
                gradient_norm,
                np.linalg.eigvalsh(_compute_hessian(encoder, decoder, gram, gradient))[0],
            )
        )
    points = pd.DataFrame(rows, columns=["optimal", "gradient", "eigenvalue"])
    saddles = points[~points["optimal"]]
    measured = {
        "random starts": starts,
        "worst relative gap to the exact optimum": np.abs(gaps[-1]).max(),
        "other critical points": len(saddles),
        "largest gradient norm among them": saddles["gradient"].max(),
        "least negative lowest Hessian eigenvalue among them": saddles["eigenvalue"].max(),
        "lowest Hessian eigenvalue at the optimum": points.loc[points["optimal"], "eigenvalue"].item(),
    }
    figure, axes = make_grid(1, 1, width=5, height=3)
    axes[0, 0].semilogy(np.arange(0, len(gaps), 20), np.abs(gaps[::20]).clip(1e-13), color="C0", alpha=0.3, linewidth=1)
    axes[0, 0].set(xlabel="gradient steps", ylabel="loss / exact optimum - 1")
    return Result(
        "Proposition 2: the loss landscape",
        pd.DataFrame(measured.items(), columns=["quantity", "value"]),
        figure,
    )


def _compute_hessian(G1: Array, G2: Array, gram: Array, gradient: Array) -> Array:
    """Of the loss in (G1, G2), where `gradient` is its gradient in the product G2 G1."""
    jacobian = np.hstack([np.kron(G2, np.eye(G1.shape[1])), np.kron(np.eye(len(G2)), G1.T)])
    hessian = 2 * jacobian.T @ np.kron(np.eye(len(G2)), gram) @ jacobian
    coupling = np.einsum("ij,ab->ajib", gradient, np.eye(len(G1))).reshape(G1.size, G2.size)
    hessian[: G1.size, G1.size :] += coupling
    hessian[G1.size :, : G1.size] += coupling.T
    return np.asarray(hessian)


def _measure_theorem_errors(trial: Trial) -> Scorer:
    system, train = trial.env.system, trial.train[:30_000]  # enough of the sample for a mean
    target, z = system.obsv_ctrb(_LONG_HISTORY, HORIZON), stack_lagged_signals(train.u, train.y, _LONG_HISTORY)
    reference = system.steady_filter.model.estimate(train)[_LONG_HISTORY:]
    weakest = np.linalg.svd(target, compute_uv=False)[len(system.A) - 1]

    def score(estimator: Any) -> dict[str, Any]:
        states = estimator.estimate(train)[_LONG_HISTORY:]
        recovered = apply_alignment(states, fit_alignment(states, reference, intercept=False))
        scores = {"state": np.mean(np.sum((recovered - reference) ** 2, axis=1))}
        if isinstance(estimator, TwoLayerAR):
            error = estimator.G2 @ estimator.G1 - target
            scores |= {
                "prediction": np.mean(np.sum((z @ error.T) ** 2, axis=1)),
                "parameter": np.sum(error**2),
            }
            scores["condition"] = 2 * np.linalg.norm(error) / weakest
        return scores

    return score


def run_rates_experiment(protocol: Protocol) -> Result:
    """Theorems 2, 3 and 4: three errors fall like 1/T."""
    network, lengths = (
        TwoLayerAR(_LONG_HISTORY, HORIZON, 4, intercept=False),
        (2000, 10_000, 50_000, 250_000, 1_250_000),
    )
    runs = protocol.sweep("random", network, _measure_theorem_errors, seeds=5, steps=lengths)
    baselines = protocol.sweep("random", BASELINES, _measure_theorem_errors, seeds=5, steps=lengths[:3])
    table = runs.groupby("steps")[["prediction", "parameter", "state", "condition"]].median()
    table.columns = pd.Index(["Theorem 2", "Theorem 3", "Theorem 4", "condition"])
    table = table.join(tabulate_medians(baselines, "steps", "state").add_suffix(" state"))
    errors = table.drop(columns="condition")
    figure, axes = make_grid(1, 1, width=6, height=3.6)
    errors.plot(ax=axes[0, 0], loglog=True, marker="o", ylabel="squared error", xlabel="training steps")
    met = table.index[table["condition"] < 1]
    system = as_linear("random").system
    notes = [
        "Log-log slopes: " + ", ".join(f"{name} {fit_log_slope(errors[name].dropna()):.2f}" for name in errors) + ".",
        f"Theorem 4 needs Obsv of rank {len(system.A)} (it has {np.linalg.matrix_rank(system.obsv(HORIZON))}), and "
        "condition = 2 |G2 G1 - Obsv Ctrb| / sigma_n below 1: "
        + (f"that holds from T = {met[0]:,}." if len(met) else "that holds at none of these lengths."),
    ]
    return Result(f"Theorems 2, 3 and 4 at L = {_LONG_HISTORY}: median errors", table.reset_index(), figure, notes)


def _measure_excitation(trial: Trial) -> Scorer:
    z, accuracy = stack_lagged_signals(trial.train.u, trial.train.y, HISTORY), Accuracy()(trial)
    smallest = np.linalg.svd(z, compute_uv=False)[-1] ** 2 / len(z)
    return lambda estimator: {
        "smallest eigenvalue": smallest,
        "excess error": accuracy(estimator)["excess_error"],
    }


def run_excitation_experiment(protocol: Protocol) -> Result:
    """Persistence of excitation: the smallest eigenvalue of the covariates' covariance."""
    network = TwoLayerAR(HISTORY, HORIZON, 4, intercept=False)
    signals = ("gaussian", "prbs", "multisine", "chirp", "ramp-sine")
    runs = pd.concat(
        protocol.sweep("random", network, _measure_excitation, 3, excitation=name).assign(input=name)
        for name in signals
    )
    table = runs.groupby("input", sort=False)[["smallest eigenvalue", "excess error"]].median()
    figure, axes = make_grid(1, 2, width=4.5, height=2.6)
    for ax, name in zip(axes[0], table, strict=True):
        ax.semilogx(table[name].clip(1e-20), table.index, "o")
        ax.set_xlabel(name)
    note = "Excess error is on fresh data with a white input."
    return Result(f"Persistence of excitation at T = {STEPS:,}", table.reset_index(), figure, [note])
