"""From runs and options to the dataset and the constraints that every method receives."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.data.channels import select_channels
from latentgym.data.trajectory import Trajectory
from latentgym.identification.data.clipping import find_clipped_samples
from latentgym.identification.data.dataset import ChannelTransform, Dataset
from latentgym.identification.data.delays import detect_delays
from latentgym.identification.data.feedback import InputCoupling, make_uncoupled, select_input_coupling
from latentgym.identification.data.history import select_history
from latentgym.identification.data.imputation import (
    has_enough_windows,
    impute_dense_gaps,
    impute_gaps,
    needs_imputation,
)
from latentgym.identification.data.moments import get_lagged_moments
from latentgym.identification.data.outliers import find_measurement_errors
from latentgym.identification.data.preprocessing import PreprocessedData, preprocess_data
from latentgym.identification.data.structure import (
    ModelStructure,
    find_collinear_inputs,
    has_offset,
    select_structure,
)
from latentgym.identification.options import Constraints, FitOptions

MIN_INPUT_ERROR_EVIDENCE = 0.05  # the change in log variance per output that decides about isolated input values


@dataclass(frozen=True, eq=False)
class PreparedData:
    """A record that is ready for any method.

    Attributes:
        dataset: standardised, without outliers and redundant channels.
        transform: relates its channels to the user's.
        constraints: what every method must obey.
        coupling: the tests for feedback and feedthrough.
        outlier_count: the samples that were set to missing.
        notes: what the user should know about the data.
    """

    dataset: Dataset
    transform: ChannelTransform
    constraints: Constraints
    coupling: InputCoupling
    outlier_count: int
    notes: tuple[str, ...]

    @cached_property
    def delayed_dataset(self) -> Dataset:
        """The dataset with each input late by the dead time that it has to every output."""
        return self.dataset.delay_inputs(self.constraints.shared_delays)


def prepare_data(runs: list[Trajectory], options: FitOptions, min_lags: int = 0) -> PreparedData:
    """Clean `runs`, and decide what does not depend on the method.

    Args:
        runs: with the same channels.
        options: the user's choices.
        min_lags: the lags of moments that the caller will need, which saves a pass over the samples.

    Raises:
        ValueError: if an option does not fit the channels, the record is too short, or the plant cannot be identified.
    """
    user_shape = (len(runs[0].output_names), len(runs[0].input_names))
    delays = options.get_delays(*user_shape)
    gain_signs = options.get_gain_signs(*user_shape)
    data = preprocess_data(runs, remove_sentinels=options.remove_spikes)
    outlier_count = 0
    notes: list[str] = []
    if options.remove_spikes:
        runs, data, outlier_count, notes = _remove_measurement_errors(runs, data)

    structure = _fit_regression(data.dataset, options.history, min_lags)
    collinear, redundant = find_collinear_inputs(data.dataset, structure)
    names = data.dataset.names
    notes += [
        f"Input {names[index]!r} is nearly collinear with {list(names[:index])}: the data cannot determine each "
        "effect well."
        for index in collinear
        if index not in redundant
    ]
    if redundant:
        redundant_names = [names[index] for index in redundant]
        data = preprocess_data(runs, collinear_inputs=redundant_names)
        structure = _fit_regression(data.dataset, options.history, min_lags)

    dataset, transform = data.dataset, data.transform
    pairs = np.ix_(transform.kept_outputs, transform.kept_inputs)
    coupling = _select_coupling(dataset, structure, _get_feedthrough(options, transform), runs)
    _check_delays(dataset, delays[pairs], _get_feedthrough(options, transform))
    constraints = _select_constraints(dataset, structure, coupling, options, delays[pairs], gain_signs[pairs])
    all_notes = (*transform.notes, *coupling.notes, *notes)
    return PreparedData(dataset, transform, constraints, coupling, outlier_count, all_notes)


def _fit_regression(dataset: Dataset, history: int | None, min_lags: int = 0) -> ModelStructure:
    """Return the regression without feedthrough, on imputed data if there are too few complete windows."""
    complete = impute_dense_gaps(dataset)
    if min_lags and history:
        complete.require_windows(min_lags + 1, (history + 1) * dataset.signals.shape[1] + 2)
        get_lagged_moments(complete, min_lags)
    return select_structure(complete, np.zeros(dataset.p, dtype=bool), history=history)


def _remove_measurement_errors(
    runs: list[Trajectory], data: PreprocessedData
) -> tuple[list[Trajectory], PreprocessedData, int, list[str]]:
    """Return the cleaned runs, their dataset, the number of samples that are now missing, and notes."""
    count = 0
    if data.sentinels is not None:
        count += int(data.sentinels.sum())
        runs = _replace_samples(runs, "y", data.sentinels, np.nan)
    if data.isolated_inputs is not None and _are_input_errors(runs, data, data.isolated_inputs):
        count += int(data.isolated_inputs.sum())
        runs = _replace_samples(runs, "u", data.isolated_inputs, np.nan)
        data = preprocess_data(runs)._replace(extreme_outputs=data.extreme_outputs)

    clipped, notes = _find_clipped_outputs(runs, data)
    if notes:
        runs = _replace_samples(runs, "y", clipped, np.nan)
        data = preprocess_data(runs)

    outliers, transient_length = find_measurement_errors(data.dataset)
    if outliers.any():
        count += int(outliers.sum())
        copies = data.transform.to_user[len(runs[0].input_names) :, data.dataset.p :] != 0
        runs = _replace_samples(runs, "y", outliers @ copies.T, np.nan)
    if transient_length:
        runs = [run[transient_length:] for run in runs]
        notes.append(f"The first {transient_length} samples of each run are a start-up transient, and were left out.")
    if outliers.any() or transient_length:  # they have distorted the scales
        data = preprocess_data(runs)
    return runs, data, count, notes


def _find_clipped_outputs(runs: list[Trajectory], data: PreprocessedData) -> tuple[Mask, list[str]]:
    """Return the clipped samples (N, user outputs), and a note for each output that has some."""
    clipped = np.zeros((len(data.dataset), len(runs[0].output_names)), dtype=bool)
    notes = []
    for output in data.extreme_outputs:
        signal = np.concatenate([run.y[:, output] for run in runs])
        clipped[:, output] = find_clipped_samples(signal)
        if limits := [f"{limit:.6g}" for limit in np.unique(signal[clipped[:, output]])]:
            notes.append(
                f"Output {runs[0].output_names[output]!r} is clipped at {' and '.join(limits)}: its "
                f"{clipped[:, output].sum():,} samples there count as missing."
            )
    return clipped, notes


def _replace_samples(runs: list[Trajectory], signal: str, mask: Mask, value: Array | float) -> list[Trajectory]:
    """Return `runs` with `value` in the `signal` "u" or "y", wherever `mask` holds. It covers all runs, stacked."""
    masks = np.split(mask, np.cumsum([len(run) for run in runs[:-1]], dtype=np.int64))
    changes = [{signal: np.where(each, value, getattr(run, signal))} for run, each in zip(runs, masks, strict=True)]
    return [replace(run, **change) for run, change in zip(runs, changes, strict=True)]  # type: ignore[arg-type]


def _are_input_errors(runs: list[Trajectory], data: PreprocessedData, isolated: Mask) -> bool:
    """Return whether the `isolated` input values (N, p) are errors, and not pulses to which the outputs respond."""
    medians = np.nanmedian(np.where(isolated, np.nan, np.vstack([run.u for run in runs])), axis=0)
    without = preprocess_data(_replace_samples(runs, "u", isolated, medians))
    improvement = _compute_log_variance(data.dataset) - _compute_log_variance(without.dataset)
    # A dead time hides the response from the regression. Then only an error code is taken for an error.
    return improvement > (-MIN_INPUT_ERROR_EVIDENCE if data.has_input_sentinels else MIN_INPUT_ERROR_EVIDENCE)


def _compute_log_variance(dataset: Dataset) -> float:
    """Return the log variance of the one-step regression's residuals, averaged over the outputs."""
    moments = select_history(impute_gaps(dataset))[0]
    return float(np.log(moments.factor.diagonal()[-dataset.m :] ** 2 / moments.count).mean())


def _get_feedthrough(options: FitOptions, transform: ChannelTransform) -> Mask | None:
    """Return the `feedthrough` option as a mask over the dataset's inputs, or None."""
    if options.feedthrough is None:
        return None
    if isinstance(options.feedthrough, bool | np.bool_):
        return np.full(len(transform.kept_inputs), options.feedthrough)
    return select_channels(options.feedthrough, transform.input_names, "feedthrough")[transform.kept_inputs]


def _check_delays(dataset: Dataset, delays: Array, feedthrough: Mask | None) -> None:
    """Raise ValueError if the given `delays` (m, p) do not fit the record, or contradict the given `feedthrough`."""
    longest_run = int((dataset.run_stops - dataset.run_starts).max())
    if (delays > longest_run / 2).any():
        raise ValueError(
            f"delays has a dead time of {np.nanmax(delays):g} samples, but the longest run has {longest_run} rows. "
            "A run must be at least twice as long; note that delays are in samples, not seconds."
        )
    if feedthrough is not None and (is_contradicted := feedthrough & (delays > 0).all(axis=0)).any():
        raise ValueError(
            f"feedthrough lets input {dataset.names[int(is_contradicted.argmax())]!r} act within the sample, but "
            "delays gives it a dead time to every output. Leave that input out of feedthrough."
        )


def _select_coupling(
    dataset: Dataset, structure: ModelStructure, feedthrough: Mask | None, runs: list[Trajectory]
) -> InputCoupling:
    """Test for feedback and feedthrough. Imputation leaks the future into the past, so only measured samples count."""
    may_feed_through = not all(run.strictly_proper for run in runs)
    if not needs_imputation(dataset):
        return select_input_coupling(dataset, structure.moments, structure.history, feedthrough, may_feed_through)
    if has_enough_windows(dataset, history=1):
        return select_input_coupling(dataset, get_lagged_moments(dataset, 1), 1, feedthrough, may_feed_through)
    return make_uncoupled(np.zeros(dataset.p, dtype=bool) if feedthrough is None else feedthrough)


def _select_constraints(
    dataset: Dataset,
    structure: ModelStructure,
    coupling: InputCoupling,
    options: FitOptions,
    delays: Array,
    gain_signs: Array,
) -> Constraints:
    """Add the dead times that the user left open, and then test for an offset."""
    structure = replace(structure, feedthrough=coupling.feedthrough)
    may_delay = (np.isnan(delays) & (gain_signs != 0)).any(axis=0) & ~coupling.feedthrough
    may_delay &= ~coupling.narrow_band  # within a narrow band, a delay is only a phase
    complete = impute_dense_gaps(dataset)
    constraints = Constraints(
        order=options.order,
        history=options.history,
        polish=options.polish,
        intercept=options.intercept,
        feedthrough=coupling.feedthrough,
        has_feedback=bool(coupling.feedback.any()),
        gain_signs=gain_signs,
        delays=delays,
        detected_delays=detect_delays(complete, structure, may_delay),
    )
    if options.intercept is None and dataset.spans_zero.all():
        shared_delays = constraints.shared_delays
        if shared_delays.any():
            structure = select_structure(complete.delay_inputs(shared_delays), coupling.feedthrough)
        rests_at_zero = not has_offset(structure, dataset.origin)
    else:
        rests_at_zero = options.intercept is False
    return replace(constraints, origin=dataset.origin) if rests_at_zero else constraints
