"""A regularised ARX candidate, for records too short or too noisy to determine a low-order model.

Each output has its own Gaussian prior on the weights: a variance for each channel, which decays with the lag, and
a correlation between adjacent lags (the DC kernel of Chen, Ohlsson and Ljung, Automatica 48, 2012). The marginal
likelihood sets all three, so channels that tell nothing about an output drop out of its regression.
"""

import numpy as np
from scipy.special import softmax

from latentgym.core.linalg import compute_cholesky, invert_triangular
from latentgym.core.recursion import view_windows
from latentgym.core.validation import Array, Indices, Mask
from latentgym.identification.data.dataset import Dataset
from latentgym.identification.likelihood.realization import Realization, assemble_realization, change_basis

MAX_INPUT_LAGS = 125
MAX_OUTPUT_LAGS = 8
MAX_REGRESSORS = 160
MAX_ROWS = 5000
# The decay of the prior variance per lag, and the correlation of adjacent lags.
KERNELS = ((0.1, 0.0), (0.3, 0.0), (0.7, 0.0), (0.7, 0.84), (0.85, 0.5), (0.85, 0.92), (0.93, 0.5), (0.93, 0.96))
KERNELS += ((0.97, 0.5), (0.97, 0.9), (0.97, 0.985))  # type: ignore[assignment]
EVIDENCE_ITERATIONS = 12
MIN_PRIOR_VARIANCE = 1e-4  # relative to the first lag; later lags are left out
MAX_TRUNCATION_SHARE = 0.05  # of the estimation error


def fit_regularized_arx(dataset: Dataset, feedthrough: Mask, origin: Array | None) -> Realization:
    """Return the model, reduced to the states that matter. Before a run, each input is taken to be at its mean."""
    p, m, d = dataset.p, dataset.m, dataset.signals.shape[1]
    typical_length = int(np.median(dataset.run_stops - dataset.run_starts))
    output_lags = max(min(MAX_OUTPUT_LAGS, MAX_REGRESSORS // d, typical_length // 10), 1)
    lags = max(min(MAX_INPUT_LAGS, (MAX_REGRESSORS - m * output_lags) // max(p, 1), typical_length // 3), output_lags)
    signals = dataset.signals - (0.0 if origin is None else origin)
    runs = zip(dataset.run_starts, dataset.run_stops, strict=True)
    windows = np.vstack(
        [view_windows(np.pad(signals[a:b], ((lags, 0), (0, 0))), lags + 1)[output_lags:] for a, b in runs]
    )
    windows = windows[~np.isnan(windows[:, -(output_lags + 1) * d :]).any(axis=1)][:MAX_ROWS]
    windows = np.nan_to_num(windows).reshape(len(windows), lags + 1, d)[:, ::-1]
    means = windows.mean(axis=0) * (origin is None)
    windows = windows - means

    lag, channel = np.indices((lags + 1, d))
    free = np.where(
        channel < p, (lag > 0) | np.append(feedthrough, np.zeros(m, dtype=bool)), (lag > 0) & (lag <= output_lags)
    )
    weights, freedom = np.zeros((m, lags + 1, d)), 0.0
    regressors = windows[:, free]
    gram = regressors.T @ regressors
    for output, target in enumerate(windows[:, 0, p:].T):
        moments = gram, regressors.T @ target, float(target @ target), len(target)
        fits = [_maximize_evidence(*moments, channel[free], lag[free], *kernel) for kernel in KERNELS]
        costs, estimates, freedoms = map(np.array, zip(*fits, strict=True))
        posterior = softmax(-costs / 2)
        weights[output][free], freedom = posterior @ estimates, freedom + posterior @ freedoms
    errors = windows[:, 0, p:] - regressors @ weights[:, free].T
    root = compute_cholesky(errors.T @ errors / len(errors) + np.diag(dataset.resolution[p:] ** 2)).T

    # In observer form, block k of the state is what the past adds to the whitened output k samples ahead.
    blocks = invert_triangular(root, lower=True) @ weights[:, 1:].transpose(1, 0, 2)
    from_u, K = np.split(blocks.reshape(-1, d), [p], axis=1)
    C, D, n = root @ np.eye(m, m * lags), weights[:, 0, :p], m * lags
    model = assemble_realization(
        np.eye(n, k=m) + K @ C, from_u + K @ D, C, D, np.vstack([K @ root, root]), feedthrough, origin
    )
    if origin is None:
        model.matrix[n:, 0] = means[0, p:] - np.einsum("ilj,lj->i", weights, means)
        model.matrix[:n, 0] = K @ model.matrix[n:, 0]
    padded = np.pad(blocks.transpose(1, 0, 2), ((0, 0), (0, lags), (0, 0)))
    hankel = np.vstack([padded[:, ahead : ahead + lags].reshape(m, -1) for ahead in range(lags)])
    axes, singular_values, _ = np.linalg.svd(
        hankel @ (windows + means)[:, 1:].reshape(len(windows), -1).T, full_matrices=False
    )
    order = max(int(np.sum(np.cumsum(singular_values[::-1] ** 2) > MAX_TRUNCATION_SHARE * freedom)), 1)
    return change_basis(model, axes[:, :order].T, axes[:, :order])._replace(effective_parameters=freedom + m)


def _maximize_evidence(
    gram: Array,
    cross: Array,
    energy: float,
    count: int,
    channels: Indices,
    lags: Indices,
    decay: float,
    correlation: float,
) -> tuple[float, Array, float]:
    """Return -2 log evidence, the weights and their effective number, by MacKay's updates of the variances."""
    profile = decay ** (lags - 1).clip(0)
    kept = profile > MIN_PRIOR_VARIANCE
    channels, lags = channels[kept], lags[kept]
    kernel = (channels == channels[:, None]) * correlation ** np.abs(lags - lags[:, None])
    basis = np.sqrt(profile[kept, None]) * np.linalg.cholesky(kernel)
    gram, cross = basis.T @ gram[kept][:, kept] @ basis, basis.T @ cross[kept]
    variances = np.full(channels.max() + 1, 1e3 / count)  # relative to the noise
    for _ in range(EVIDENCE_ITERATIONS):
        prior = np.sqrt(variances[channels])
        factor = compute_cholesky(gram * np.outer(prior, prior) + np.eye(len(prior)))
        inverse = invert_triangular(factor)
        unit_weights = inverse @ (inverse.T @ (prior * cross))
        determined = np.bincount(channels, 1 - np.sum(inverse**2, axis=1))
        misfit = max(energy - unit_weights @ (prior * cross), 1e-14 * energy)
        variances *= np.bincount(channels, unit_weights**2) * count / (misfit * determined.clip(1e-12))
        variances = variances.clip(1e-6 / count, 1e10 / count)
    weights = np.zeros(len(kept))
    weights[kept] = basis @ (prior * unit_weights)
    return count * np.log(misfit) + 2 * np.log(factor.diagonal()).sum(), weights, determined.sum()
