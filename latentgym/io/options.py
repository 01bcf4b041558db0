"""The arguments of `lg.read`, validated."""

from dataclasses import dataclass
from typing import Any

from latentgym.core.validation import as_choice, as_count, as_optional_flag, as_positive

WHITESPACE = r"\s+"
DELIMITER_NAMES = {"tab": "\t", r"\t": "\t", "space": WHITESPACE, " ": WHITESPACE}
TIME_OPTIONS = ("time_unit", "time_format", "timezone")


@dataclass(frozen=True)
class ReadOptions:
    """See `lg.read`. With `allow_absent_outputs`, an output without a column is missing throughout."""

    inputs: Any = None
    outputs: Any = None
    time: Any = None
    dt: float | None = None
    decimal: str | None = None
    resample: bool = False
    sheet: str | int | None = None
    time_unit: str | None = None
    time_format: str | None = None
    timezone: str | None = None
    header_row: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    allow_absent_outputs: bool = False

    def __post_init__(self) -> None:
        if self.decimal is not None:
            as_choice(self.decimal, "decimal mark", (".", ","))
        if self.dt is not None:
            as_positive(self.dt, "dt")
        if self.header_row is not None:
            as_count(self.header_row, "header_row", minimum=0)
        for name in (*TIME_OPTIONS, "delimiter", "encoding"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} must be text, not {getattr(self, name)!r}.")
        if self.delimiter not in (None, *DELIMITER_NAMES) and len(self.delimiter or "") != 1:
            raise ValueError(f"delimiter must be one character, 'tab' or 'space', not {self.delimiter!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"encoding={self.encoding!r} is unknown; give a name such as 'utf-8'.") from None
        if as_optional_flag(self.resample, "resample") and self.time is False:
            raise ValueError("resample needs the time column, which time=False (--no-time) ignores.")

    @property
    def expected_names(self) -> list[str]:
        """The columns that are asked for by name."""
        keys = [*list_keys(self.inputs), *list_keys(self.outputs), self.time]
        return [key for key in keys if isinstance(key, str)]

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        """Raise ValueError if any of the options `names` is given."""
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} (--{name.replace('_', '-')}) does not apply: {reason}.")


def list_keys(keys: Any) -> list[Any]:
    """Return a list of column names or positions, from None, one, or several."""
    if keys is None:
        return []
    return [keys] if isinstance(keys, str) or not hasattr(keys, "__iter__") else list(keys)
