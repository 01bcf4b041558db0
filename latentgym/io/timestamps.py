"""Dates and times of day, as seconds."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from latentgym.core.validation import Array

DAY = 86400.0
HOUR = 3600.0
STATE_FORMAT = "State time_format (--time-format)"
_OFFSET = re.compile(r"(?:Z|UTC|GMT|:\d\d(?:[.,]\d+)? ?[+-]\d\d(?::?\d\d)?|(?:UTC|GMT) ?[+-][\d:]+)$")
_TIME_OF_DAY = (
    r"^(?:(?P<days>\d+) days?,? )?(?P<first>\d+):(?P<second>\d\d)(?::(?P<third>\d\d))?(?P<fraction>[.,]\d+)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?:Z|[A-Z]{3,5})? ?(?:(?P<offset_hours>[+-]\d\d):?(?P<offset_minutes>\d\d)?)?$"
)


class Instants(NamedTuple):
    """Times as `start + seconds`, which keeps the precision of steps that are tiny beside the date.

    `is_local` says that they are dates and times without an offset, and so may follow daylight saving time.
    """

    seconds: Array
    start: float = 0.0
    is_local: bool = False


def convert_datetimes(stamps: pd.Series) -> Instants:
    """Return a column of datetimes or timedeltas as seconds."""
    first = stamps.iloc[int(stamps.isna().to_numpy().argmin())]
    seconds = (stamps - first).dt.total_seconds().to_numpy(dtype=float, na_value=np.nan)
    if pd.isna(first):
        return Instants(seconds)
    return Instants(seconds, first.value / 1e9, is_local=isinstance(first, pd.Timestamp) and first.tz is None)


def parse_with_format(text: pd.Series, time_format: str) -> Instants:
    """Return timestamps in a `strptime` format; NaN where one does not fit it."""
    if label := {"%H:%M": "hh:mm", "%M:%S": "mm:ss"}.get(time_format):  # as an elapsed time, it may pass 24 or 60
        return parse_stamps(text, label)[0]
    if re.fullmatch(r"(?:%[YymdHMS])+", time_format):  # read as a number, it has lost its leading zeros
        text = text.str.zfill(len(pd.Timestamp(0).strftime(time_format)))
    is_day_end = text.str.contains(r"\s24:00").to_numpy()  # midnight, written with the date before it
    text = text.str.replace(r"\s24:00", " 00:00", regex=True)
    year, year_code = ("", "") if re.search("%[Yy]", time_format) else ("2001 ", "%Y ")
    try:
        stamps = pd.to_datetime(year + text, format=year_code + time_format, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise ValueError(f"time_format={time_format!r} is not valid: {error}") from None
    seconds, start, _ = convert_datetimes(stamps + pd.to_timedelta(is_day_end.astype(int), unit="D"))
    if not year:
        return Instants(seconds, start, is_local=not re.search("%[zZ]", time_format))
    period = 365 * DAY if re.search("%[dj]", time_format) else DAY if re.search("%[HI]", time_format) else HOUR
    return Instants(_unwrap_clock(seconds + (start - pd.Timestamp("2001").timestamp()), period))


def parse_compact(column: pd.Series) -> Instants | None:
    """Return whole numbers such as 202603041530 as times; None unless all are valid dates."""
    first = str(column.iloc[0])
    if not re.fullmatch(r"(?:19|20)(?:\d\d){3,6}", first):
        return None
    instants = parse_with_format(column.astype(str), "%Y%m%d%H%M%S"[: len(first) - 2])
    return None if np.isnan(instants.seconds).any() else instants


def parse_stamps(text: pd.Series, label: str) -> tuple[Instants, str]:
    """Return timestamps of a common format, with NaN for any other; and why they are ambiguous, if they are.

    The column's `label` may settle that, as "Time (mm:ss)" does.
    """
    first = text.dropna().iloc[0]
    if not re.match(r"(?:\d+ days?,? )?\d+:", first):
        instants, ambiguity = _parse_dated(text)
        return instants._replace(is_local=not _OFFSET.search(first)), ambiguity
    is_pair = bool(re.fullmatch(r"\d+:\d\d(?:[.,]\d+)?", first))
    starts_with_minutes = is_pair and (bool(re.search(r"(?i)m\w*:s|mm_?ss", label)) or first[-3] != ":")
    seconds = _parse_time_of_day(text, starts_with_minutes)
    if is_pair and not starts_with_minutes and not re.search(r"(?i)h\w*:m|hh_?mm", label):
        period = 60 * HOUR if np.nanmax(seconds) >= DAY else DAY
        ambiguity = f"{first} may be hours and minutes, or minutes and seconds. {STATE_FORMAT} as '%H:%M' or '%M:%S'"
        return Instants(_unwrap_clock(seconds, period)), ambiguity
    return Instants(_unwrap_clock(seconds, HOUR if starts_with_minutes else DAY)), ""


def _parse_dated(text: pd.Series) -> tuple[Instants, str]:
    """Of the orders of day, month and year that fit, take the one with the shortest span.

    Read in another order, dates jump by a month or a year at each midnight. That tells nothing if rows are days apart.
    """
    if re.match(r"\d{4}-\d\d|\d{8}[T ]", text.dropna().iloc[0]):
        stamps = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if stamps.count() == text.count():
            return convert_datetimes(stamps), ""
    times_of_day = text.str.replace(r"^[^:]*[T ,](\d+:)", r"\1", regex=True).where(text.str.contains(":"), "0:00")
    seconds_of_day = _parse_time_of_day(times_of_day)
    codes, dates = pd.factorize(text.str.replace(r"[T ,]+\d+:.*$", "", regex=True))
    dates = dates.str.replace(r"[-/., ]+", "-", regex=True)
    readings = [Instants(np.full(len(text), np.nan))]
    for year, month in itertools.product(("%Y", "%y"), ("%m", "%b", "%B")):
        for fields in (("%d", month, year), (month, "%d", year), (year, month, "%d")):
            days = pd.to_datetime(dates, format="-".join(fields), errors="coerce")
            if days.notna().any():
                midnights = np.append((days - pd.Timestamp(0)).total_seconds(), np.nan)
                start = np.nanmin(midnights)
                readings.append(Instants(midnights[codes] - start + seconds_of_day, start))
    best = min(readings, key=lambda each: (np.isnan(each.seconds).sum(), np.nansum(np.abs(np.diff(each.seconds)))))
    steps = [np.diff(each.seconds) for each in readings if (each.seconds != best.seconds).any()]
    has_other_reading = any((each >= 0).all() or (each <= 0).all() for each in steps)
    if len(text) > 1 and has_other_reading and np.median(np.abs(np.diff(best.seconds))) > DAY / 2:
        return best, f"the day or the month may come first. {STATE_FORMAT}, such as '%d/%m/%Y'"
    return best, ""


def _parse_time_of_day(text: pd.Series, starts_with_minutes: bool = False) -> Array:
    """Return h:mm[:ss] as seconds after midnight, less any offset; or m:ss as seconds."""
    codes, unique = pd.factorize(text)
    parts = unique.str.extract(_TIME_OF_DAY)

    def get_number(name: str) -> Array:
        return np.asarray(parts[name].str.replace(",", ".").astype(float).fillna(0).to_numpy())

    first = parts["first"].astype(float).to_numpy()
    half = parts["half"].str.lower()
    first = np.where(half.isna(), first, first % 12 + 12 * half.isin(["pm"]).to_numpy())
    minutes = 60 * first + get_number("second")
    seconds = minutes * np.where(starts_with_minutes & parts["third"].isna(), 1, 60) + get_number("third")
    offset_hours = get_number("offset_hours")
    offset = HOUR * offset_hours + np.copysign(60 * get_number("offset_minutes"), offset_hours)
    return np.asarray(np.append(seconds + get_number("fraction") + DAY * get_number("days") - offset, np.nan)[codes])


def _unwrap_clock(seconds: Array, period: float) -> Array:
    """Return `seconds` counted on past each restart of a clock with that `period`."""
    steps = np.nan_to_num(np.diff(seconds, prepend=seconds[0]))
    restarts = (np.abs(steps) > 0.75 * period) * -np.sign(steps)
    return seconds if (seconds >= period).any() else seconds + period * np.cumsum(restarts)
