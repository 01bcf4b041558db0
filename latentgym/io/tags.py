"""Long format: a row per time and tag, with the values of all tags in one column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from latentgym.core.validation import Mask
from latentgym.data.channels import normalize_name
from latentgym.io.options import ReadOptions
from latentgym.io.table import Table
from latentgym.io.time_columns import find_time_positions


def find_tag_rows(table: Table, keys: Sequence[Any], required_count: int | None) -> tuple[int, dict[str, Mask]] | None:
    """Return the value column and each key's rows if the keys are tags, not columns.

    Only the first `required_count` keys must occur; None means all.
    """
    if not all(isinstance(key, str) and not key.isdecimal() and not table.match_name(key) for key in keys):
        return None
    for position in _find_text_columns(table):
        codes, tags = pd.factorize(table.column(position))
        names = [normalize_name(str(tag)) for tag in tags]
        rows = {
            key: np.isin(codes, [code for code, name in enumerate(names) if name == normalize_name(key)])
            for key in keys
        }
        if any(mask.any() for mask in rows.values()):
            if absent := [key for key in keys[:required_count] if not rows[key].any()]:
                raise ValueError(f"{table.source} has no tag {absent[0]!r}; its tags are {list(tags[:40])}.")
            return _find_value_column(table, position), rows
    return None


def require_single_tag(table: Table, used: int) -> None:
    """Raise ValueError if column `used` interleaves the values of several tags."""
    for position in _find_text_columns(table):
        codes, tags = pd.factorize(table.column(position).iloc[:1000])
        if position != used and len(tags) <= len(codes) / 4 and np.mean(np.diff(codes) != 0) > 0.3:
            numeric = [each for each in range(len(table.names)) if table.column(each).dtype.kind == "f"]
            if len(numeric) <= 2:
                raise ValueError(
                    f"{table.source} is in long format: {table.names[used]!r} mixes the tags {list(tags[:40])}. Name "
                    "tags as inputs and outputs, and pass resample=True (--resample)."
                )


def _find_text_columns(table: Table) -> list[int]:
    return [position for position in range(len(table.names)) if table.column(position).dtype.kind == "O"]


def _find_value_column(table: Table, tag_position: int) -> int:
    clocks = find_time_positions(table, [tag_position], ReadOptions())[0]
    candidates = [
        position
        for position in range(len(table.names))
        if position not in (tag_position, *clocks, table.index_position)
        and pd.to_numeric(table.column(position).iloc[:1000], errors="coerce").notna().any()
    ]
    named = [position for position, name in enumerate(table.names) if normalize_name(name) in ("value", "val")]
    if len(named or candidates) != 1:
        raise ValueError(
            f"{table.source} is in long format; name the column of its values 'value'. {table.list_columns()}"
        )
    return (named or candidates)[0]
