"""Works out, from its first lines, how a text table is laid out."""

import csv
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from latentgym.data.channels import normalize_name
from latentgym.io.table import LOGICAL, MISSING, make_position_names, split_unit

WHITESPACE = r"\s+"
_NUMBER = re.compile(r"[+\u2212-]?(?:\d+(?:[.,'\u00a0\u202f ]\d{3})*(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_COMMENT = re.compile(r"^(?:#(?!N/A|[A-Z/0]+[!?])|%)+")  # but not a spreadsheet's error, such as #DIV/0!
_CLOCK = r"\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[AaPp][Mm])?"
_DATE = r"(?:\d{1,4}[-/. ](?:\d{1,2}|[A-Za-z]{3,9})[-/. ]\d{1,4}|[A-Za-z]{3,9}[-/. ]\d{1,2},?[-/. ]\d{4})"
_OFFSET = r"(?: ?(?:Z|UTC|GMT))?(?: ?[+-]\d\d(?::?\d\d)?)?"
_REMARK = re.compile(r"(?i)(?:comment|note|remark|annotation|event|marker)s?|")
STAMP = re.compile(rf"{_DATE}(?:,?[T ]+{_CLOCK}{_OFFSET})?|(?:\d+ days?,? )?{_CLOCK}")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    preamble: list[str]  # the lines before the first sample
    names: list[str]
    units: list[str]
    decimal: str | None

    @property
    def skipped(self) -> int:
        return len(self.preamble)


@functools.lru_cache(maxsize=4096)  # each cell is asked about several times
def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or STAMP.fullmatch(cell) or cell.lower() in LOGICAL)


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and not _is_value(cell)


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == WHITESPACE:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)] if '"' in line else line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _count_filled_cells(row: Sequence[str]) -> int:
    """The length of a row without its trailing empty cells."""
    return max((position + 1 for position, cell in enumerate(row) if cell), default=0)


def _choose_delimiter(lines: list[str]) -> str:
    """The one that leaves the fewest digits stuck in text, then the most even rows, on the last lines."""
    tail = [line for line in lines if re.search(r"\d", line)]
    rows_of_numbers = [line for line in tail if re.match(r"\W*\d", line)] or tail
    tail = tail[len(tail) // 2 :][-10:]

    @functools.cache
    def score_delimiter(delimiter: str) -> tuple[float, bool, int]:
        rows = [split(line, delimiter) for line in tail]
        cells = [cell for row in rows for cell in row]
        in_values = sum(map(str.isdigit, "".join(filter(_is_value, cells))))
        # Where tabs only pad columns, their number varies while that of the values does not.
        even = len(lines)
        if delimiter in ("\t", WHITESPACE):
            even = max(Counter(len(split(line, delimiter)) for line in rows_of_numbers).values())
        return round(in_values / sum(map(str.isdigit, "".join(tail))), 1), len(cells) > len(rows), even

    # Ties go to the first: "1,5<tab>2,5" is two numbers, and so is "1,5".
    best = max([each for each in ";\t|," if each in "".join(tail)] + [WHITESPACE], key=score_delimiter)
    if best == "," and score_delimiter(WHITESPACE)[0] == 1 and not score_delimiter(WHITESPACE)[1]:
        heading = next((line for line in reversed(lines) if re.search(r"[^\W\deE]{1}", line)), None)
        if heading is not None and "," not in heading:
            return ";"  # one name above "1,5": a single column with decimal commas
    return best


def _choose_decimal_mark(cells: list[str], delimiter: str) -> str | None:
    if not any("," in cell and _NUMBER.fullmatch(cell) for cell in cells):
        return "."
    numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
    votes: Counter[str] = Counter()
    for number in numbers:
        mark = re.search(r"([.,])[^.,]*$", number)
        if mark and not re.fullmatch(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}", number):  # "1,234" says nothing
            repeated = number.count(mark[1]) > 1
            votes[{".": ",", ",": "."}[mark[1]] if repeated else mark[1]] += 1
    if votes:
        return votes.most_common(1)[0][0]
    return "," if delimiter == ";" else None


def find_layout(lines: list[str], expected: Sequence[str], source: str, delimiter: str | None = None) -> Layout:
    """`expected` holds the column names that the caller will ask for; they help to find the header."""
    if not any(re.search(r"\d", line) for line in lines):
        raise ValueError(f"{source} holds no rows of numbers.")
    delimiter = delimiter or _choose_delimiter(lines)
    rows = [split(_COMMENT.sub("", line), delimiter) for line in lines]
    body = [row for row in rows if any(map(_is_value, row))]
    if not body:
        raise ValueError(f"{source} holds no rows of numbers.")
    body = body[len(body) // 2 :][-30:]
    width = Counter(map(len, body)).most_common(1)[0][0]
    numeric = [
        column
        for column in range(width)
        if sum(_is_value(row[column]) - _is_word(row[column]) for row in body if column < len(row)) > 0
    ]

    def count(row: list[str], kind: Callable[[str], bool]) -> int:
        return sum(kind(row[column]) for column in numeric if column < len(row))

    def is_sample(number: int) -> bool:
        row = rows[number]
        whole = len(row) > max(numeric, default=0) and not _COMMENT.match(lines[number])
        return whole and count(row, _is_value) > 0 and not count(row, _is_word)

    first = next((number for number in range(len(rows)) if is_sample(number)), None)
    if first is None:
        raise ValueError(f"{source} holds no rows of numbers.")
    keys = {normalize_name(name) for name in expected if not name.isdecimal()}
    named = [
        number
        for number, row in enumerate(rows[: first + 1])
        if keys & {normalize_name(split_unit(cell)[0]) for cell in row}
    ]
    header_candidates = [number for number in range(first) if count(rows[number], _is_word) >= max(len(numeric) - 1, 1)]
    header_candidates = [number for number in header_candidates if len(rows[number]) > max(numeric, default=0)]
    if delimiter == WHITESPACE:
        rows[:first] = [_join_units(row, lines[number], width) for number, row in enumerate(rows[:first])]
        header_candidates = [number for number in header_candidates if len(rows[number]) == width]
    elif full := [number for number in header_candidates if count(rows[number], _is_word) == len(numeric)]:
        header_candidates = full if len(numeric) < 3 else header_candidates
    header = next((number for number in named if number in header_candidates), None)
    if header is None:
        header = _find_numeric_header(rows, lines, numeric, width)
    if header is None and header_candidates:
        header = header_candidates[-1]
        while header - 1 in header_candidates and _looks_like_units(rows[header]):
            header -= 1
    if header is None:
        header = next(iter(named), None)
    if header is None and rows[first] == [str(position) for position in range(width)] and width > 1:
        header = first  # what pandas writes above unnamed columns
    while header is None and first and len(rows[first - 1]) == width and _is_value(rows[first - 1][0]):
        first -= 1  # a sample with text in it, which must not pass for a title

    names = make_position_names(width)
    units: list[str] = []
    if header is not None:
        first = header + 1
        while first < len(rows) and not _starts_data(rows[first], lines[first]):
            units = units or (rows[first] if any(rows[first]) else [])
            first += 1
        given = rows[header]
        # Rows may leave out a last column for remarks. Any other name without a column may be a split name.
        unmatched = given[max(map(len, rows[first:]), default=width) :]
        if not max(numeric, default=0) < len(given) or not all(map(_REMARK.fullmatch, unmatched)):
            raise ValueError(
                f"{source}, row {header + 1}: {len(given)} names stand above {width} columns. Give each column "
                "one name, and put quotes around names, timestamps or numbers that contain the separator."
            )
        width = max(width, _count_filled_cells(given))
        names = [
            name or default for name, default in zip(given + [""] * width, make_position_names(width), strict=False)
        ]
    cells = [cell for row in rows[first:] for cell in row]
    return Layout(delimiter, lines[:first], names, units, _choose_decimal_mark(cells, delimiter))


def _find_numeric_header(rows: list[list[str]], lines: list[str], numeric: list[int], width: int) -> int | None:
    """Return a header such as "x-axis,1,2", which shows by the row of units below it."""
    for number, (row, below) in enumerate(zip(rows[:50], rows[1:], strict=False)):
        is_named = len(row) == len(below) == width > 1 and _is_word(row[0]) and all(map(str.isdecimal, row[1:]))
        if is_named and 0 in numeric and not any(map(_is_value, below)):
            following = rows[number + 2 : number + 3]
            return number if following and _starts_data(following[0], lines[number + 2]) else None
    return None


def _starts_data(row: list[str], line: str) -> bool:
    """Below the header, any number starts the data, but for the "1" of a unit."""
    numbers = [cell for cell in row if _is_value(cell)]
    if _COMMENT.match(line) or not any(row):
        return False
    return not any(map(_is_word, row)) or any(cell != "1" for cell in numbers)


def _looks_like_units(row: list[str]) -> bool:
    units = r"[(\[].*[)\]]|.*[°%/²³µΩ^].*|-+|deg.*|[kmuM]?(?:s|m|g|V|A|W|N|Pa|Hz|K|C|J)|sec.*|min|h|bar|rpm|rad|psi|"
    return sum(bool(re.fullmatch(units, cell)) for cell in row) > len(row) / 2


def _join_units(row: list[str], line: str, width: int) -> list[str]:
    """A header whose names contain single spaces, such as "T1 (°C)"."""
    spaced = re.split(r"\s{2,}|\t", _COMMENT.sub("", line).strip())
    joined = re.findall(r"\S+(?: [(\[][^)\]]*[)\]])?", _COMMENT.sub("", line))
    return next((cells for cells in (row, spaced, joined) if len(cells) == width), row)
