"""A result together with the row of the user's table that it is for."""

import io
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from PIL import Image

from ..data.columns import Column
from ..data.table_files import plain_name
from ..data.tables import Table
from ..processing.photo import decoded_text

Record = dict[str, Any]

PREFIX = "table_"
GIVEN_BY_HAND = ("id", "image", "images", "text", "choices", "rationales")
REPEATED = ("id", "image", "text")


def input_rows(table: Table, columns: Sequence[Column], numbers: Iterable[int]) -> Iterator[Record]:
    """The rows of these numbers, in the table's order. One that made several examples is named several times."""
    rows, number, plain = table.rows(table.their_names(column.name for column in columns)), None, {}
    for wanted in numbers:
        while number != wanted:
            number, cells = next(rows)
            plain = {str(name): _plain(cell) for name, cell in cells.items() if name}
        yield plain


def other_cells(table: Table, columns: Sequence[Column], row: Record) -> Record:
    ours = table.their_names(column.name for column in columns)
    return {name: cell for name, cell in row.items() if plain_name(name) not in ours}


def carrying(own: Record, row: Mapping[str, object], taken: Collection[str] = ()) -> Record:
    """A column gets a prefix if its name is one of ours or is `taken`, unless we only repeat its cell."""
    record = dict(own)
    for name, cell in row.items():
        if name in REPEATED and (name not in own or cell in (own[name], None, "")):
            record.setdefault(name, cell)
            continue
        while name in record or name in taken:
            name = PREFIX + name
        record[name] = cell
    return record


def without_inputs(record: Record) -> Record:
    """The answer alone, for one example that was given by hand."""
    return {name: value for name, value in record.items() if name.removeprefix(PREFIX) not in GIVEN_BY_HAND}


def _plain(cell: object) -> object:
    """The cell as JSON can hold it. Of a picture, only its path is kept."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        is_picture = cell.keys() == {"bytes", "path"}
        return _plain(cell["path"]) if is_picture else {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [_plain(item) for item in cell]
    if isinstance(cell, bytes | Image.Image | io.IOBase) or decoded_text(cell) is not None:
        return None
    if isinstance(cell, float) and not math.isfinite(cell):
        return None
    return cell if isinstance(cell, str | int | float | None) else str(cell)
