"""The choices that a caller may fix."""

from collections.abc import Sequence
from dataclasses import dataclass

from latentgym.core.limits import MAX_HISTORY, MAX_ORDER
from latentgym.core.validation import as_optional_flag, as_size

type FeedthroughOption = bool | str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class FitOptions:
    """None leaves a choice to the data. See `LearnedKalman` for the meanings."""

    order: int | None = None
    history: int | None = None
    feedthrough: FeedthroughOption = None
    intercept: bool | None = None
    polish: bool = False
    remove_spikes: bool = False

    def __post_init__(self) -> None:
        as_size(self.order, "order", MAX_ORDER)
        as_size(self.history, "history", MAX_HISTORY)
        for name in ("intercept", "polish", "remove_spikes"):
            as_optional_flag(getattr(self, name), name)
