"""Converts between a model with dead time and its core. `delays` has the same operations on matrices."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latentgym.statespace.delays import Taps, append_delay_states, as_taps, remove_delay_states
lazy from latentgym.statespace.model import InnovationModel


def check_registers(model: InnovationModel, core_order: int) -> None:
    """Raise unless the states after `core_order` are shift registers that the plant reads only at its taps."""
    taps = model.taps
    expected_A, expected_B = append_delay_states(*remove_delay_states(model.A, model.B, taps), taps)
    must_be_zero = (
        model.A - expected_A,
        model.B - expected_B,
        model.C[:, core_order:],
        model.D[:, model.input_delays > 0],
        model.K[core_order:],
        model.drift[core_order:],
    )
    if not any(map(np.any, must_be_zero)):
        return
    has_taps = model.input_taps is not None
    argument = f"input_taps={taps}" if has_taps else f"input_delays={model.input_delays}"
    raise ValueError(
        f"{argument}, but the last {model.order - core_order} states are not their shift registers. "
        f"Build the model without delays, then call {'attach_registers' if has_taps else 'with_input_delays'}."
    )


def remove_registers(model: InnovationModel) -> InnovationModel:
    """Return the core of a model that has dead time: no delay states, and one input for each tap."""
    channels, lags = model.taps
    A, B = remove_delay_states(model.A, model.B, model.taps)
    n = len(A)
    names = model.input_names
    if model.input_taps is not None:
        names = tuple(f"{names[channel]}[t-{lag}]" for channel, lag in zip(channels, lags, strict=True))
    return replace(
        model,
        A=A,
        B=B,
        C=model.C[:, :n],
        D=np.where(lags == 0, model.D[:, channels], 0.0),
        K=model.K[:n],
        drift=model.drift[:n],
        u_offset=model.u_offset[channels],
        input_names=names,
        input_delays=np.zeros_like(lags),
        input_std=model.input_std[channels],
        input_correlation=model.input_correlation[channels],
        input_taps=None,
    )


def attach_registers(core: InnovationModel, taps: Taps, input_names: Sequence[str]) -> InnovationModel:
    """Return the model in which `core` reads the `taps` of one shift register per input.

    Args:
        core: a model without dead time that has k inputs, one per tap. Its `u_offset`, `input_std` and
            `input_correlation` repeat the values of each tap's input. Its input names are ignored.
        taps: the k taps.
        input_names: the names of the p inputs.

    Returns:
        A model with p inputs. Its states are those of `core`, then each input's register, up to its largest lag.

    Raises:
        ValueError: if `taps` are invalid, or if `core` has dead time, another number of inputs, feedthrough from
            a tap whose lag is not 0, or different offsets or imputation models among the taps of one input.
    """
    taps = as_taps(taps, "taps", len(input_names))
    _check_core(core, taps)
    A, B = append_delay_states(core.A, core.B, taps)
    delay_state_count = len(A) - core.order
    first_taps = taps.first_indices
    return replace(
        core,
        A=A,
        B=B,
        C=np.pad(core.C, ((0, 0), (0, delay_state_count))),
        D=core.D[:, first_taps],
        K=np.pad(core.K, ((0, delay_state_count), (0, 0))),
        drift=np.pad(core.drift, (0, delay_state_count)),
        u_offset=core.u_offset[first_taps],
        input_names=tuple(input_names),
        input_delays=taps.delays,
        input_std=core.input_std[first_taps],
        input_correlation=core.input_correlation[first_taps],
        input_taps=taps,
    )


def _check_core(core: InnovationModel, taps: Taps) -> None:
    """Raise unless the inputs of `core` can be the signals at `taps`."""
    if core.core is not core:
        raise ValueError(f"core has dead time of its own, with lags {core.taps.lags}; pass core.core.")
    if len(core.input_names) != len(taps.lags):
        raise ValueError(f"core has {len(core.input_names)} input(s), but needs one for each of {len(taps.lags)} taps.")
    if (has_delayed_feedthrough := core.D.any(axis=0) & (taps.lags > 0)).any():
        raise ValueError(
            f"D is nonzero for input(s) {taps.channels[has_delayed_feedthrough]} at lag(s) "
            f"{taps.lags[has_delayed_feedthrough]}, but only lag 0 may have feedthrough. Set that column of D to 0, "
            "and pass the term through a state."
        )
    first_of_same_input = taps.first_indices[taps.channels]
    for name in ("u_offset", "input_std", "input_correlation"):
        values = getattr(core, name)
        rounding_error = 1e-12 * np.abs(values).max(initial=0)
        if (np.abs(values - values[first_of_same_input]) > rounding_error).any():
            raise ValueError(
                f"core.{name}={values} differs among the taps of one input, with channels={taps.channels}; "
                "repeat each input's value for all of its taps."
            )
