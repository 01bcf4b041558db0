"""Excel workbooks. A sheet is read as text, since it can have the same titles, units and empty rows."""

import csv
import io
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentgym.core.files import report_unreadable
from latentgym.core.limits import MAX_VALUES
from latentgym.core.runtime import import_optional
from latentgym.data.channels import select_channels
from latentgym.io.layout import classify_cell
from latentgym.io.options import ReadOptions
from latentgym.io.table import Table, simplify_name
from latentgym.io.text import read_text

type Sheets = dict[str, list[list[Any]]]

MIN_TABLE_ROWS = 5


def read_workbook(path: Path, options: ReadOptions) -> Table:
    """Return the table on the given sheet, or on the only one that has numbers and the expected names."""
    openpyxl = import_optional("openpyxl", "xlsx")
    with report_unreadable(path, "xlsx"):
        with zipfile.ZipFile(path) as bundle:
            if sum(entry.file_size for entry in bundle.infolist()) > MAX_VALUES:
                raise ValueError("it unpacks to more than 1 GB; export it as CSV.")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = {sheet.title: _list_rows(sheet) for sheet in book.worksheets}
    title = _choose_sheet(sheets, path, options)
    rows = sheets[title]
    if any(None in row for row in rows):  # a formula without a saved value looks like an empty cell
        with closing(openpyxl.load_workbook(path, read_only=True)) as book:
            rows = [
                [formula if value is None else value for value, formula in zip(row, formulas, strict=True)]
                for row, formulas in zip(rows, _list_rows(book[title]), strict=True)
            ]
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        cells = [" ".join(cell.splitlines()) if isinstance(cell, str) else cell for cell in row]
        writer.writerow(cells + [None] * (width - len(row)))
    return read_text(lambda: io.StringIO(text.getvalue()), str(path), replace(options, delimiter=","))


def _list_rows(sheet: Any) -> list[list[Any]]:
    sheet.reset_dimensions()  # some programs write wrong ones
    return [list(row) for row in sheet.values]


def _choose_sheet(sheets: Sheets, path: Path, options: ReadOptions) -> str:
    if (key := options.sheet) is not None:
        if isinstance(key, str) and key.isdecimal() and key not in sheets:
            key = int(key)
        return list(sheets)[int(select_channels(key, list(sheets), "sheet").argmax())]

    def has_numbers(rows: list[list[Any]]) -> bool:
        count = sum(any(classify_cell(str(cell)) == "number" for cell in row) for row in rows[:200])
        return count >= min(MIN_TABLE_ROWS, len(rows) - 1) > 0

    def has_names(rows: list[list[Any]]) -> bool:
        present = {simplify_name(str(cell)) for row in rows[:200] for cell in row}
        return present >= set(map(simplify_name, options.expected_names))

    titles = [title for title, rows in sheets.items() if has_numbers(rows)]
    titles = [title for title in titles if has_names(sheets[title])] or titles
    if len(titles) > 1:
        raise ValueError(f"{path} has numbers on several sheets, {titles}; choose one with sheet (--sheet).")
    return next(iter(titles or sheets))
