"""A table's rows as what an index returns with its hits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..data.columns import IMAGE, TEXT, embedded_picture
from ..data.table_files import plain_name, read_rows
from ..data.tables import Table

COLUMNS = (IMAGE, replace(TEXT, required=False, stand_in=None, one_example_each=True))


def read_entries(table: Table) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place for messages, and its fields under their own names, with `image` and `text` as parsed."""
    parsed = table.read(COLUMNS).select(["row", "image", "text"]).to_batches()
    ours = {plain_name(table.columns.get(column.name, column.name)) for column in COLUMNS}
    raw, number, others = read_rows(table.source, ours, table.split, table.role), None, {}
    for row in (row for batch in parsed for row in batch.to_pylist()):
        while number != row["row"]:  # a list of captions gives several parsed rows
            number, cells = next(raw)
            others = {str(key): _plain(cell) for key, cell in cells.items() if key and plain_name(key) not in ours}
        text = {} if row["text"] is None else {"text": row["text"]}
        yield f"{table.name}, row {number}", {"image": row["image"]} | text | {"fields": others}


def _plain(cell: Any) -> Any:
    """The cell as JSON can hold it. Pictures are left out."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, Mapping):
        return {str(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [_plain(item) for item in cell]
    if (isinstance(cell, float) and not math.isfinite(cell)) or embedded_picture(cell) is not None:
        return None
    return cell if isinstance(cell, str | int | float | None) else str(cell)
