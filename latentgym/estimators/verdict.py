"""Whether to trust a model. Every summary and report shows this one verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from latentgym.core.validation import Array, Mask
from latentgym.identification import FAILURE_LEVEL
from latentgym.statespace.model import InnovationModel
from latentgym.statespace.responses import (
    INTERVAL_SCORE,
    DcGain,
    compute_dc_gain,
    compute_poles,
    compute_settled_response,
    find_unstable_poles,
    has_settling_plant,
)
from latentgym.statespace.uncertainty import ModelUncertainty, make_exact_uncertainty

NO_UNCERTAINTY = "This model has no uncertainty: it is from a version 1 file or a plugin, or has over 3,000 parameters."
TRUSTED = "trusted"
LIMITED = "limited"
UNTRUSTED = "untrusted"

MAX_TRUSTED_ERROR = 0.1  # half a gain's 95% interval, relative to the size of its response
MAX_NEGLIGIBLE_ERROR = 0.2  # likewise, for a gain whose interval holds zero
MIN_RELEVANT_SHARE = 0.25  # of the largest effect on an output; a smaller response counts as having this size
MAX_TIED_RATIO = 1.02  # of the error to that of repeating the last sample
MAX_HELD_OUT_RATIO = 2.0  # of the error on held-out rows to that on the rows before them
NONLINEARITY_LEVEL = 1e-4  # the significance level of the nonlinearity test
MIN_NONLINEAR_SHARE = 0.03  # of the linear effect; a smaller nonlinearity is not reported
MAX_LISTED_NAMES = 6


class Finding(NamedTuple):
    """One reason not to trust a model.

    Attributes:
        kind: "prediction", "generalization", "unstable", "nonlinear", "change", "residuals", "excitation",
            "ambiguous" or "unchecked".
        evidence: a sentence on what was found.
        advice: a sentence on what to do about it.
        channels: the names of those that it concerns; empty if it concerns all.
    """

    kind: str
    evidence: str
    advice: str
    channels: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Verdict:
    """How far a model can be trusted. `str(verdict)` is its text in the summary.

    Attributes:
        level: "trusted" if there is no finding; "untrusted" if the model predicts clearly worse than repeating
            the last sample; else "limited".
        findings: the reasons, the most serious first.
        is_gain_determined: (m, p) False where the data leave open even the sign of a gain that may matter.
    """

    level: str
    findings: tuple[Finding, ...]
    is_gain_determined: Mask

    @property
    def is_trusted(self) -> bool:
        """Whether all residual and validation tests passed."""
        return self.level == TRUSTED

    @property
    def headline(self) -> str:
        """The first line of the text."""
        if self.is_trusted:
            return "Trust: all residual and validation tests passed, within the range of the data."
        return f"Trust: {'LIMITED' if self.level == LIMITED else 'NONE'}."

    def __str__(self) -> str:
        lines = [f"  {finding.evidence} {finding.advice}" for finding in self.findings]
        return "\n".join([self.headline, *lines])


def compute_verdict(model: InnovationModel, uncertainty: ModelUncertainty | None, options: Sequence[str]) -> Verdict:
    """Return the verdict on `model`.

    Args:
        model: a fitted model.
        uncertainty: with its checks; None if it is unknown.
        options: the names of the arguments by which the user constrained the fit.
    """
    effective_uncertainty = uncertainty or make_exact_uncertainty(model)
    gain = compute_dc_gain(model, effective_uncertainty)
    relative_errors = _compute_relative_errors(model, effective_uncertainty, gain)
    is_sign_determined = INTERVAL_SCORE * gain.std < np.abs(gain.mean)
    is_determined = is_sign_determined | (relative_errors <= MAX_NEGLIGIBLE_ERROR)
    findings = [
        *_check_predictions(model, effective_uncertainty),
        *_check_stability(model, effective_uncertainty),
        *_check_residuals(effective_uncertainty, options),
        *_check_excitation(model, effective_uncertainty, relative_errors, is_determined),
        *_check_ambiguity(model, effective_uncertainty),
    ]
    if uncertainty is None:
        findings.append(Finding("unchecked", NO_UNCERTAINTY, "Validate it on data that it was not fitted to."))
    if _is_worse_than_persistence(effective_uncertainty):
        level = UNTRUSTED
    elif findings:
        level = LIMITED
    else:
        level = TRUSTED
    return Verdict(level, tuple(findings), is_determined)


def _is_worse_than_persistence(uncertainty: ModelUncertainty) -> bool:
    """Return whether the geometric mean of the outputs' persistence ratios exceeds `MAX_TIED_RATIO`."""
    ratios = np.array(uncertainty.checks.persistence_ratios)
    log_ratios = np.log(ratios[ratios > 0])
    return bool(log_ratios.sum() > len(log_ratios) * np.log(MAX_TIED_RATIO))


def _compute_relative_errors(model: InnovationModel, uncertainty: ModelUncertainty, gain: DcGain) -> Array:
    """Return (m, p) the half-width of each gain's 95% interval, relative to the size of its response."""
    step_response = compute_settled_response(model, uncertainty)
    if step_response is None:
        sizes = np.abs(gain.mean)
        errors = gain.std
    else:
        final_sizes = np.where(gain.is_slope, 0.0, np.abs(gain.mean))
        sizes = np.maximum(np.abs(step_response).max(axis=0), final_sizes)
        # The error of a slope accumulates over the duration of the response.
        duration = len(step_response) * (model.dt or 1.0)
        errors = np.where(gain.is_slope, gain.std * duration, gain.std)
    # An input need not affect every output, so a small gain is compared with the output's largest effect or its noise.
    largest_effects = (sizes * model.input_std).max(axis=1, initial=0.0)
    output_scales = np.maximum(largest_effects, np.sqrt(model.innovation_cov.diagonal()))
    input_scales = np.where(model.input_std > 0, model.input_std, np.inf)
    min_sizes = MIN_RELEVANT_SHARE * output_scales[:, None] / input_scales
    reference_sizes = np.maximum(sizes, min_sizes).clip(min=1e-150)  # avoids a division by zero
    return np.asarray(INTERVAL_SCORE * errors / reference_sizes)


def _select_names(names: Sequence[str], is_selected: Mask) -> tuple[str, ...]:
    """Return the `names` at which `is_selected` is True."""
    return tuple(names[index] for index in np.flatnonzero(is_selected).tolist())


def _join_names(names: Sequence[str]) -> str:
    """Return "a, b and c", abbreviated to `MAX_LISTED_NAMES` entries."""
    if len(names) > MAX_LISTED_NAMES:
        names = [*names[: MAX_LISTED_NAMES - 1], f"{len(names) - MAX_LISTED_NAMES + 1} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _check_predictions(model: InnovationModel, uncertainty: ModelUncertainty) -> Iterator[Finding]:
    """Yield the findings on outputs that are predicted worse than by persistence, or much worse on held-out rows."""
    ratios = np.array(uncertainty.checks.persistence_ratios)
    if names := _select_names(model.output_names, ratios > 1):
        yield Finding(
            "prediction",
            f"It predicts {_join_names(names)} no better than repeating the last sample, with up to "
            f"{np.nanmax(ratios):.2f} times the error.",
            "Check that the log holds what drives the outputs, in one regime of the plant.",
            names,
        )
    ratios = np.array(uncertainty.checks.held_out_ratios)
    if names := _select_names(model.output_names, ratios > MAX_HELD_OUT_RATIO):
        yield Finding(
            "generalization",
            f"Its error in {_join_names(names)} is {np.nanmax(ratios):.2g} times as large on held-out rows as on the "
            "rows before them.",
            "Look for a change near the end of the log, or record for longer.",
            names,
        )


def _check_stability(model: InnovationModel, uncertainty: ModelUncertainty) -> Iterator[Finding]:
    """Yield a finding if a pole is significantly unstable."""
    poles = compute_poles(model, uncertainty)
    if not find_unstable_poles(poles).any():
        return
    if uncertainty.checks.feedback_inputs:
        advice = "A plant under feedback may well be unstable; use the model as a filter or in a loop, not to simulate."
    else:
        advice = "If the plant is stable, look for a drift or a nonlinearity in the log; else use it as a filter only."
    evidence = f"The model is unstable, with a pole at radius {abs(poles.mean[0]):.6g}, so it never reaches its gains."
    yield Finding("unstable", evidence, advice)


def _check_residuals(uncertainty: ModelUncertainty, options: Sequence[str]) -> Iterator[Finding]:
    """Yield the findings on the residuals. A nonlinearity or a change explains why the general tests fail."""
    checks = uncertainty.checks
    is_nonlinear = checks.nonlinearity_p_value < NONLINEARITY_LEVEL and checks.nonlinear_share > MIN_NONLINEAR_SHARE
    findings = []
    if is_nonlinear:
        evidence = f"The plant is nonlinear: nonlinear terms have {checks.nonlinear_share:.0%} of the linear effect."
        advice = "Try NonlinearKalman (--estimator nonlinear-kalman), or fit a narrower range."
        findings.append(Finding("nonlinear", evidence, advice))
    if checks.change_sample is not None:
        evidence = (
            f"The plant changes near sample {checks.change_sample:,}, with time or with the operating point, so this "
            "model is an average."
        )
        findings.append(Finding("change", evidence, "Fit the parts separately."))
    if not findings and checks.input_p_value < FAILURE_LEVEL:
        evidence = f"Past inputs predict part of the errors (p = {checks.input_p_value:.1g}), so dynamics are missing."
        findings.append(Finding("residuals", evidence, "Check the step responses against a test on the plant."))
    if not findings and checks.whiteness_p_value < FAILURE_LEVEL:
        evidence = f"Past errors predict later ones (p = {checks.whiteness_p_value:.1g}), so the filter is not optimal."
        findings.append(Finding("residuals", evidence, "Look for a disturbance that can be logged as an input."))
    # A wrong argument fails these tests too, and is the easier cause to rule out.
    first_step = f"First fit again without the given {_join_names(options)}. " if options else ""
    for finding in findings:
        yield finding._replace(advice=first_step + finding.advice)


def _check_excitation(
    model: InnovationModel, uncertainty: ModelUncertainty, relative_errors: Array, is_determined: Mask
) -> Iterator[Finding]:
    """Yield one finding for each group of inputs with uncertain gains that need the same remedy."""
    groups: dict[str, list[int]] = {}
    is_uncertain = (relative_errors > MAX_TRUSTED_ERROR).any(axis=0)
    for channel in np.flatnonzero(is_uncertain).tolist():
        advice = _choose_excitation_advice(model, uncertainty, channel)
        groups.setdefault(advice, []).append(channel)
    for advice, channels in groups.items():
        names = tuple(model.input_names[channel] for channel in channels)
        if is_determined[:, channels].all():
            max_error = relative_errors[:, channels].max()
            evidence = f"The gains of {_join_names(names)} are uncertain by up to {max_error:.0%}."
        else:
            evidence = f"The data do not determine every gain of {_join_names(names)}."
        yield Finding("excitation", evidence, advice, names)


def _choose_excitation_advice(model: InnovationModel, uncertainty: ModelUncertainty, channel: int) -> str:
    """Return the advice for input `channel`. Only a two-level input is assumed to be one that the user can step."""
    checks = uncertainty.checks
    has_two_levels = bool(checks.step_sizes) and not np.isnan(checks.step_sizes[channel])
    is_unidentified = channel in uncertainty.unidentified_inputs
    if channel in checks.feedback_inputs and not has_two_levels:
        alternative = "if it acts within a sample, pass feedthrough" if is_unidentified else "else record for longer"
        return f"If a controller sets the input, add a slow test signal to it or to the set point; {alternative}."
    if is_unidentified:
        return "Record a period in which each input varies independently of the others."
    if not has_two_levels:
        return "Record for longer, over a period with larger and slower changes of the input."
    if not has_settling_plant(model, uncertainty):
        return "Record larger or longer pulses, in both directions."
    return "Record larger steps, each held until the outputs settle."


def _check_ambiguity(model: InnovationModel, uncertainty: ModelUncertainty) -> Iterator[Finding]:
    """Yield the findings on inputs whose feedthrough, gain or dead time the data do not identify."""
    if names := tuple(model.input_names[channel] for channel in uncertainty.checks.ambiguous_inputs):
        evidence = f"The data cannot tell whether {_join_names(names)} acts within a sample or reacts to the outputs."
        yield Finding("ambiguous", evidence, "Say which, with the argument feedthrough.", names)
    if names := tuple(model.input_names[channel] for channel in uncertainty.checks.confounded_inputs):
        evidence = f"The outputs drift, and a single step of {_join_names(names)} cannot tell its gain from that drift."
        yield Finding("ambiguous", evidence, "Record several steps, in both directions.", names)
    if finding := find_ambiguous_dead_time(model, uncertainty):
        yield finding


def find_ambiguous_dead_time(model: InnovationModel, uncertainty: ModelUncertainty) -> Finding | None:
    """Return the finding on periodic inputs with a dead time, if there are any."""
    lengths = model.taps.register_lengths
    names = tuple(model.input_names[index] for index in uncertainty.checks.periodic_inputs if lengths[index] > 1)
    if not names:
        return None
    evidence = f"With periodic {_join_names(names)}, another dead time fits as well, perhaps with the opposite sign."
    return Finding("ambiguous", evidence, "Give delays, or record steps of uneven length.", names)
