"""Local times across a change of daylight saving time."""

import warnings
import zoneinfo
from collections.abc import Callable

import numpy as np
import pandas as pd

from latentgym.core.validation import Array
from latentgym.io.timestamps import DAY, HOUR

LAST_CHANGE_HOUR = 4  # clocks change at night, on the hour
REMEDY = "State timezone (--timezone), such as 'Europe/Berlin', or 'UTC' if the clock does not change"


def convert_local_times(seconds: Array, start: float, timezone: str | None, locate: Callable[[int], str]) -> Array:
    """Return one channel's local times, oldest first, without the jumps of daylight saving time.

    Args:
        seconds: (T,) since `start`, which is in seconds since 1970 on the local clock.
        start: see `seconds`.
        timezone: its IANA name. With None, the times are only checked.
        locate: gives the location of a row for a message.

    Raises:
        ValueError: if `timezone` is unknown or lacks one of the times, or if it is None and an hour repeats.
    """
    steps = np.diff(seconds)
    step = float(np.median(steps[steps > 0])) if (steps > 0).any() else 0.0
    if timezone is None:
        _report_jumps(start + seconds, step, locate)
        return seconds
    try:
        zone = zoneinfo.ZoneInfo(timezone)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError(f"timezone={timezone!r} is unknown; give a name such as 'Europe/Berlin' or 'UTC'.") from None
    local = pd.to_datetime(np.floor(start + seconds + 1e-6).astype(np.int64), unit="s")
    passes = [local.tz_localize(zone, ambiguous=np.full(len(local), flag), nonexistent="NaT") for flag in (True, False)]
    first, second = np.sort([(each.tz_convert(None) - local).total_seconds() for each in passes], axis=0)
    if np.isnan(first).any():
        raise ValueError(f"{locate(int(np.isnan(first).argmax()))}: timezone={timezone!r} skips this time in spring.")

    # In each repeated hour, the second pass starts at the smallest step. It may also start before or after the log.
    steps = np.concatenate([[step - HOUR / 2], steps, [step - HOUR / 2]])
    edges = np.flatnonzero(np.diff(first != second, prepend=False, append=False))
    for begin, end in edges.reshape(-1, 2):
        change = begin + steps[begin : end + 1].argmin()
        first[change:end] = second[change:end]
    return np.asarray(seconds + first)


def _report_jumps(times: Array, step: float, locate: Callable[[int], str]) -> None:
    """Refuse an hour that repeats at night. One that is skipped may as well be an outage, so it only gets a warning."""
    excess = np.diff(times) - step
    rows = 1 + np.flatnonzero(np.abs(np.abs(excess) - HOUR) < min(step, HOUR) / 2)
    for row in rows[(times[rows] % DAY < LAST_CHANGE_HOUR * HOUR + step) & (times[rows] % HOUR <= step)]:
        if excess[row - 1] < 0:
            raise ValueError(f"{locate(row)}: an hour repeats, as when daylight saving time ends. {REMEDY}.")
        warnings.warn(
            f"{locate(row)}: an hour is skipped, and was read as a gap. Daylight saving time may have begun. {REMEDY}.",
            stacklevel=7,
        )
        return
