"""A list of names in a text file or a spreadsheet, with or without a header."""

import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .columns import parse_text
from .table_files import DELIMITERS, MOST_TITLE_LINES, is_empty, open_sheets, plain_name, read_cells

FIRST_ROW_HEADERS = ("name", "label", "labels", "class")  # further down, these may be items


def read_names(path: Path, headers: Sequence[str], encoding: str | None = None) -> list[str]:
    """The only column, or the one under any of `headers`, which may have titles above it."""
    rows = [list(map(parse_text, cells)) for _, cells in read_cells(path, encoding) if not all(map(is_empty, cells))]
    for place, row in enumerate(rows[:MOST_TITLE_LINES]):
        names = [plain_name(name.strip('"')) for cell in row for name in re.split(f"[{DELIMITERS}]", cell)]
        if header := next((name for name in (*headers, *FIRST_ROW_HEADERS * (not place)) if name in names), None):
            if any(names[1:]):
                return read_column(path, [header], encoding, most_sheets=1)
            return _first_cells(rows[place + 1 :], path, header)
    is_numbered = bool(rows) and len(rows[0]) == 2 and not rows[0][0]  # as pandas saves a column
    return _first_cells([row[1:] for row in rows[1:]] if is_numbered else rows, path, headers[0])


def read_column(
    path: PathLike, headers: Sequence[str], encoding: str | None = None, most_sheets: int | None = None
) -> list[str]:
    """The filled cells under the first of `headers` that the table has, sheet after sheet."""
    rows = []
    for sheet in islice(open_sheets(path, headers, encoding).values(), most_sheets):
        for number, row in sheet.rows(headers):
            if not isinstance(row, Mapping):
                raise UserError(f'{path}, row {number} has no columns. Write it as {{"{headers[0]}": …}}.')
            rows.append({plain_name(name): cell for name, cell in row.items()})
    if (header := next((name for name in headers if any(name in row for row in rows)), None)) is None:
        raise UserError(f"{path} has no column `{headers[0]}`. Add that header, or save one on each line as .txt.")
    return [parse_text(row[header]) for row in rows if not is_empty(row.get(header))]


def _first_cells(rows: list[list[str]], path: Path, header: str) -> list[str]:
    if wide := next((row for row in rows if any(row[1:])), None):
        raise UserError(f"{path} has several columns, as in {wide!r:.80}. Give the one to take the header `{header}`.")
    return [row[0] for row in rows]
