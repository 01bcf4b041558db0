"""Dates and times of day, as seconds."""

import itertools
import re

import numpy as np
import pandas as pd

from latentgym.core.validation import Array

DAY = 86400.0
_TIME_OF_DAY = (
    r"^(?:(?P<days>\d+) days?,? )?(?P<first>\d+):(?P<second>\d\d)(?::(?P<third>\d\d))?(?P<fraction>[.,]\d+)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|UTC|GMT)?(?:(?P<offset_hours>[+-]\d\d):?(?P<offset_minutes>\d\d)?)?$"
)


class Instants:
    """Times as `start + seconds`, which keeps the precision of steps that are tiny beside the date."""

    def __init__(self, seconds: Array, start: float = 0.0) -> None:
        first = float(seconds[np.isnan(seconds).argmin()])
        self.seconds, self.start = seconds - first, start + first


def convert_datetimes(stamps: pd.Series) -> Instants:
    """Return a column of datetimes or timedeltas as seconds."""
    first = stamps.iloc[int(stamps.isna().to_numpy().argmin())]
    seconds = (stamps - first).dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
    return Instants(seconds, 0.0 if pd.isna(first) else first.value / 1e9)


def parse_dated(text: pd.Series) -> Instants:
    """Return timestamps that start with a date; NaN where one cannot be read.

    Of the orders of day, month and year that fit, the one with the shortest span is right: read in another order,
    dates jump by a month or a year at each midnight. Raise ValueError where rows are too far apart for that.
    """
    if re.match(r"\d{4}-\d\d-", text.dropna().iloc[0]):
        stamps = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if stamps.count() == text.count():
            return convert_datetimes(stamps)
    clock = parse_time_of_day(
        text.str.replace(r"^[^:]*[T ,](\d+:)", r"\1", regex=True).where(text.str.contains(":"), "0:00")
    )
    codes, dates = pd.factorize(text.str.replace(r"[T ,]+\d+:.*$", "", regex=True))
    dates = dates.str.replace(r"[-/., ]+", "-", regex=True)
    readings = []
    for year, month in itertools.product(("%Y", "%y"), ("%m", "%b", "%B")):
        for fields in (("%d", month, year), (month, "%d", year), (year, month, "%d")):
            days = pd.to_datetime(dates, format="-".join(fields), errors="coerce")
            if days.notna().any():
                midnights = np.append((days - pd.Timestamp(0)).total_seconds(), np.nan)
                readings.append(Instants(midnights[codes] - np.nanmin(midnights) + clock, np.nanmin(midnights)))
    if not readings:
        return Instants(np.full(len(text), np.nan))
    readings.sort(key=lambda each: (np.isnan(each.seconds).sum(), np.nansum(np.abs(np.diff(each.seconds)))))
    best = readings[0].seconds
    others = [each.seconds for each in readings if np.isfinite(each.seconds).all() and _is_monotone(each.seconds)]
    if any((other != best).any() for other in others) and np.median(np.abs(np.diff(best))) > DAY / 2:
        raise ValueError("the day or the month may come first. Write dates as YYYY-MM-DD")
    return readings[0]


def parse_time_of_day(text: pd.Series, starts_with_minutes: bool = False) -> Array:
    """Return h:mm[:ss] as seconds after midnight UTC, or m:ss as seconds."""
    codes, unique = pd.factorize(text)
    parts = unique.str.extract(_TIME_OF_DAY)

    def get_number(name: str) -> Array:
        return np.asarray(parts[name].str.replace(",", ".").astype(float).fillna(0).to_numpy())

    first, half = parts["first"].astype(float).to_numpy(), parts["half"].str.lower()
    first = np.where(half.isna(), first, first % 12 + 12 * half.isin(["pm"]).to_numpy())
    minutes = 60 * first + get_number("second")
    seconds = minutes * np.where(starts_with_minutes & parts["third"].isna(), 1, 60) + get_number("third")
    offset = 3600 * get_number("offset_hours") + np.copysign(
        60 * get_number("offset_minutes"), get_number("offset_hours")
    )
    return np.asarray(np.append(seconds + get_number("fraction") + DAY * get_number("days") - offset, np.nan)[codes])


def unwrap_clock(seconds: Array, period: float) -> Array:
    """Return `seconds` counted on past each restart of a clock with that `period`."""
    gaps = np.diff(seconds, prepend=seconds[0])
    restarts = (np.abs(gaps) > 0.75 * period) * -np.sign(np.nan_to_num(gaps))
    return seconds if np.nanmax(seconds) >= period else seconds + period * np.cumsum(restarts)


def parse_compact(values: Array) -> Instants | None:
    """Return numbers such as 202603041530 as times; None unless all are valid dates."""
    digit_count = len(f"{values[0]:.0f}")
    if digit_count not in (8, 10, 12, 14) or not 19 <= values[0] // 10 ** (digit_count - 2) <= 20 or (values % 1).any():
        return None
    text = pd.Series(values.astype(np.int64)).astype(str)
    stamps = pd.to_datetime(text, format="%Y%m%d%H%M%S"[: digit_count - 2], errors="coerce")
    return convert_datetimes(stamps) if stamps.notna().all() else None


def _is_monotone(seconds: Array) -> bool:
    gaps = np.diff(seconds)
    return bool((gaps >= 0).all() or (gaps <= 0).all())
