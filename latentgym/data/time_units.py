"""The units in which times are shown. A sample time `dt` is always in seconds."""

from typing import NamedTuple

TIME_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


class TimeAxis(NamedTuple):
    """How to show times.

    Attributes:
        step: the sample time in `unit`.
        unit: as it follows a number.
        rate_step: the sample time in `rate_unit`.
        rate_unit: as it follows "per" or "rad/". It is never below a second.
    """

    step: float
    unit: str
    rate_step: float
    rate_unit: str


def make_time_axis(dt: float | None, time_unit: str) -> TimeAxis:
    """Return the axis in `time_unit`, or in samples if `dt` is None."""
    if dt is None:
        return TimeAxis(1.0, "samples", 1.0, "sample")
    rate_unit = time_unit if TIME_UNITS[time_unit] >= 1 else "s"
    return TimeAxis(dt / TIME_UNITS[time_unit], time_unit, dt / TIME_UNITS[rate_unit], rate_unit)


def choose_time_unit(dt: float | None) -> str:
    """Return the largest unit from seconds up in which `dt` is at least 1."""
    return next((unit for unit in ("d", "h", "min") if dt and dt >= 0.999 * TIME_UNITS[unit]), "s")
