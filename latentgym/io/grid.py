"""Fits an even grid to the times of a log's rows."""

from typing import NamedTuple

import numpy as np
lazy from scipy.ndimage import uniform_filter1d

from latentgym.core.validation import Array, Mask

JITTER = 0.3  # of a sample time
MAX_MISPLACED_SHARE = 0.03
MIN_ROUNDING_STEPS = 4  # fewer evenly spaced long steps may well be dropped rows
MIN_PERIODICITY = 14.0  # periodogram peak of the long steps; for rows dropped at random it is exponential with mean 1
_PHASE_WINDOW = 101


class Grid(NamedTuple):
    """Row `rows[i]` of the table is sample `samples[i]`."""

    step: float
    rows: np.ndarray
    samples: np.ndarray
    misplaced_count: int  # late or repeated rows, whether kept or not


class IrregularTimeError(ValueError):
    """No even grid fits the times. `row` is the index of the first one that shows it."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def fit_grid(times: Array, has_distinct_repeats: bool) -> Grid:
    """Return the grid of non-decreasing `times` (T,), allowing for jitter, rounding and dropped rows.

    `has_distinct_repeats` says that rows of equal time differ, as where time is written more coarsely than sampled.
    """
    gaps, rows = np.diff(times), np.arange(len(times))
    if not times[-1] > times[0]:
        raise IrregularTimeError(1, "the time repeats in every row.")
    if np.ptp(gaps) <= 1e-6 * gaps[0]:
        return Grid(round_step(float(gaps.mean()), np.ptp(gaps) / len(gaps)), rows, rows, 0)
    resolution = _find_resolution(times)
    if (has_distinct_repeats or gaps.all()) and _is_rounded_sequence(times, resolution):
        return _make_grid(times, rows, rows, 0)
    step = _estimate_step(times, resolution)
    if step == resolution:
        step = _find_rounded_step(times / resolution) * resolution
    # Rounding adds error only where the step is no multiple of the resolution.
    rounding = resolution / step if resolution and abs(step / resolution - round(step / resolution)) > 1e-6 else 0.0
    counts = np.rint(gaps / step)
    is_irregular = (counts < 1) | (np.abs(gaps / step - counts) > JITTER + 0.01 * counts)
    misplaced_count = 0
    if rounding > JITTER or is_irregular.any():
        samples, rows, is_misplaced = _place_by_phase(times, step, max(JITTER, rounding / 2 + 0.05))
        misplaced_count = int(is_misplaced.sum())
        # Under coarse rounding a collision shows a wrong grid, not a late row.
        if misplaced_count > (0 if rounding > 0.5 else MAX_MISPLACED_SHARE * len(times)):
            first = int(is_misplaced.argmax())
            problem = "repeats" if not gaps[max(first - 1, 0)] else f"is irregular: most steps are {step:.6g} s"
            raise IrregularTimeError(first, f"the time {problem}.")
    else:
        samples = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
    is_single = np.diff(samples) == 1
    drift = np.concatenate([[0.0], np.cumsum(np.where(is_single, np.diff(times[rows]) / step - 1, 0))])
    _require_none(np.abs(drift[50:] - drift[:-50]) > 3.5, "the time is irregular: its rate changes near here.")
    _require_none(
        samples > max(10 * len(samples), 1_000_000),
        "the pause before this row is far longer than the log; split separate runs into separate files.",
    )
    return _make_grid(times, rows, samples, misplaced_count)


def round_step(step: float, tolerance: float) -> float:
    """Return the sample time within `tolerance` of `step` that has the fewest digits, as a time or as a rate."""
    for digits in range(1, 13):
        candidates = [float(f"{step:.{digits}g}"), 1 / float(f"{1 / step:.{digits}g}")][: 1 + (step < 1)]
        nearest = min(candidates, key=lambda candidate: abs(candidate - step))
        if abs(nearest - step) <= tolerance + 1e-10 * step:
            return nearest
    return step


def _require_none(is_wrong: Mask, problem: str) -> None:
    if is_wrong.any():
        raise IrregularTimeError(int(is_wrong.argmax()), problem)


def _fit_line(samples: np.ndarray, times: Array) -> tuple[float, Array]:
    """Return the least-squares slope and the residuals."""
    centred, shifted = samples - samples.mean(), times - times.mean()
    slope = float(centred @ shifted / (centred @ centred))
    return slope, shifted - slope * centred


def _make_grid(times: Array, rows: np.ndarray, samples: np.ndarray, misplaced_count: int) -> Grid:
    step, residuals = _fit_line(samples, times[rows])
    jitter = float(residuals.std())
    return Grid(round_step(step, 4 * jitter / samples[-1] + min(jitter, 1e-3 * step)), rows, samples, misplaced_count)


def _find_resolution(times: Array) -> float:
    """Return the coarsest unit in which the times may have been written, or 0."""
    head = times[:2000] - times[0]
    for resolution in (86400.0, 3600.0, 60.0, *10.0 ** np.arange(0, -7, -1)):
        if head[-1] >= resolution and np.abs(head / resolution - np.rint(head / resolution)).max() < 1e-3:
            return float(resolution)
    return 0.0


def _is_rounded_sequence(times: Array, resolution: float) -> bool:
    """Whether rounding alone explains the times, with no row dropped."""
    if not resolution:
        return False
    counts = np.rint(np.diff(times) / resolution)
    if np.ptp(counts) != 1 or min(np.sum(counts == counts.min()), np.sum(counts > counts.min())) < MIN_ROUNDING_STEPS:
        return False
    return bool(np.ptp(_fit_line(np.arange(len(times)), times)[1]) < 1.2 * resolution)


def _estimate_step(times: Array, resolution: float) -> float:
    gaps = np.diff(times[:100_000])
    gaps = gaps[gaps > 0] if gaps.any() else np.diff(np.unique(times))
    # The lower quartile lies among the single steps even if most rows were dropped.
    step = float(np.quantile(gaps, 0.25, method="lower"))
    if resolution and np.mean(np.abs(gaps / resolution - 1) < 0.01) > 0.05:
        return resolution
    for _ in range(3):
        step = float(gaps[np.abs(gaps / step - 1) < 0.55].mean())
    return step


def _find_rounded_step(ticks: Array) -> float:
    """Return the step in ticks: 1, or between 1 and 2 if ticks are skipped periodically, as rounding does."""
    head = np.rint(ticks[:8192] - ticks[0]).astype(np.int64)
    head = head[head < 2**16]
    gaps = np.diff(head)
    skipped = head[1:][gaps == 2]
    if len(skipped) < MIN_PERIODICITY:
        return 1.0
    rate, size = len(skipped) / gaps[gaps <= 2].sum(), 32 * 2 ** int(head[-1]).bit_length()
    power = np.abs(np.fft.rfft(np.bincount(skipped), size)) ** 2 / len(skipped)
    start = int(rate / 3 * size)
    peak = start + int(power[start : int(1.2 * rate * size) + 1].argmax())
    # Dense random drops are anticorrelated, which lowers the peak; only rounding raises it.
    return 1 / (1 - peak / size) if power[peak] > MIN_PERIODICITY else 1.0


def _place_by_phase(times: Array, step: float, tolerance: float) -> tuple[np.ndarray, np.ndarray, Mask]:
    """Put each row on the nearest point of a grid whose phase follows the neighbouring rows.

    Return the samples, the rows that are kept (the nearest to each point), and a mask of misplaced rows.
    """
    for window in (_PHASE_WINDOW // 4, _PHASE_WINDOW, _PHASE_WINDOW):
        positions = times / step
        phasors = uniform_filter1d(np.exp(2j * np.pi * positions), window, mode="constant")
        positions -= np.unwrap(np.angle(phasors)) / (2 * np.pi)
        samples = np.rint(positions).astype(np.int64)
        if samples[-1] > samples[0]:
            step = _fit_line(samples, times)[0]
    offsets = np.abs(positions - samples)
    order = np.lexsort((offsets, samples))
    rows = order[np.diff(samples[order], prepend=samples.min() - 1) > 0]
    is_misplaced = np.ones(len(times), dtype=bool)
    is_misplaced[rows] = offsets[rows] > tolerance
    return samples[rows] - samples[rows[0]], rows, is_misplaced
