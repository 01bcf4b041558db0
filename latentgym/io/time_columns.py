"""Finds the columns of a table that hold its times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentgym.core.validation import Array
from latentgym.io.options import ReadOptions
from latentgym.io.table import Table, simplify_name
from latentgym.io.time_names import QUANTITY, STAMP, UNKNOWN_UNIT, find_units, has_time_word, may_name_time

INSPECTED_ROWS = 5000
MIN_ADVANCING_SHARE = 0.9


class _Rank(NamedTuple):
    """Lower is a better clock."""

    has_reversal: bool
    lacks_time_word: bool
    lacks_unit: bool
    holds_stamps: bool


def find_time_positions(table: Table, channels: Sequence[int], options: ReadOptions) -> tuple[list[int], list[int]]:
    """Return the time column of each channel, and the other columns that should show the same time.

    Both are empty if no column has timestamps, or a name or a unit that suggests a time.
    """
    free = [position for position in range(len(table.names)) if position not in channels]
    ranks = {position: rank for position in free if (rank := _rank_column(table, position)) is not None}
    if not ranks:
        return [], []
    # An option shows which kind of column the user has in mind.
    if options.time_format or options.timezone:
        ranks = {position: rank for position, rank in ranks.items() if rank.holds_stamps} or ranks
    elif options.time_unit:
        numbers = {position: rank for position, rank in ranks.items() if not rank.holds_stamps} or ranks
        ranks = {position: rank for position, rank in numbers.items() if rank.lacks_unit} or numbers
    best = min(ranks.values())
    # Equal columns that stand apart belong to their neighbours, as in "Time, valve, Time, level".
    leaders = [position for position in ranks if ranks[position] == best and ranks.get(position - 1) != best]
    if leaders[0] < min(channels) and not (len(leaders) > 1 and leaders[-1] == len(table.names) - 1):
        positions = [max(each for each in leaders if each < channel) for channel in channels]
    else:
        positions = [min((each for each in leaders if each > channel), default=leaders[-1]) for channel in channels]
    others = [position for position, rank in ranks.items() if not (rank.has_reversal or rank.lacks_time_word)]
    return positions, [position for position in others if position not in leaders]


def find_counter_position(table: Table, channels: Sequence[int]) -> int | None:
    """Return the first column or the index if it steps evenly, as a time does, whatever its name."""
    for position in table.counter_positions:
        if position not in channels and len(steps := _compute_steps(table.column(position))) > 1:
            if position == table.index_position and (steps > 0).all():
                return position
            ratios = steps / (np.median(steps) or np.inf)
            if np.mean(ratios > 0) > MIN_ADVANCING_SHARE and np.mean(np.abs(ratios - 1) < 0.1) > 0.5:
                return position
    return None


def holds_stamps(column: pd.Series) -> bool:
    """Return whether `column` has dates or times of day, as text or not."""
    if column.dtype.kind in "mMfiub":
        return column.dtype.kind in "mM"
    return bool(STAMP.fullmatch(get_first_cell(column)))


def get_first_cell(column: pd.Series) -> str:
    """Return the first cell that is not empty, as text."""
    return str(column.iloc[int(column.notna().to_numpy().argmax())]).strip()


def list_stated_units(table: Table, position: int) -> set[str]:
    """Return the time units in a column's name, in the rows of metadata below that, and in its first cell."""
    labels = table.list_labels(position)
    if quantity := QUANTITY.fullmatch(get_first_cell(table.column(position))):
        labels.append(quantity[2])
    return set().union(*map(find_units, labels))


def _rank_column(table: Table, position: int) -> _Rank | None:
    """Return None unless the column may be a time."""
    name, column = table.list_labels(position)[0], table.column(position)
    if holds_stamps(column):
        is_constant = len(column) > 1 and (column.dropna() == column.dropna().iloc[:1].max()).all()
        return None if is_constant else _Rank(False, False, False, True)
    has_unit = bool(list_stated_units(table, position) - {UNKNOWN_UNIT})
    if not (has_unit or may_name_time(name)) or column.isna().all():
        return None
    steps = _compute_steps(column)
    forward, backward = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    # A mere "T" or "min" may as well be a temperature or a minimum, so there a pause counts against it.
    may_pause = has_time_word(name) or position in table.counter_positions
    advances = max(forward, backward) > MIN_ADVANCING_SHARE * (forward + backward if may_pause else len(steps))
    is_certain = simplify_name(name) in ("time", "timestamp", "datetime")
    if not (advances or is_certain):
        return None
    is_bare = simplify_name(name) in ("t", "time")
    has_reversal = bool(forward and backward) and not is_certain
    return _Rank(has_reversal, not (has_time_word(name) or is_bare), not (has_unit or is_bare), False)


def _compute_steps(column: pd.Series) -> Array:
    """Return the differences of the first numbers in `column`, with or without a unit."""
    head = column.iloc[:INSPECTED_ROWS]
    if head.dtype.kind not in "fiu":
        head = pd.to_numeric(
            head.astype(str).str.replace(r" ?[^\W\d]+$", "", regex=True).str.replace(",", "."), "coerce"
        )
    values = head.to_numpy(dtype=float, na_value=np.nan)
    return np.diff(values[~np.isnan(values)])
