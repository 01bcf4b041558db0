"""Delimited and whitespace-aligned text."""

import io
import itertools
import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes
from pandas.io.common import get_handle  # type: ignore[import-not-found]

from latentgym.io.layout import WHITESPACE, Layout, find_layout, split
from latentgym.io.table import MISSING, Table

_HEAD_LINES = 200
_SAFE_QUOTING = re.compile(r"""[^"]*|[,;|\t]?(?:"[^"]*"[,;|\t]?)+""")  # no quotes, or only whole quoted cells
MAX_LINE_LENGTH = 1_000_000
MAX_UNPACKED_BYTES = 2**29
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")


def read_text_file(path: Path, expected: Sequence[str], decimal: str | None) -> Table:
    content = _decompress(path) if path.suffix.lower() in COMPRESSED_SUFFIXES else None

    def open_bytes() -> BinaryIO:
        return path.open("rb") if content is None else io.BytesIO(content)

    with open_bytes() as file:
        head = file.read(2**16)
    match = from_bytes(head, threshold=1.0, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if match is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    return read_text(lambda: io.TextIOWrapper(open_bytes(), match.encoding, "replace"), str(path), expected, decimal)


def _decompress(path: Path) -> bytes:
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as handles:
            content: bytes = handles.handle.read(MAX_UNPACKED_BYTES + 1)
    except Exception as error:  # each format has its own errors for a damaged file
        raise ValueError(f"Cannot decompress {path}: {error}") from None
    if len(content) > MAX_UNPACKED_BYTES:
        raise ValueError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes; unpack it first.")
    return content


def read_text(
    open_text: Callable[[], TextIO],
    source: str,
    expected: Sequence[str],
    decimal: str | None,
    delimiter: str | None = None,
) -> Table:
    with open_text() as file:
        lines = [file.readline(MAX_LINE_LENGTH) for _ in range(_HEAD_LINES)]
    if any(len(line) == MAX_LINE_LENGTH or "\0" in line for line in lines):
        raise ValueError(f"{source} is not a table of text with one row per sample: time must run down the rows.")
    lines = [line.rstrip("\r\n").lstrip("\ufeff") for line in lines if line]
    layout = find_layout(lines, expected, source, delimiter)
    decimal = decimal or layout.decimal
    frame = _parse(open_text, layout, decimal, source)
    frame.index = pd.RangeIndex(layout.skipped + 1, layout.skipped + 1 + len(frame))
    return Table(source, _drop_empty_rows(frame, open_text, layout, source), layout.names, layout.units, decimal)


def _parse(open_text: Callable[[], TextIO], layout: Layout, decimal: str | None, source: str) -> pd.DataFrame:
    width = len(layout.names)
    options: dict[str, Any] = {
        "sep": layout.delimiter,
        "header": None,
        "names": range(width + 1),  # room for a delimiter at the end of some rows
        "index_col": False,
        "decimal": decimal or ".",
        "skip_blank_lines": False,  # keeps the row numbers
        "skipinitialspace": True,
        "keep_default_na": False,
        "na_values": [*MISSING, "NaN", "NA"],
    }
    with open_text() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        # Given a path, pandas reads in parallel. But a stray quote in a title would make it swallow rows.
        if hasattr(file, "name") and all(map(_SAFE_QUOTING.fullmatch, layout.preamble)):
            options |= {"skiprows": layout.skipped, "encoding": file.encoding, "encoding_errors": "replace"}
            target: Any = os.path.abspath(file.name)
        else:
            target = file
            for _ in layout.preamble:
                file.readline()
        try:
            frame = pd.read_csv(target, compression=None, **options)
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            line = re.search(r"(?:line|row) (\d+)", str(error))
            where = f", row {int(line[1]) + layout.skipped * (target is file)}" if line else ""
            raise ValueError(f"{source}{where}: a row has more than {width} cells, or a quote is not closed.") from None
    if (extra := frame.pop(width).notna()).any():
        raise ValueError(
            f"{source}, row {extra.to_numpy().argmax() + layout.skipped + 1}: the row has more than {width} cells."
        )
    return pd.DataFrame(frame)


def _drop_empty_rows(frame: pd.DataFrame, open_text: Callable[[], TextIO], layout: Layout, source: str) -> pd.DataFrame:
    """Drops rows with nothing in them. A row that says NaN is a missing sample, which only its text shows."""
    lacking = frame.iloc[:, -1].isna().to_numpy()
    if lacking.any() and layout.delimiter != WHITESPACE:
        lacking = frame.isna().all(axis=1).to_numpy()
    if not lacking.any():
        return frame
    keep = np.ones(len(frame), dtype=bool)
    with open_text() as file:
        lines = itertools.compress(itertools.islice(file, layout.skipped, None), lacking)
        for row, line in zip(np.flatnonzero(lacking), lines, strict=False):
            cells = split(line.rstrip("\r\n"), layout.delimiter)
            keep[row] = any(cells)
            if layout.delimiter == WHITESPACE and 0 < len(cells) < frame.shape[1]:
                raise ValueError(
                    f"{source}, row {frame.index[int(row)]}: {len(cells)} values for {frame.shape[1]} columns, and "
                    "spaces do not show which is missing. Write NaN in its place."
                )
    inner = np.flatnonzero(~keep[: len(keep) - np.argmax(keep[::-1])])
    if frame.shape[1] == 1 and len(inner):
        raise ValueError(
            f"{source}, row {frame.index[inner[0]]}: in a single column, an empty row may or may not be a "
            "missing sample. Write NaN there, or delete the row."
        )
    return frame[keep]


def read_cells(cells: pd.DataFrame, source: str, expected: Sequence[str], decimal: str | None) -> Table:
    """A sheet's cells, which can have the same titles, units and empty rows as a text file."""
    text = cells.replace(r"[\r\n]+", " ", regex=True).to_csv(header=False, index=False)
    return read_text(lambda: io.StringIO(text), source, expected, decimal, delimiter=",")
