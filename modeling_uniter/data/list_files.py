"""A list of labels, answers or queries: a table's column, or its only one, with or without a header."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .columns import parse_text
from .table_files import (
    DELIMITERS,
    JSON_ENDINGS,
    MOST_TITLE_LINES,
    WORKBOOKS,
    is_empty,
    open_sheets,
    plain_name,
    read_cells,
    read_workbook,
)
from .text_files import unpacked

Rows = Sequence[tuple[int, list[str]]]

FIRST_ROW_HEADERS = ("name", "names", "label", "labels", "class")  # further down, these may be items
GRIDS = (".csv", ".tsv", *WORKBOOKS)


def read_list(path: PathLike, headers: Sequence[str], encoding: str | None = None, of_names: bool = True) -> list[str]:
    """The cells under the first of `headers` that the file has, or else those of its only column.

    Only JSON can hold an empty item. Unless the list is `of_names`, plain text has no header,
    a spreadsheet needs one, and every sheet counts.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with unpacked(path) as (suffix, _):
        if suffix in (".yaml", ".yml", ".xml", ".py"):
            raise UserError(f"{path} cannot be read as a list. Save it as JSON, CSV, or text with one on each line.")
    most_sheets = 1 if of_names else None
    if suffix in (*JSON_ENDINGS, ".parquet"):
        return _column(path, [*headers, *FIRST_ROW_HEADERS], encoding, most_sheets)
    rows = [(n, list(map(parse_text, row))) for n, row in read_cells(path, encoding) if not all(map(is_empty, row))]
    if not (suffix in GRIDS or of_names):
        return _only(rows, path, headers[0])
    if found := _header(rows, headers, path, suffix in GRIDS):
        place, header, is_alone = found
        is_table = suffix in WORKBOOKS or not is_alone
        return _column(path, [header], encoding, most_sheets) if is_table else _only(rows[place + 1 :], path, header)
    if suffix in WORKBOOKS:  # its first sheet may hold notes
        first_rows = (row for sheet in open_sheets(path, headers, encoding).values() for _, row in sheet.rows(headers))
        if any(plain_name(name) in headers for name in next(first_rows, ())):
            return _column(path, headers, encoding, most_sheets)
        if len(read_workbook(path)) > 1:
            raise UserError(f"{path} has several sheets. Give the column to take the header `{headers[0]}`.")
    if suffix in GRIDS and rows and (not of_names or _may_be_title(rows)):
        raise UserError(
            f"{path}, row {rows[0][0]}: '{rows[0][1][0]:.80}' could be a title, or an item. Give the column to take "
            f"the header `{headers[0]}`."
        )
    if rows and len(rows[0][1]) == 2 and not rows[0][1][0]:  # as pandas saves a column
        rows = [(number, row[1:]) for number, row in rows[1:]]
    for mark in "\t;" if suffix in GRIDS else "\t":
        if len(rows) > 1 and all(mark in row[0] for _, row in rows):
            rows = [(number, row[0].split(mark)) for number, row in rows]
    return _only(rows, path, headers[0])


def _header(rows: Rows, headers: Sequence[str], path: PathLike, is_grid: bool) -> tuple[int, str, bool] | None:
    """Its place, its name, and whether it is alone in its row. Below other rows it may be an item, as "label" is."""
    for place, (number, row) in enumerate(rows[:MOST_TITLE_LINES]):
        names = [plain_name(name.strip(' "')) for cell in row for name in re.split(f"[{DELIMITERS}]", cell)]
        if header := next((name for name in (*headers, *FIRST_ROW_HEADERS * (not place)) if name in names), None):
            is_alone = not any(names[1:])
            signs_of_title = (number > rows[place - 1][0] + 1, all(" " in "".join(above) for _, above in rows[:place]))
            if not place or (any(signs_of_title) or not is_alone if is_grid else all(signs_of_title)):
                return place, header, is_alone
            if is_grid:
                raise UserError(
                    f"{path}, row {number}: `{header}` could be the header, or an item. Put the header in the first "
                    f"row, or save the items alone as .txt."
                )
    return None


def _may_be_title(rows: Rows) -> bool:
    """A comment, the header of a column of numbers, or a few words above an empty row."""
    first = rows[0][1][0]
    is_set_off = len(rows) > 1 and " " in first and rows[1][0] > rows[0][0] + 1
    return is_set_off or first.startswith(("# ", "```")) or plain_name(first) in ("id", "index")


def in_index_order(numbered: Mapping[Any, object]) -> list[object] | None:
    """The names of a map from name to index or from index to name, if that has each index from 0 once."""
    indices = list(map(str, range(len(numbered))))
    by_value = {str(value): key for key, value in numbered.items()}
    by_key = {str(key): value for key, value in numbered.items()}
    return next(([names[i] for i in indices] for names in (by_value, by_key) if names.keys() == set(indices)), None)


def _column(path: PathLike, headers: Sequence[str], encoding: str | None, most_sheets: int | None) -> list[str]:
    """In JSON, a row may be the item itself, and the only row a numbering of the items."""
    sheets = islice(open_sheets(path, headers, encoding).values(), most_sheets)
    rows = [row for sheet in sheets for row in sheet.rows(headers)]
    tables = [{plain_name(name): cell for name, cell in row.items()} for _, row in rows if isinstance(row, Mapping)]
    header = next((name for name in headers if any(name in row for row in tables)), None)
    if tables and len(tables) < len(rows):
        number = next(number for number, row in rows if not isinstance(row, Mapping))
        raise UserError(f'{path}, row {number} has no columns. Write it as {{"{header or headers[0]}": …}}.')
    cells: Sequence[tuple[int, object]]
    if not tables:
        cells = rows
    elif len(rows) == 1 and (items := in_index_order(rows[0][1])) and not (header and len(items) == 1):
        cells = list(enumerate(items, 1))
    elif header or len({name for row in tables for name in row}) == 1:
        under = [(n, row.get(header or next(iter(row), ""))) for (n, _), row in zip(rows, tables, strict=True)]
        items_of = ((n, cell if isinstance(cell, list) else [cell]) for n, cell in under)
        cells = [(n, item) for n, its in items_of for item in its if not is_empty(item)]
    else:
        raise UserError(
            f"{path} has no column `{headers[0]}`, and maps no names to the indices from 0, each once. Add that "
            f"header, or save one on each line as .txt."
        )
    for number, cell in cells:
        if type(cell) not in (str, int, float, bool):
            raise UserError(f"{path}, row {number}: expected text, not {cell!r:.60}.")
    return [parse_text(cell) for _, cell in cells]


def _only(rows: Rows, path: PathLike, header: str) -> list[str]:
    if wide := next((row for _, row in rows if any(row[1:])), None):
        raise UserError(f"{path} has several columns, as in {wide!r:.80}. Give the one to take the header `{header}`.")
    return [row[0] for _, row in rows]
