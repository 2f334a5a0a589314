"""`--where`: which of a shelf's entries pass, by their rows and by what the index knows of every photo."""

import difflib
import json
import operator
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.photos import photo_key
from ..data.store import RegionStore
from ..data.table_files import plain_name
from ..data.tables import as_list, plain_label, separated
from ..runtime.errors import UserError
from .index_files import Entry, Row, Shelf, cells_of, is_blank, joined, tables_of

Where = Mapping[str, object] | str | Sequence[str]

FOLDER, IMAGE, TAKEN, COUNT, SIDES = "folder", "image", "taken", "count.", ("width", "height")
SURE_BOX = 0.7  # where DETR's counts are most often those that people drew
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SIGN = re.compile(r"(?<=.)(?:[<>!=]=|[<>=])")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?")
_DATE = re.compile(
    r"(\d{4})(?:[-/:](1[0-2]|0?[1-9])(?:[-/:]([0-3]?\d)"
    r"(?:[t ](\d\d?)(?::(\d\d)(?::(\d\d)(?:\.\d+)?)?)? ?(?:z|utc|[-+]\d\d:?\d\d)?)?)?)?"
)
_OTHER_DATE = re.compile(  # with the year last, with a month's name, or as a spreadsheet's count of days
    r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b|\d{5}(\.\d+)?$"
    r"|(\d+\W+)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\W+\d"
)
_START_OF_YEAR = (0, 1, 1, 0, 0, 0)


class Value(NamedTuple):
    """A cell or a filter's value, in each way that it can be read. A `date` has only the parts that are written."""

    text: str
    number: Decimal | None
    date: tuple[int, ...] | None

    @classmethod
    def of(cls, value: object) -> Self:
        text = plain_label("" if value is None else json.dumps(value) if isinstance(value, dict | list) else str(value))
        date = _DATE.fullmatch(text)
        parts = tuple(int(part) for part in date.groups() if part) if date else None
        return cls(text, Decimal(text) if _NUMBER.fullmatch(text) else None, parts)


class Condition(NamedTuple):
    column: str
    sign: str
    values: tuple[Value, ...]  # any of them
    written: str

    def holds(self, cell: Value) -> bool:
        """`!=` is left to the caller, since it is about all of a photo's cells."""
        return any(self._compare(cell, value) for value in self.values)

    def _compare(self, cell: Value, value: Value) -> bool:
        order = ORDERS.get(self.sign)
        if cell.number is not None and value.number is not None:
            is_code = any(re.match(r"0\d", one.text) for one in (cell, value))  # 007 is not 7
            return (
                cell.text == value.text if is_code and not order else (order or operator.eq)(cell.number, value.number)
            )
        if cell.date and value.date and (order or cell.number is None):  # a month or a year stands for all its days
            return (order or operator.eq)((cell.date + _START_OF_YEAR[len(cell.date) :])[: len(value.date)], value.date)
        if re.search(r"\d", cell.text) if order else value.date and _OTHER_DATE.match(cell.text):
            raise UserError(
                f"The filter {self.written:.100} cannot be compared with the cell '{cell.text:.100}'. Write numbers "
                f"as 1299.5 and dates as 2024-06-30."
            )
        return not order and cell.text == value.text


class Cells(NamedTuple):
    """One column: each distinct value with the rows that have it, and a mask of the rows whose table has the column."""

    rows_by_value: list[tuple[Value, Sequence[int] | np.ndarray]]
    applies: np.ndarray

    def passing(self, condition: Condition) -> np.ndarray:
        mask = np.zeros(len(self.applies), bool)
        for value, rows in self.rows_by_value:
            if condition.holds(value):
                mask[rows] = True
        return mask


class Selection(NamedTuple):
    """`complaint` names the filter, if nothing passes."""

    entries: np.ndarray
    rows: np.ndarray
    starts: np.ndarray  # of each entry among the rows
    complaint: str | None

    def shown(self, place: int, entry: Entry) -> Row:
        """Of each of the entry's tables, the first row that passes."""
        passes = iter(self.rows[self.starts[place] : self.starts[place + 1]])
        passing = [[row for row in rows if next(passes)] for rows in tables_of(entry)]
        return joined(rows[0] for rows in passing if rows)


class Filters:
    """Of a shelf, with the index's store. Each column is read once."""

    def __init__(self, shelf: Shelf, store: RegionStore) -> None:
        self._shelf, self._store, self._photos = shelf, store, store.table
        self._cells, self._known = cache(self._read_column), cache(self._read_known)
        self._selected = lru_cache(8)(self._select)

    def select(self, where: Where | None) -> Selection | None:
        """A column's `=` are alternatives, and all else must hold: the conditions on one table in the same row."""
        return self._selected(conditions) if (conditions := self._conditions(where)) else None

    def _select(self, conditions: tuple[Condition, ...]) -> Selection:
        starts, alone = self._outline[1], dict[Condition, np.ndarray]()
        rows, in_rows = np.ones(starts[-1], bool), []
        for condition in conditions:
            if condition.column in self._outline[0]:
                cells = self._cells(condition.column)
                found = np.logical_or.reduceat(passing := cells.passing(condition), starts[:-1])
                if condition.sign != "!=":
                    rows &= passing | ~cells.applies
                    in_rows.append(passing)
            elif condition.column == FOLDER:
                found = np.any([self._in_folder(value.text) for value in condition.values], axis=0)
            else:
                found = self._known(condition.column).passing(condition)
            alone[condition] = ~found if condition.sign == "!=" else found
        entries = np.all([*alone.values(), *(np.logical_or.reduceat(rows & its, starts[:-1]) for its in in_rows)], 0)
        culprits = [condition.written for condition in conditions if not alone[condition].any()]
        together = f"the filters {' and '.join(condition.written for condition in conditions)} together"
        complaint = f"Nothing passes {f'the filter {culprits[0]}' if culprits else together:.300}."
        return Selection(entries, rows, starts, None if entries.any() else complaint)

    def _conditions(self, where: Where | None) -> tuple[Condition, ...]:
        asked: list[tuple[str, str, object]] = []
        if isinstance(where, Mapping):
            for name, value in where.items():
                if not (values := list(value) if isinstance(value, list | tuple | set) else [value]):
                    raise UserError(f"The filter on `{name:.100}` has no value. Give at least one.")
                asked += [(name, "=", one) for one in values]
        else:
            asked += map(self._parsed, map(str, [where] if isinstance(where, str) else where or ()))
        groups = defaultdict(list)
        for place, (name, sign, value) in enumerate(asked):
            is_path = plain_name(name) == FOLDER and FOLDER not in self._outline[0]
            own = Value(str(value), None, None) if is_path else Value.of(value)
            if sign in ORDERS and own.number is None and own.date is None:
                raise UserError(f"The filter {name:.100}{sign}{own.text:.100} needs a number, or a date as 2024-06-30.")
            groups[plain_name(name), sign, sign != "=" and place].append((own, f"{name}{sign}{value}"))
        return tuple(
            Condition(name, sign, tuple(value for value, _ in its), " or ".join(written for _, written in its))
            for (name, sign, _), its in groups.items()
        )

    def _parsed(self, text: str) -> tuple[str, str, str]:
        """A column's own name may hold a sign."""
        ways = [(text[: sign.start()].strip(), sign[0], text[sign.end() :].strip()) for sign in _SIGN.finditer(text)]
        if not ways or not ways[0][0]:
            raise UserError(
                f"A filter is COLUMN=VALUE or a comparison, such as folder=2024 or price<20, not '{text:.100}'."
            )
        name, sign, value = next((way for way in ways if plain_name(way[0]) in self._outline[0]), ways[0])
        return name, sign.replace("==", "="), value

    @cached_property
    def _outline(self) -> tuple[set[str], np.ndarray, pa.Array]:
        """The tables' columns, where each entry's rows start among all, and each entry's key."""
        names, counts, keys = set[str](), [0], []
        for entry in self._shelf.each_entry():
            rows = [row for rows in tables_of(entry) for row in rows]
            names.update(*map(cells_of, rows))
            counts.append(len(rows))
            keys.append(entry["image"])
        return names, np.cumsum(counts), pa.array(keys, pa.string())

    def _read_column(self, name: str) -> Cells:
        by_cell, applies = defaultdict[str, list[int]](list), list[bool]()
        for rows in (rows for entry in self._shelf.each_entry() for rows in tables_of(entry)):
            cells = [cells_of(row).get(name) for row in rows]
            for place, cell in enumerate(cells, len(applies)):
                by_cell[json.dumps(cell)].append(place)
            applies += [not all(map(is_blank, cells))] * len(rows)
        has_value = np.logical_or.reduceat(applies, self._outline[1][:-1]).repeat(np.diff(self._outline[1]))
        is_foreign = ~np.array(applies) & has_value  # another table's rows do not make the photo's cell empty
        by_cell["null"] = [row for row in by_cell["null"] if not is_foreign[row]]
        items = ((item, rows) for cell, rows in by_cell.items() for item in _items(json.loads(cell), name))
        return Cells([(Value.of(item), rows) for item, rows in items], np.array(applies))

    def _read_known(self, name: str) -> Cells:
        """What the index knows of every photo, with one row for each entry."""
        if name == TAKEN and self._photos["thumbnail"].null_count == len(self._photos):
            raise UserError("This index is older than the filter on `taken`. Run `uniter index` on its photos again.")
        if name == IMAGE:
            cells = self._outline[2]
        elif name in (TAKEN, *SIDES) or (name.startswith(COUNT) and name[len(COUNT) :] in self._class_names):
            of_photos = pa.array(self._counts(name[len(COUNT) :])) if name.startswith(COUNT) else self._photos[name]
            cells = of_photos.take(pc.index_in(self._outline[2], self._photos["key"]))
        else:
            counts = [COUNT + known for known in self._class_names]
            known = sorted({*self._outline[0], FOLDER, IMAGE, TAKEN, *SIDES, *[f"{COUNT}CLASS"] * bool(counts)})
            if name.startswith(COUNT) and counts:
                known = difflib.get_close_matches(name[:100], counts, len(counts), 0)
            raise UserError(f"The index has no column `{name:.100}` to filter by. It has: {', '.join(known):.300}.")
        rows = pa.table({"cell": cells, "row": np.arange(len(cells))}).group_by("cell").aggregate([("row", "list")])
        values = map(Value.of, rows["cell"].to_pylist())
        return Cells(list(zip(values, rows["row_list"].to_numpy(), strict=True)), np.ones(len(cells), bool))

    @cached_property
    def _class_names(self) -> dict[str, list[str]]:
        """The spellings of each, by its plain name."""
        names, found = defaultdict(list), pc.list_flatten(self._photos["objects"]).unique().drop_null().to_pylist()
        for name in [*found, *(self._store.class_names or ())] if found else []:
            names[plain_name(name)].append(name)
        return dict(names)

    def _counts(self, name: str) -> np.ndarray:
        objects, settings = self._photos["objects"].combine_chunks(), self._store.extractor or {}
        threshold = max(float(str(settings.get("threshold", 0))), SURE_BOX * (settings.get("name") == "aligned"))
        boxes = np.flatnonzero(pc.is_in(objects.flatten(), pa.array(self._class_names[name])))
        owners = objects.value_parent_indices().to_numpy()
        places = boxes - owners.searchsorted(owners[boxes])
        scores = self._photos["scores"].take(owners[boxes]).to_pylist()
        pairs = zip(scores, places, strict=True)  # some extractors fill up with boxes that they are not sure of
        is_sure = [its is None or np.frombuffer(its, "<f4")[place] > threshold for its, place in pairs]
        return np.bincount(owners[boxes][np.array(is_sure, bool)], minlength=len(objects))

    def _in_folder(self, folder: str) -> np.ndarray:
        """It may be named as in the keys, from the indexed folder's own name, or by its path."""
        owners, keys, in_source, whole = self._paths
        start = "" if (key := photo_key(folder or ".")) == "." else f"{key}/"
        tried = [(whole, f"{photo_key(os.path.realpath(folder))}/"), (keys, start), (in_source, start)]
        passing = np.any([pc.starts_with(paths, prefix, ignore_case=True) for paths, prefix in tried], axis=0)
        return np.bincount(owners[passing], minlength=len(self._shelf)) > 0

    @cached_property
    def _paths(self) -> list[Any]:
        """For each file of each entry: the entry's place, and the three ways to write the file."""
        files, paths = self._store.photo_sources.files, list[tuple[int, str, str, str]]()
        for place, key in enumerate(self._outline[2].to_pylist()):
            paths += [
                (place, key, photo_key(f"{os.path.basename(file.source)}/{file.name}"), photo_key(file.path))
                for file in files.get(key, ())
            ] or [(place, key, key, photo_key(key))]
        owners, *ways = zip(*paths, strict=True)
        return [np.array(owners), *map(pa.array, ways)]


def _items(cell: object, column: str) -> list[object]:
    """A list's items, also where a CSV cell spells it or separates them with | or ;."""
    if isinstance(cell, str) and column != "text" and as_list(cell) is None:
        return [cell, *separated(cell, "|;")] if re.search("[|;]", cell) else [cell]
    return [cell] if column == "text" or (items := as_list(cell)) is None else items or [None]
