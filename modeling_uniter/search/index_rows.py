"""A table's rows as what an index returns with its hits."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..data.columns import IMAGE, TEXT, embedded_picture
from ..data.examples import Examples
from ..data.keys import find_keys, match_places
from ..data.table_files import plain_name
from ..data.tables import Table
from .index_files import Entry

COLUMNS = (IMAGE, replace(TEXT, required=False, stand_in=None, one_example_each=True))


class Rows:
    """The tables' photos and texts as `examples` and, for each of those, its row's other columns."""

    def __init__(self, tables: Sequence[Table]) -> None:
        parts = [Examples.read("index", [table], COLUMNS) for table in tables]
        self.tables, self.examples = tables, Examples("index", pa.concat_tables(part.table for part in parts))
        self.fields = [row for table, part in zip(tables, parts, strict=True) for row in _other_columns(table, part)]
        self.has_texts = self.examples.table["text"].null_count < len(self.examples)

    def by_photo(self, present: Collection[str], absent: Collection[str], holder: str) -> dict[str, list[Entry]]:
        """The rows of each of the `present` photos. Those of `absent` ones are left out, and any other is refused."""
        examples, entries = self.examples, defaultdict(list)
        names = np.array(examples.keys.to_pylist(), object)
        kept, keys = np.flatnonzero(~is_absent(names, present, absent)), np.full(len(names), None)
        keys[kept] = find_keys(
            names[kept], present, lambda place: examples.where_photo(kept[place]), holder
        ).to_pylist()
        for key, text, fields in zip(keys[examples.photos[:, 0]], examples.each("text"), self.fields, strict=True):
            if key is not None:
                entry = Entry(image=key, fields=fields) if text is None else Entry(image=key, text=text, fields=fields)
                entries[key].append(entry)
        return dict(entries)


def is_absent(names: np.ndarray, present: Collection[str], absent: Collection[str]) -> np.ndarray:
    """A mask of the names that stand for one of the `absent` photos."""
    fits_no_other = np.asarray(match_places(names, present).is_null())
    return (fits_no_other & np.asarray(match_places(names, absent).is_valid())) | [name in absent for name in names]


def _other_columns(table: Table, examples: Examples) -> Iterator[dict[str, object]]:
    ours = table.their_names(column.name for column in COLUMNS)
    rows, number, others = table.rows(ours), None, {}
    for wanted in examples.each("row"):
        while number != wanted:  # a list of captions gives several examples
            number, cells = next(rows)
            others = {str(name): _plain(cell) for name, cell in cells.items() if name and plain_name(name) not in ours}
        yield others


def _plain(cell: object) -> object:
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
