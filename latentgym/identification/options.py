"""The choices that a caller may fix, and the form in which every method receives them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latentgym.core.limits import MAX_DELAY, MAX_HISTORY, MAX_ORDER
from latentgym.core.validation import Array, Indices, Mask, as_choice, as_optional_flag, as_size

ARX = "arx"
STATE_SPACE = "state-space"
BOX_JENKINS = "box-jenkins"
METHODS = (STATE_SPACE, BOX_JENKINS, ARX)
MAX_RELATIVE_DEGREE_DELAY = 2  # samples

type FeedthroughOption = bool | str | int | Sequence[str | int] | None
type PairOption = float | Sequence[float | None] | Sequence[Sequence[float | None]] | Array | None


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `LearnedKalman`, where their meanings are given. None leaves a choice to the data.

    Attributes:
        methods: the methods that compete.

    Raises:
        ValueError: if a size is past its limit, a flag is not a bool, or a method is unknown.
    """

    methods: tuple[str, ...] = METHODS
    order: int | None = None
    history: int | None = None
    feedthrough: FeedthroughOption = None
    intercept: bool | None = None
    delays: PairOption = None
    gain_signs: PairOption = None
    polish: bool = False
    remove_spikes: bool = False

    def __post_init__(self) -> None:
        for method in self.methods:
            as_choice(method, "method", METHODS)
        as_size(self.order, "order", MAX_ORDER)
        as_size(self.history, "history", MAX_HISTORY)
        for name in ("intercept", "polish", "remove_spikes"):
            as_optional_flag(getattr(self, name), name)

    def get_delays(self, output_count: int, input_count: int) -> Array:
        """Return `delays` as an array (m, p), with NaN where a dead time is unknown."""
        delays = _as_pair_table(self.delays, "delays", output_count, input_count)
        if ((delays < 0) | (delays > MAX_DELAY)).any():
            raise ValueError(f"delays must be from 0 to {MAX_DELAY:,} samples, or None, not {self.delays!r}.")
        return delays

    def get_gain_signs(self, output_count: int, input_count: int) -> Array:
        """Return `gain_signs` as an array (m, p), with NaN where a sign is unknown."""
        signs = _as_pair_table(self.gain_signs, "gain_signs", output_count, input_count)
        if ((np.abs(signs) > 0) & (np.abs(signs) != 1)).any():
            raise ValueError(f"gain_signs must be 1, -1, 0 (no path) or None (unknown), not {self.gain_signs!r}.")
        return signs


def _as_pair_table(value: Any, name: str, output_count: int, input_count: int) -> Array:
    """Return a table (m, p) from such a table, from one row for all outputs, or from one value for all pairs."""
    shape = (output_count, input_count)
    layout = f"a row for each of the {output_count} output(s), with a number or None for each of {input_count} input(s)"
    try:
        table = np.array(value, dtype=float)  # None becomes NaN
    except TypeError, ValueError:
        raise ValueError(f"{name} must have {layout}, not {value!r}.") from None
    if table.shape not in (shape, (1, input_count), (input_count,), ()):
        raise ValueError(f"{name} has shape {table.shape}, but must have {layout}.")
    return np.full(shape, table)


@dataclass(frozen=True, eq=False, kw_only=True)
class Constraints:
    """What every method obeys: the options, and what the record shows before any model is fitted.

    Channels are those of the `Dataset`.

    Attributes:
        order: the number of states, without those of dead time.
        history: the number of lags in a method's regression.
        polish: whether a method iterates beyond its first estimate.
        intercept: False fixes the operating point at the user's zero, and True has it fitted.
        origin: (p + m,) the user's zero if that is required or the data show no offset; else None.
        feedthrough: (p,) the inputs that may act within the sample.
        has_feedback: whether an input reacts to the outputs.
        gain_signs: (m, p) the signs that the user gave; 0 for no path, and NaN where unknown.
        delays: (m, p) the dead times that the user gave, in samples; NaN where unknown.
        detected_delays: (p,) the whole samples for which an input has no effect on any output.
    """

    order: int | None = None
    history: int | None = None
    polish: bool = True
    intercept: bool | None = None
    origin: Array | None = None
    feedthrough: Mask
    has_feedback: bool = False
    gain_signs: Array
    delays: Array
    detected_delays: Indices

    @property
    def has_path(self) -> Mask:
        """(m, p): whether the input may act on the output."""
        return np.asarray(self.gain_signs != 0)

    @property
    def whole_delays(self) -> Indices:
        """(m, p): the whole samples of each dead time, as given or else as detected.

        A short detected one is left out. It may be a plant's relative degree, which the model's states hold anyway.
        """
        detected = np.where(self.detected_delays > MAX_RELATIVE_DEGREE_DELAY, self.detected_delays, 0)
        return np.where(np.isnan(self.delays), detected, self.delays).astype(np.int64)

    @property
    def shared_delays(self) -> Indices:
        """(p,): the whole samples of dead time that each input has to every output."""
        return np.asarray(self.whole_delays.min(axis=0))

    def count_min_history(self) -> int:
        """Return the lags that a regression needs to hold `order` states, at one per lag and output.

        Raises:
            ValueError: if `history` is shorter.
        """
        output_count = len(self.delays)
        min_history = -(-(self.order or 1) // output_count)
        if self.history and self.history < min_history:
            raise ValueError(
                f"order={self.order} with {output_count} output(s) needs a history of at least {min_history}, "
                f"not {self.history}."
            )
        return min_history

    def select_channels(self, inputs: Indices, outputs: Indices) -> Constraints:
        """Return the constraints of `Dataset.select_channels(inputs, outputs)`."""
        pairs = np.ix_(outputs, inputs)
        channels = np.append(inputs, len(self.feedthrough) + outputs)
        return replace(
            self,
            origin=None if self.origin is None else self.origin[channels],
            feedthrough=self.feedthrough[inputs],
            gain_signs=self.gain_signs[pairs],
            delays=self.delays[pairs],
            detected_delays=self.detected_delays[inputs],
        )
