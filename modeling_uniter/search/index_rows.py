"""A table's rows as what an index returns with its hits."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from ..data.columns import IMAGE, TEXT
from ..data.examples import Examples
from ..data.keys import find_keys, match_places
from ..data.tables import Table
from ..inference.records import input_rows, other_cells
from .index_files import Entry

COLUMNS = (IMAGE, replace(TEXT, required=False, stand_in=None, one_example_each=True))


class Rows:
    """The tables' photos and texts as `examples` and, for each of those, its row's other columns."""

    def __init__(self, tables: Sequence[Table]) -> None:
        parts = [Examples.read("index", [table], COLUMNS) for table in tables]
        self.tables, self.examples = tables, Examples.united(parts)
        self.fields = [
            other_cells(table, COLUMNS, row)
            for table, part in zip(tables, parts, strict=True)
            for row in input_rows(table, COLUMNS, part.each("row"))
        ]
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
