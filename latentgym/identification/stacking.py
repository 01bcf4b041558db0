"""Joins models of one output each into one model of all outputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from latentgym.core.linalg import compute_correlation, compute_triangular_factor
from latentgym.core.validation import Array, Indices
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.fit import Fit, OrderEvidence
from latentgym.identification.likelihood.information import ParameterErrors
from latentgym.identification.likelihood.levenberg_marquardt import Status
from latentgym.identification.likelihood.realization import Realization, anchor_to_origin
from latentgym.identification.likelihood.sample_objective import make_sample_objective
from latentgym.statespace.delays import Taps

MAX_FILTER_ROWS = 20_000
MAX_SAMPLE_ROWS = 500


class _Embedding(NamedTuple):
    """A part adds `to_rows @ part.matrix @ from_signals` to the matrix of the whole."""

    to_rows: Array
    from_signals: Array


def stack_fits(dataset: Dataset, parts: Sequence[Fit]) -> Fit:
    """Return the fit whose output i is that of `parts[i]`.

    Each part keeps its own states, so a path that it lacks stays exactly zero. The innovations of the parts get the
    correlation that they have on `dataset`.

    Args:
        dataset: the record of all channels.
        parts: whose taps number the inputs as `dataset` does. They need not read every input.
    """
    taps = _merge_taps(dataset.p, [part.taps for part in parts])
    tapped = dataset.take_rows(0, MAX_FILTER_ROWS).read_taps(taps)
    model = _embed_parts(tapped, parts, taps, np.eye(dataset.m))[0]
    objective = make_sample_objective(tapped, model.order)
    segment = next(objective.run_filter(model))
    is_scored = objective.scored[segment.rows]
    correlation = compute_correlation(segment.innovations[is_scored])
    model, embeddings = _embed_parts(tapped, parts, taps, np.linalg.cholesky(correlation))
    regressors = segment.regressors[is_scored][:: 1 + objective.count // MAX_SAMPLE_ROWS]
    longest = max(parts, key=lambda part: part.evidence.history)
    return Fit(
        method=parts[0].method,
        model=model,
        sample=compute_triangular_factor(regressors) / np.sqrt(max(len(regressors), 1)),
        taps=taps,
        parameter_count=sum(part.parameter_count for part in parts),
        status=next((part.status for part in parts if part.status is not Status.CONVERGED), Status.CONVERGED),
        evidence=OrderEvidence(longest.evidence.history, longest.evidence.max_lag),
        estimate_errors=partial(_stack_errors, parts, embeddings),
        is_sparse=True,
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def stack_versions(dataset: Dataset, parts: Sequence[Fit]) -> Fit:
    """Return `stack_fits`, with a stable version if a part has one."""
    fit = stack_fits(dataset, parts)
    if not any(part.stabilize for part in parts):
        return fit
    return replace(fit, stabilize=lambda: stack_fits(dataset, [part.stable_version or part for part in parts]))


def _merge_taps(input_count: int, parts: Sequence[Taps]) -> Taps:
    """Return every tap of the parts once, and one at lag 0 for each input that none of them reads."""
    pairs = {(int(channel), int(lag)) for taps in parts for channel, lag in zip(*taps, strict=True)}
    pairs |= {(channel, 0) for channel in set(range(input_count)) - {channel for channel, _ in pairs}}
    return Taps(*np.array(sorted(pairs), dtype=np.int64).reshape(-1, 2).T.copy())


def _embed_parts(
    tapped: Dataset, parts: Sequence[Fit], taps: Taps, correlation_root: Array
) -> tuple[Realization, list[_Embedding]]:
    """Return the whole model, whose unit innovations are `correlation_root` (m, m) times white noise."""
    models = [part.model for part in parts]
    states, plant_order = _assign_states(models)
    order, tap_count, m = sum(model.order for model in models), len(taps.lags), len(models)
    matrix = np.zeros((order + m, 1 + order + tap_count + m))
    feedthrough = np.zeros(tap_count, dtype=bool)
    embeddings = []
    for output, part in enumerate(parts):
        is_same_tap = (part.taps.channels[:, None] == taps.channels) & (part.taps.lags[:, None] == taps.lags)
        to_rows = np.eye(order + m)[:, np.append(states[output], order + output)]
        from_signals = block_diag([[1.0]], np.eye(order)[states[output]], is_same_tap, correlation_root[[output]])
        matrix += to_rows @ part.model.matrix @ from_signals
        feedthrough |= part.model.feedthrough @ is_same_tap
        embeddings.append(_Embedding(to_rows, from_signals))
    origin = tapped.origin if all(model.origin is not None for model in models) else None
    return anchor_to_origin(Realization(matrix, order, feedthrough, origin, plant_order)), embeddings


def _assign_states(models: Sequence[Realization]) -> tuple[list[Indices], int | None]:
    """Return each model's states in the whole, where all plants come before all noise models; and the plant order."""
    is_noise_state = np.concatenate([np.arange(model.order) >= (model.plant_order or 0) for model in models])
    indices = np.argsort(np.argsort(is_noise_state, kind="stable"))
    states = np.split(indices, np.cumsum([model.order for model in models[:-1]], dtype=np.int64))
    return states, None if models[0].plant_order is None else int(np.sum(~is_noise_state))


def _stack_errors(parts: Sequence[Fit], embeddings: Sequence[_Embedding]) -> ParameterErrors | None:
    """Return the errors of the whole, in which those of the parts are independent."""
    lefts, rights, roots = [], [], []
    for part, embedding in zip(parts, embeddings, strict=True):
        errors = part.estimate_errors()
        if errors is None:
            return None
        lefts.append(embedding.to_rows @ errors.left)
        rights.append(embedding.from_signals.T @ errors.right)
        roots.append(errors.root)
    return ParameterErrors(np.hstack(lefts), np.hstack(rights), block_diag(*roots))
