"""Works out, from its first lines, how a text table is laid out."""

import csv
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from latentgym.io.options import DELIMITER_NAMES, WHITESPACE, ReadOptions
from latentgym.io.table import LOGICAL, MISSING, make_position_names, simplify_name
from latentgym.io.time_names import QUANTITY, STAMP

type Row = list[str]

BODY_ROWS = 30  # the last rows of the first lines, which show each column's type
_NUMBER = re.compile(r"[+\u2212-]?(?:\d+(?:[.,'\u00a0\u202f ]\d{3})*(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
_CELL_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|=.+")  # a spreadsheet's error, or its formula
_COMMENT = re.compile(rf"^(?!{_CELL_ERROR.pattern})(?:#+|%+\s)")
_REMARK = re.compile(r"(?i)(?:comment|note|remark|annotation|event|marker)s?|")
_UNIT = re.compile(
    r"[(\[].*[)\]]|.*[°%/²³µΩ^].*|-+|[kmuM]?(?:[smgVAWNKCJ]|Pa|Hz)|(?i:(?:deg|sec|volt|amp).*|min|h|bar|rpm|rad|psi)|"
)


class Layout(NamedTuple):
    """`preamble` has the lines before the first sample, and `metadata` the rows of it below the header."""

    delimiter: str
    preamble: list[str]
    names: list[str]
    metadata: list[Row]
    decimal: str | None


def find_layout(lines: list[str], source: str, options: ReadOptions) -> Layout:
    """Return the layout of a table that starts with `lines`, as far as `options` leave it open."""
    delimiter = DELIMITER_NAMES.get(options.delimiter or "", options.delimiter) or _choose_delimiter(lines)
    rows = [split_line(_COMMENT.sub("", line), delimiter) for line in lines]
    body = [row for row in rows[options.header_row or 0 :] if any(map(_is_value, row))]
    body = body[len(body) // 2 :][-BODY_ROWS:]
    types = _find_column_types(body)
    if not types:
        raise ValueError(
            f"{source} starts with no rows of numbers; check delimiter (--delimiter) and header_row (--header-row)."
        )
    width = Counter(map(len, body)).most_common(1)[0][0]
    samples = [[] if _COMMENT.match(line) else row for row, line in zip(rows, lines, strict=True)]
    if delimiter == WHITESPACE:
        rows = [_join_units(row, line, width) for row, line in zip(rows, lines, strict=True)]

    header_row = options.header_row
    if header_row is None:
        first = _find_first_sample(samples, body, types, 0)
        max_width = width if delimiter == WHITESPACE else math.inf  # a title may have any number of words
        header_row = _find_header_row(rows[: first + 1], types, max_width, options.expected_names)
    first = _find_first_sample(samples, body, types, header_row)
    decimal = options.decimal or _choose_decimal(samples[first:], delimiter)
    if not header_row:
        return Layout(delimiter, lines[:first], make_position_names(width), [], decimal)
    names = _read_names(rows[header_row - 1], body, max(types), f"{source}, row {header_row}")
    return Layout(delimiter, lines[:first], names, rows[header_row:first], decimal)


def split_line(line: str, delimiter: str) -> Row:
    """Return the cells of `line`, without their quotes and padding."""
    if delimiter == WHITESPACE:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)] if '"' in line else line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


@functools.lru_cache(maxsize=4096)  # each cell is asked about several times
def classify_cell(cell: str) -> str:
    """Return "number", "stamp", "missing" or "text"."""
    if _NUMBER.fullmatch(cell) or cell.lower() in LOGICAL or QUANTITY.fullmatch(cell):
        return "number"
    if cell.lower() in MISSING or _CELL_ERROR.fullmatch(cell):
        return "missing"
    return "stamp" if STAMP.fullmatch(cell) else "text"


def _is_value(cell: str) -> bool:
    return classify_cell(cell) in ("number", "stamp")


def _choose_delimiter(lines: list[str]) -> str:
    """Return the one that leaves the fewest digits in text, and then the most even rows, on the last lines."""
    tail = [line for line in lines if re.search(r"\d", line)]
    rows_of_numbers = [line for line in tail if re.match(r"\W*\d", line)] or tail
    tail = tail[len(tail) // 2 :][-10:]
    digit_count = sum(map(str.isdigit, "".join(tail)))

    @functools.cache
    def score_delimiter(delimiter: str) -> tuple[float, bool, int]:
        cells = [cell for line in tail for cell in split_line(line, delimiter)]
        value_digit_count = sum(map(str.isdigit, "".join(filter(_is_value, cells))))
        even_row_count = len(lines)
        if delimiter in ("\t", WHITESPACE):  # where tabs only pad columns, their number varies
            widths = Counter(len(split_line(line, delimiter)) for line in rows_of_numbers)
            even_row_count = max(widths.values(), default=0)
        return round(value_digit_count / max(digit_count, 1), 1), len(cells) > len(tail), even_row_count

    # Ties go to the first: "1,5<tab>2,5" is two numbers, and so is "1,5".
    best = max([each for each in ";\t|," if each in "".join(tail)] + [WHITESPACE], key=score_delimiter)
    if best == "," and score_delimiter(WHITESPACE)[:2] == (1, False):
        heading = next((line for line in reversed(lines) if re.search(r"[^\W\deE]", line)), ",")
        if "," not in heading:
            return ";"  # one name above "1,5": a single column with decimal commas
    return best


def _choose_decimal(rows: list[Row], delimiter: str) -> str | None:
    """Return the decimal mark, or None if only numbers such as 1,234 show it."""
    numbers = [
        cell.rstrip("abcdefghijklmnopqrstuvwxyzµ ") for row in rows for cell in row if "," in cell or "." in cell
    ]
    if not any("," in cell and _NUMBER.fullmatch(cell) for cell in numbers):
        return "."
    votes: Counter[str] = Counter()
    for number in filter(_NUMBER.fullmatch, numbers):
        if not re.fullmatch(r"[+\u2212-]?[1-9]\d{0,2}[.,]\d{3}", number):
            last, other = (",", ".") if number.rfind(",") > number.rfind(".") else (".", ",")
            votes[other if number.count(last) > 1 else last] += 1
    if votes:
        return votes.most_common(1)[0][0]
    return "," if delimiter == ";" else None


def _find_column_types(body: list[Row]) -> dict[int, str]:
    """Return "number" or "stamp" for each column that mostly holds those, and "missing" for empty first ones."""
    types = {}
    for position in range(max(map(len, body), default=0)):
        kinds = Counter(classify_cell(row[position]) for row in body if position < len(row))
        kind = max(("number", "stamp", "text"), key=lambda each: kinds[each])
        if kinds[kind] and kind != "text":
            types[position] = kind
        elif not any(row[position] for row in body if position < len(row)) and set(types.values()) <= {"missing"}:
            types[position] = "missing"
    return types


def _compare_types(row: Row, types: dict[int, str]) -> list[bool | None]:
    """Return, for each typed column, whether the row's cell has its type; None if the cell is missing."""
    kinds = {position: classify_cell(row[position]) if position < len(row) else "missing" for position in types}
    return [
        None if kind == "missing" else kind == types[position] or (types[position] == "missing" and kind != "text")
        for position, kind in kinds.items()
    ]


def _find_first_sample(rows: list[Row], body: list[Row], types: dict[int, str], start: int) -> int:
    """Return the index of the first row from `start` whose cells all have their column's type."""
    typical_count = sorted(_compare_types(row, types).count(True) for row in body)[len(body) // 4]
    first = start
    for first in range(start, len(rows)):
        matches = _compare_types(rows[first], types)
        if False not in matches and matches.count(True) >= max(typical_count, 1):
            break
    leading_count = list(types.values()).count("missing")
    # Samples with gaps or a status may come before it. Unlike metadata, they have a time.
    for index in reversed(range(start, first)):
        matches = _compare_types(rows[index], types)
        if False in matches and not matches[leading_count]:
            break
        if any(rows[index]):
            first = index
    return first


def _find_header_row(rows: list[Row], types: dict[int, str], max_width: float, expected_names: Sequence[str]) -> int:
    """Return the number, from 1, of the row with the names; 0 if none. The last of `rows` is the first sample."""

    def names_each_column(row: Row) -> bool:
        name_count = _compare_types(row, types).count(False)  # one column, such as an index, may lack its name
        return max(types) < len(row) <= max_width and name_count >= max(len(types) - 1, min(len(types), 2))

    keys = {simplify_name(name) for name in expected_names if not name.isdecimal()}
    scores = {}
    for number, (row, below) in enumerate(itertools.pairwise(rows), 1):
        has_key = not keys.isdisjoint(map(simplify_name, row))
        is_numbered = len(row) == len(below) > 1 and all(map(str.isdecimal, row[1:]))  # "x-axis,1,2", above its units
        is_complete = names_each_column(row) or (is_numbered and names_each_column(below))
        is_unit_row = sum(bool(_UNIT.fullmatch(cell)) for cell in row) > len(row) / 2
        if is_complete or has_key:
            scores[number] = (is_complete, has_key, -number if has_key or is_unit_row else number)
    is_pandas_header = len(rows[-1]) > 1 and rows[-1] == [str(position) for position in range(len(rows[-1]))]
    return max(scores, key=scores.__getitem__, default=len(rows) * is_pandas_header)


def _read_names(header: Row, body: list[Row], last_position: int, location: str) -> list[str]:
    """Return a name for each column. Samples may leave out a last column for remarks."""
    width = max(map(len, body))
    # With a delimiter after each sample, further cells of the header may label metadata beside the table.
    has_open_end = not any(row[-1] for row in body)
    if len(header) <= last_position or not (has_open_end or all(map(_REMARK.fullmatch, header[width:]))):
        raise ValueError(
            f"{location}: {len(header)} names stand above {width} columns. Give each column one name, and put quotes "
            "around cells that contain the delimiter; or state header_row (--header-row) or delimiter (--delimiter)."
        )
    defaults = make_position_names(max(min(map(len, body)), len(header)))
    return [name or default for name, default in zip(header + [""] * width, defaults, strict=False)]


def _join_units(row: Row, line: str, width: int) -> Row:
    """Return a header whose names contain single spaces, such as "T1 (°C)", in `width` cells if possible."""
    if len(row) == width:
        return row
    spaced = re.split(r"\s{2,}|\t", _COMMENT.sub("", line).strip())
    joined = re.findall(r"\S+(?: [(\[][^)\]]*[)\]])?", _COMMENT.sub("", line))
    return next((cells for cells in (spaced, joined) if len(cells) == width), row)
