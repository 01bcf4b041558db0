"""What a column's name and its cells say about time."""

import re

from latentgym.data.channels import normalize_name

_SPELLINGS = {
    "ns": "ns nsecs? nanos nanosecs? nanoseconds?",
    "us": "[uμµ]s [uμµ]secs? micros microsecs? microseconds?",
    "ms": "ms msecs? millis millisecs? milliseconds?",
    "s": "s secs? seconds?",
    "min": "mins? minutes?",
    "h": "h hrs? hours?",
    "d": "d days?",
}
_UNIT_PATTERNS = {unit: re.compile(words.replace(" ", "|")) for unit, words in _SPELLINGS.items()}
_ANY_UNIT = "|".join(pattern.pattern for pattern in _UNIT_PATTERNS.values())
# After one of these, as in "10 ms", "l/min", "m s" or "time of day", a unit is not that of the values.
_QUALIFIER = re.compile(r"[\d.]+|/|per|of|[mnuμk]|milli|micro|nano|centi|deci")
_TIME_WORD = re.compile(r"time|date|elapsed|epoch|stamp|zeit|temps")
SECONDS_BY_CONVENTION = ("t", "time", "tout", "xvalue")  # the last two are defined so by Simulink and LabVIEW
UNKNOWN_UNIT = "unknown"

QUANTITY = re.compile(rf"^([+-]?[\d.,]+(?:[eE][+-]?\d+)?) ?((?i:{_ANY_UNIT}))$")  # such as "0.5 sec"
_ANY_TIME = r"\d+:\d\d(?:[:.,]\d+){0,2}(?: ?[A-Za-z][\w/]*){0,2}(?: ?[+-][\d:]+)?"
_DATE = r"\d{1,4}([-/.])(?:\d\d?|[A-Za-z]{3,9})\1\d{1,4}|\d{4}-\d\d|\d{8}(?=[T_])"
_WORDED_DATE = r"(?:\d\d? [A-Za-z]{3,9}|[A-Za-z]{3,9}[-/. ]\d\d?,?)[-/. ]\d{2,4}"
# Anything that has a time of day or a whole date, whether or not its format is known.
STAMP = re.compile(
    rf"(?:(?:[A-Za-z]{{3,9}},?[ ./-]+){{0,2}}\d[ \w./,-]{{0,30}}[ T_])?{_ANY_TIME}(?: \d{{4}})?"
    rf"|(?:{_DATE})(?:[ T_]\d\d?[-.h_]?\d\d(?:[-.m_]?\d\d)?[.\d]*Z?)?|{_WORDED_DATE}"
)


def parse_unit(word: str) -> str | None:
    """Return the key of `TIME_UNITS` that `word` spells, if any."""
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if pattern.fullmatch(word.lower())), None)


def find_units(name: str) -> set[str]:
    """Return the time units anywhere in `name`. One that is scaled or part of a rate gives `UNKNOWN_UNIT`."""
    words = _split_words(name)
    return {
        UNKNOWN_UNIT if _QUALIFIER.fullmatch(previous) else unit
        for previous, word in zip(["", *words], words, strict=False)
        if (unit := parse_unit(word))
    }


def has_time_word(name: str) -> bool:
    """Return whether `name` has a word such as "time" or "date"."""
    return bool(_TIME_WORD.search(name.lower().replace("update", "")))


def may_name_time(name: str) -> bool:
    """Return whether `name` could be that of a time. "T1", "T (°C)" and "flow (l/min)" cannot."""
    has_letter_t = bool(re.match(r"(?i)t(?:_\w+)?$", name)) or normalize_name(name) in SECONDS_BY_CONVENTION
    return has_time_word(name) or has_letter_t or bool(find_units(name) - {UNKNOWN_UNIT})


def _split_words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{3})(?=[A-Z])", " ", name).casefold()
    spaced = re.sub(r"(time(?!s\b|stamp)|timestamp(?!s\b)|^t(?=\s*/))\s*/?", r"\1 ", spaced)  # "timems", "t/ms"
    return re.findall(r"[\d.]*\d|/|[^\W\d_]+", spaced)
