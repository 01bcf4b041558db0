"""Finds the output samples that are better explained as measurement errors.

A large innovation alone is no evidence: a load step or an unmodelled response gives one too. After a measurement
error the output returns to the path that was predicted before it (Fox, J. R. Stat. Soc. B 34, 1972).
"""

import numpy as np
from scipy.special import chdtri
lazy from scipy.ndimage import maximum_filter1d

from latentgym.core.linalg import compute_observability, invert_triangular
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset, fill_ranges
from latentgym.identification.likelihood.realization import Realization, compute_whitened_predictor
from latentgym.identification.likelihood.sample_objective import SampleObjective

TRANSIENT_BLOCK = 20  # rows
MIN_TRANSIENT_RATIO = 25.0  # of the median squared error in the first block, over the mean later on
OUTLIER_LEVEL = 1e-14  # about eight standard deviations
JUMP_LEVEL = 1e-8
JUMP_WINDOW = 15
MIN_JUMP_SCORE = 4.0  # robust standard deviations of the matched filter
MAX_JUMP_SHARE = 0.02
MIN_INPUT_STEP = 0.5  # standard deviations
MIN_SQUARED_RESIDUAL = 9.0
ROBUST_QUANTILE = 0.8
MAX_BURST = 5  # a longer deviation is a lasting change
MAX_RETURN_RATIO = 0.35  # of the deviation after a burst to that at its start
MIN_QUANTA = 2.5  # a quantised sensor flickers by a step or two
MAX_OUTLIER_SHARE = 0.1  # more than this is the plant's behaviour
MAX_PASSES = 8
QUANTILE_ROWS = 4000


def collect_residuals(objective: SampleObjective, model: Realization) -> Array:
    """Return the whitened innovations (N, m) of an output-normal `model`."""
    segments = [segment.residuals for segment in objective.run_filter(model)]
    return segments[0] if len(segments) == 1 else np.concatenate(segments)


def measure_start_transient(objective: SampleObjective, residuals: Array) -> int:
    """Return the number of rows for which each run starts with errors far above the later ones.

    A large initial state excites modes that the inputs and the noise hardly reach. Those rows would dominate the fit.
    """
    dataset = objective.dataset
    block_count = int((dataset.run_stops - dataset.run_starts).min()) // (10 * TRANSIENT_BLOCK)
    if not block_count:
        return 0
    rows = dataset.run_starts[:, None] + objective.burn_in + np.arange(min(block_count, 100) * TRANSIENT_BLOCK)
    energies = np.sum(residuals[rows] ** 2, axis=2).reshape(len(rows), -1, TRANSIENT_BLOCK)
    if np.median(energies[:, 0]) < MIN_TRANSIENT_RATIO:  # the residuals are whitened
        return 0
    later = np.sum(np.delete(residuals, rows.ravel(), axis=0) ** 2, axis=1).mean()
    if np.median(energies[:, 0]) < MIN_TRANSIENT_RATIO * later:
        return 0
    is_settled = np.append(energies.mean(axis=(0, 2)) < 1.5 * later, True)
    return objective.burn_in + TRANSIENT_BLOCK * int(is_settled.argmax())


def detect_outliers(objective: SampleObjective, model: Realization, residuals: Array) -> Mask:
    """Return the rows (N,) with measurement errors, given the `residuals` of `model` on the objective's dataset."""
    dataset, outliers = objective.dataset, np.zeros(len(residuals), dtype=bool)
    squares = np.einsum("ti,ti->t", residuals, residuals)
    if np.isinf(threshold := _find_threshold(objective, model, squares, OUTLIER_LEVEL)):
        return outliers
    for _ in range(MAX_PASSES):
        rows = _find_leading_rows(squares, threshold)
        found = _find_bursts(objective, model, residuals, rows) & ~outliers
        if not found.any() or (outliers | found).mean() > MAX_OUTLIER_SHARE:
            break
        outliers |= found
        objective = SampleObjective(dataset.mask_outputs(outliers), objective.burn_in, objective.budget)
        residuals = collect_residuals(objective, model)
        squares = np.einsum("ti,ti->t", residuals, residuals)
    return outliers


def detect_jumps(objective: SampleObjective, model: Realization, residuals: Array) -> Array | None:
    """Return the sizes (N, m) of rare, lasting steps in the outputs that no input step accompanies, if there are any.

    Outliers must be masked first.
    """
    squares, dataset = np.einsum("ti,ti->t", residuals, residuals), objective.dataset
    if np.isinf(threshold := _find_threshold(objective, model, squares, JUMP_LEVEL)):
        return None
    steps = np.abs(np.nan_to_num(np.diff(dataset.u, axis=0, prepend=dataset.u[:1]))) > MIN_INPUT_STEP
    edges = maximum_filter1d(steps[:, steps.mean(axis=0) < MAX_JUMP_SHARE].any(axis=1), 3, origin=1, mode="constant")
    if not (squares[~edges] > threshold).any():
        return None
    # A filter matched to the innovations after a unit step in each output gives the sizes, and finds smaller steps.
    whitened, F = compute_whitened_predictor(model, diagonal_only=False)
    absorbed = np.cumsum(compute_observability(F, whitened, JUMP_WINDOW - 1) @ model.K, axis=0)
    signatures = (invert_triangular(model.root, lower=True) - np.pad(absorbed, ((1, 0), (0, 0), (0, 0)))).reshape(
        -1, model.m
    )
    padded = np.pad(residuals, ((0, JUMP_WINDOW - 1), (0, 0)))
    scores = np.column_stack([np.correlate(padded.ravel(), column)[:: model.m] for column in signatures.T])
    sizes = scores @ np.linalg.pinv(signatures.T @ signatures)
    minimum = np.maximum(
        MIN_JUMP_SCORE * np.median(np.abs(sizes), axis=0) / 0.6745, MIN_QUANTA * _find_quantization_steps(dataset)
    )
    gains = np.einsum("ti,ti->t", scores, sizes)
    peaks = (gains == maximum_filter1d(gains, JUMP_WINDOW)) & ~edges & objective.scored
    sizes *= peaks[:, None] & (np.abs(sizes) > minimum)
    return sizes if 0 < sizes.any(axis=1).mean() < MAX_JUMP_SHARE else None


def _find_threshold(objective: SampleObjective, model: Realization, squares: Array, level: float) -> float:
    """Return the squared residual that chance exceeds with probability `level`; infinity if no row does."""
    stride = max(len(squares) // QUANTILE_ROWS, 1)
    usual = np.sort(squares[::stride][objective.scored[::stride]])
    scale = usual[int(ROBUST_QUANTILE * len(usual))] / chdtri(model.m, 1 - ROBUST_QUANTILE) if len(usual) else np.inf
    if squares.max() < (threshold := max(scale * chdtri(model.m, level), MIN_SQUARED_RESIDUAL)):
        return np.inf
    flicker = MIN_QUANTA * invert_triangular(model.root, lower=True) * _find_quantization_steps(objective.dataset)
    return float(max(threshold, np.sum(flicker**2)))


def _find_leading_rows(squares: Array, threshold: float) -> Indices:
    """An event echoes in the innovations that follow, so only rows above all recent ones count."""
    earlier = maximum_filter1d(np.append(0.0, squares[:-1]), 2 * MAX_BURST + 1, origin=MAX_BURST, mode="constant")
    return np.flatnonzero((squares > threshold) & (squares > earlier))


def _find_bursts(objective: SampleObjective, model: Realization, residuals: Array, rows: Indices) -> Mask:
    """Return the samples, from each of `rows` on, before the output returns to its predicted path."""
    length, span, dataset = len(residuals), MAX_BURST + 2, objective.dataset
    measured = np.flatnonzero(~np.isnan(dataset.y).all(axis=1))
    rows = np.concatenate([rows[:0], rows[np.isin(rows, measured)]])
    positions = np.searchsorted(measured, rows)[:, None] + np.arange(span)
    times = measured[positions.clip(max=len(measured) - 1)]
    starts = np.flatnonzero(objective.restarts)
    run_index = np.searchsorted(starts, rows, side="right") - 1
    in_run = (positions < len(measured)) & (times < np.append(starts[1:], length)[run_index, None])
    ahead = np.where(in_run, times - rows[:, None], 0).clip(max=100 * span)
    # The error of a prediction from before the event is the innovations passed through the noise model.
    response = compute_observability(model.A, np.linalg.solve(model.root, model.C), int(ahead.max(initial=0)) + 1)
    response = response @ model.noise[: model.order]
    errors = residuals[times]
    for later in range(1, span):
        for source in range(later):
            blocks = response[(ahead[:, later] - ahead[:, source] - 1).clip(0)]
            errors[:, later] += np.einsum("kij,kj->ki", blocks, residuals[times[:, source]])
    deviation = np.linalg.norm(errors, axis=2)
    returned = ~in_run | (deviation < MAX_RETURN_RATIO * deviation[:, :1])
    returned = returned[:, :-1] & returned[:, 1:]
    is_burst = returned.any(axis=1)
    stops = times[np.arange(len(rows)), (returned.argmax(axis=1) - 1).clip(0)] + 1
    # An error among a run's first rows passes for its initial state, and shows only afterwards.
    early = rows - starts[run_index] <= objective.burn_in
    first, stops = np.where(early, starts[run_index], rows), np.where(is_burst, stops, rows + 1)
    early &= len(starts) * objective.burn_in < MAX_OUTLIER_SHARE * length
    return fill_ranges(length, first[is_burst | early], stops[is_burst | early])


def _find_quantization_steps(dataset: Dataset) -> Array:
    """Return each output's smallest step between levels, if its levels repeat; else 0."""
    steps = np.zeros(dataset.m)
    for channel, column in enumerate(dataset.y.T):
        levels = np.unique(column[~np.isnan(column)])
        if 1 < len(levels) < len(column) / 2:
            steps[channel] = np.quantile(np.diff(levels), 0.25, method="lower")
    return steps
