"""A table from any source, and how its columns are found and turned into numbers."""

import re
from collections import Counter
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentgym.core.validation import Array, Mask
from latentgym.data.channels import normalize_name

MISSING = frozenset({"", "nan", "-nan", "na", "n/a", "null", "none", "<na>"})
LOGICAL = {"true": "1", "false": "0", "on": "1", "off": "0"}
_TRAILING_UNIT = re.compile(r"\s*[(\[][^)\]]*[)\]]\s*$")


def simplify_name(name: str) -> str:
    """Return "t1" for "T 1 (°C)". A leading % is the comment sign of a header."""
    return normalize_name(_TRAILING_UNIT.sub("", name)).removeprefix("%")


def make_position_names(count: int) -> list[str]:
    """Return the names of `count` columns without a header."""
    return [f"col{position}" for position in range(count)]


class Numbers(NamedTuple):
    """A column as floats, with the cells that held a status such as "Bad"."""

    values: Array  # NaN for an empty cell or status text
    is_status: Mask
    status_counts: Counter[str]


def _is_status(cell: str) -> bool:
    """Whether text that is no number is a word such as "Bad", and not a mistyped number such as "1O.5"."""
    if cell.startswith("="):  # a formula
        return False
    starts_as_number = re.match(r"""[\s<>~=+\u2212.,'"(-]*\d""", cell)
    digit_count = sum(map(str.isdigit, cell))
    return not digit_count or (not starts_as_number and sum(map(str.isalpha, cell)) > digit_count)


@dataclass
class Table:
    """`frame` has the row numbers that the user sees as its index; its columns go by position."""

    source: str
    frame: pd.DataFrame
    names: list[str]
    metadata: list[list[str]] = field(default_factory=list)  # the rows between the header and the samples
    decimal: str | None = "."  # None where the file does not settle it
    groups: dict[str, list[int]] = field(default_factory=dict)  # an array's name stands for all its columns
    dt: float | None = None
    counter_positions: tuple[int, ...] = (0,)  # columns that may be a clock whatever their name
    index_position: int | None = None  # a DataFrame's index
    strictly_proper: bool = False
    time_unit: str = "s"  # in which to show `dt`

    def column(self, position: int) -> pd.Series:
        """Return the cells of a column."""
        return self.frame[position]

    def list_labels(self, position: int) -> list[str]:
        """Return a column's name without that of its struct, and its cells in the metadata.

        Beside numbers, as in "Min,0,0" or "SampleTime[ms],2", only the part in brackets may be a unit.
        """
        labels = [self.names[position].rpartition(".")[2] if self.groups else self.names[position]]
        for row in self.metadata:
            cell = "".join(row[position : position + 1])
            has_numbers = any(re.fullmatch(r"[-+\d.,eE]*\d", each) and each != "1" for each in row)
            labels += _TRAILING_UNIT.findall(cell) if has_numbers else [cell]
        return [label for label in labels if label.strip("-")] or [""]

    def locate(self, row: int, position: int) -> str:
        """Return the location of a cell for a message. `row` is its index among the samples."""
        return f"{self.source}, row {self.frame.index[row]}, column {self.names[position]!r}"

    def match_name(self, key: str) -> list[tuple[int, str]]:
        """Return positions and channel names for a column's or an array's name; none if nothing has it."""
        key = key.strip()
        for form in (str, normalize_name, simplify_name):
            expected = key if form is str else normalize_name(key)
            found = [position for position, name in enumerate(self.names) if form(name) == expected]
            if len(found) > 1:
                raise ValueError(f"{self.source} has several columns named {key!r}; give a position from {found}.")
            if found:
                return [(found[0], key)]
            for group, positions in self.groups.items():
                if form(group) == expected:
                    return [(position, self.names[position]) for position in positions]
        return []

    def find_columns(self, key: object) -> list[tuple[int, str]]:
        """Return positions and channel names for a name, or else for a 0-based position."""
        if isinstance(key, str):
            if found := self.match_name(key):
                return found
            key = int(key) if key.strip().isdecimal() else key
        if isinstance(key, Integral) and not isinstance(key, bool) and 0 <= int(key) < len(self.names):
            return [(int(key), self.names[int(key)])]
        raise ValueError(f"{self.source} has no column {key!r}. {self.list_columns()}")

    def list_columns(self) -> str:
        """Return a sentence that lists the columns, for a message."""
        shown = ", ".join(f"{position}: {name!r}" for position, name in enumerate(self.names[:40]))
        return f"Its columns, by position from 0, are {shown}{', ...' if len(self.names) > 40 else ''}."

    def parse_numbers(self, position: int, allow_status: bool = True, cells: pd.Series | None = None) -> Numbers:
        """Return a column, or `cells` in its place, as floats. Text that is no number and no status is an error."""
        column = self.column(position) if cells is None else cells
        is_status = np.zeros(len(column), dtype=bool)
        if column.dtype.kind in "fiub":
            values = column.to_numpy(dtype=float, na_value=np.nan)
        elif column.dtype.kind in "mMc":
            raise ValueError(f"{self.source}, column {self.names[position]!r} holds {column.dtype}, not real numbers.")
        else:
            values, is_status = self._parse_text(column, position, allow_status)
        if np.isinf(values).any():
            raise ValueError(f"{self.locate(int(np.isinf(values).argmax()), position)}: the value is infinite.")
        return Numbers(
            values, is_status, Counter(str(cell).strip() for cell in (column[is_status] if is_status.any() else ()))
        )

    def _parse_text(self, column: pd.Series, position: int, allow_status: bool) -> tuple[Array, Mask]:
        present = np.flatnonzero(column.notna())
        original = column.iloc[present].astype(str)
        text = original.str.strip().str.replace("\u2212", "-").str.lower()
        text = text.mask(text.isin(MISSING), "nan").replace(LOGICAL)
        if self.decimal is not None:
            separators = ("." if self.decimal == "," else ",") + " '\u00a0\u202f"
            grouped = text.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+(?:[{self.decimal}]\d*)?")
            # "1.234" among decimal commas may be a thousand or a slip; only its neighbours can tell.
            if (
                grouped & (text.str.contains(self.decimal, regex=False) | text.str.contains(r"\d\D\d{3}\D\d|[^\d.,+-]"))
            ).any():
                text = text.mask(grouped, text.str.replace(f"[{separators}]", "", regex=True))
            if self.decimal == ",":
                text = text.str.replace(".", "?", regex=False).str.replace(",", ".", regex=False)
        bad = (pd.to_numeric(text, errors="coerce").isna() & (text != "nan")).to_numpy()
        is_status = np.zeros(len(column), dtype=bool)
        if allow_status and bad.any() and not bad.all():
            cells = original[bad]
            is_status[present[bad]] = cells.isin([cell for cell in cells.unique() if _is_status(cell)])
            text, bad = text.mask(is_status[present], "nan"), bad & ~is_status[present]
        if bad.any():
            first = int(bad.argmax())
            cell = original.iloc[first]
            hint = "Leave the cell empty if the sample is missing."
            if not allow_status:
                hint = "If it is a timestamp, state time_format (--time-format); if it is no sample, delete it."
            if cell.startswith("="):
                hint = "It is a formula without a saved value; open the workbook in a spreadsheet program, and save it."
            if re.fullmatch(r"[\s\d.,+-]*\d[.,]\d[\s\d.,]*", cell):
                hint = "Its decimal mark is unclear or differs from the rest; state it with decimal (--decimal)."
            raise ValueError(f"{self.locate(int(present[first]), position)}: {cell[:40]!r} is not a number. {hint}")
        values = np.full(len(column), np.nan)
        values[present] = text.to_numpy(dtype=object).astype(float)
        return values, is_status
