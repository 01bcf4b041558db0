"""Delimited and whitespace-aligned text."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from latentgym.core.files import report_unreadable
from latentgym.core.limits import MAX_VALUES
from latentgym.core.validation import require_value_count
from latentgym.io.layout import Layout, find_layout, split_line
from latentgym.io.options import WHITESPACE, ReadOptions
from latentgym.io.table import MISSING, Table

HEAD_LINES = 200
MAX_LINE_LENGTH = 1_000_000
MAX_UNPACKED_BYTES = 2**29
_SAFE_QUOTING = re.compile(r"""[^"]*|[,;|\t]?(?:"[^"]*"[,;|\t]?)+""")  # no quotes, or only whole quoted cells


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as bundle:
        if len(names := bundle.namelist()) != 1:
            raise ValueError(f"it must hold one file, not {len(names)}.")
        return bundle.open(names[0])


DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def read_text_file(path: Path, options: ReadOptions) -> Table:
    """Return the table in a text file, which may be compressed."""
    content = None
    if decompress := DECOMPRESSORS.get(path.suffix.lower()):
        with report_unreadable(path, path.suffix), decompress(path) as packed:
            if len(content := packed.read(MAX_UNPACKED_BYTES + 1)) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes; unpack it first.")

    def open_bytes() -> IO[bytes]:
        return path.open("rb") if content is None else io.BytesIO(content)

    with open_bytes() as file:
        head = file.read(2**16).rstrip(bytes(range(128, 256)))  # the last character may be cut
    matches = from_bytes(head, threshold=1.0, cp_isolation=["utf_8", "utf_16", "cp1252"])
    encodings = sorted((name for match in matches for name in match.could_be_from_charset), key="utf_8".__ne__)
    encoding = options.encoding or next(iter(encodings), None)
    if encoding is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; state its encoding (--encoding).")
    try:
        return read_text(lambda: io.TextIOWrapper(open_bytes(), encoding, "replace"), str(path), options)
    except UnicodeError as error:
        raise ValueError(f"{path} is not in the encoding {encoding!r}: {error}") from None


def read_text(open_text: Callable[[], TextIO], source: str, options: ReadOptions) -> Table:
    """Return the table in the text that `open_text` opens, each time from its start."""
    with open_text() as file:
        lines = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
        head = list(itertools.islice(lines, HEAD_LINES + (options.header_row or 0)))
        if any(len(line) == MAX_LINE_LENGTH or "\0" in line for line in head):
            raise ValueError(f"{source} is not text with one row per sample, or needs its encoding (--encoding).")
        layout = find_layout([line.rstrip("\r\n").lstrip("\ufeff") for line in head], source, options)
        if hasattr(file, "name") and Path(file.name).stat().st_size > MAX_VALUES:  # a value takes at least a byte
            row_count = 0
            while block := file.buffer.read(2**20):
                row_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                require_value_count(row_count * len(layout.names), source)
    frame = _drop_empty_rows(_parse(open_text, layout, source), open_text, layout, source)
    return Table(source, frame, layout.names, layout.metadata, layout.decimal)


def _parse(open_text: Callable[[], TextIO], layout: Layout, source: str) -> pd.DataFrame:
    width = len(layout.names)
    skipped_count = len(layout.preamble)
    options: dict[str, Any] = {
        "sep": layout.delimiter,
        "header": None,
        "names": range(width + 1),  # room for a delimiter at the end of some rows
        "index_col": False,
        "decimal": layout.decimal or ".",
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
            options |= {"skiprows": skipped_count, "encoding": file.encoding, "encoding_errors": "replace"}
            target: Any = Path(file.name).absolute()
        else:
            target = file
            for _ in layout.preamble:
                file.readline()
        try:
            frame = pd.read_csv(target, compression=None, **options)
        except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
            line = re.search(r"(?:line|row) (\d+)", str(error))
            where = f", row {int(line[1]) + skipped_count * (target is file)}" if line else ""
            raise ValueError(f"{source}{where}: a row has more than {width} cells, or a quote is not closed.") from None
    frame.index = pd.RangeIndex(skipped_count + 1, skipped_count + 1 + len(frame))
    if (extra := frame.pop(width).notna()).any():
        raise ValueError(f"{source}, row {extra.idxmax()}: the row has more than {width} cells.")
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
        lines = itertools.compress(itertools.islice(file, len(layout.preamble), None), lacking)
        for row, line in zip(np.flatnonzero(lacking), lines, strict=False):
            cells = split_line(line.rstrip("\r\n"), layout.delimiter)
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
