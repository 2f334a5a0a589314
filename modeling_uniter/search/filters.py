"""`--where` as a mask of a shelf's rows."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.photos import image_key
from ..data.table_files import plain_name
from ..runtime.errors import UserError
from ..tasks.labels import plain_label
from .index_files import Entry, Shelf

Where = Mapping[str, object] | str | Sequence[str]

FOLDER = "folder"


class Filters:
    """A row must pass every column's condition, by having any of its values. Each column is read once."""

    def __init__(self, shelf: Shelf, places: Callable[[], Mapping[str, Path]]) -> None:
        self._shelf, self._places, self._rows_by_value = shelf, places, cache(self._read_column)

    def allowed(self, where: Where | None) -> np.ndarray | None:
        if not (conditions := _conditions(where)):
            return None
        return np.all([self._passing(name, values) for name, values in conditions.items()], axis=0)

    def _passing(self, name: str, values: Sequence[object]) -> np.ndarray:
        if name == FOLDER and name not in self._columns:
            return np.any([self._in_folder(str(value)) for value in values], axis=0)
        if name not in self._columns:
            known = ", ".join(sorted({*self._columns, FOLDER}))
            raise UserError(f"The index has no column `{name:.100}` to filter by. It has: {known:.300}.")
        mask = np.zeros(len(self._shelf), bool)
        for value in values:
            mask[self._rows_by_value(name).get(_plain_value(value), [])] = True
        return mask

    @cached_property
    def _columns(self) -> set[str]:
        return {name for entry in self._shelf.each_entry() for name in _cells(entry)}

    def _read_column(self, name: str) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, entry in enumerate(self._shelf.each_entry()):
            cell = _cells(entry).get(name)
            for item in cell if isinstance(cell, list) else [cell]:
                rows[_plain_value(item)].append(row)
        return dict(rows)

    def _in_folder(self, folder: str) -> np.ndarray:
        """It may be named as in the keys, from the indexed folder's own name, or by its path."""
        keys, in_place, whole = self._paths
        start, path = (image_key(name).rstrip("/") + "/" for name in (folder or ".", os.path.abspath(folder)))
        tried = ((keys, start), (in_place, start), (whole, path))
        return np.any([pc.starts_with(paths, prefix, ignore_case=True) for paths, prefix in tried], axis=0)

    @cached_property
    def _paths(self) -> list[pa.Array]:
        keys, places = [entry["image"] for entry in self._shelf.each_entry()], self._places()
        folders = [places.get(key, Path()) for key in keys]
        in_place = [f"{folder.name}/{key}" for folder, key in zip(folders, keys, strict=True)]
        whole = [image_key(os.path.join(folder, key)) for folder, key in zip(folders, keys, strict=True)]
        return [pa.array(paths) for paths in (keys, in_place, whole)]


def _conditions(where: Where | None) -> dict[str, list[object]]:
    conditions: dict[str, list[object]] = defaultdict(list)
    if isinstance(where, Mapping):
        for name, value in where.items():
            conditions[plain_name(name)] += value if isinstance(value, list | tuple | set) else [value]
    else:
        for condition in [where] if isinstance(where, str) else where or ():
            name, equals, value = str(condition).partition("=")
            if not (equals and name.strip()):
                raise UserError(f"A filter is COLUMN=VALUE, such as colour=red or folder=2024, not '{condition:.100}'.")
            conditions[plain_name(name)].append(value.strip())
    if empty := [name for name, values in conditions.items() if not values]:
        raise UserError(f"The filter on `{empty[0]:.100}` has no value. Give at least one.")
    return conditions


def _cells(entry: Entry) -> dict[str, object]:
    own = {name: cell for name, cell in entry.items() if name != "fields"}
    return own | {plain_name(name): cell for name, cell in entry["fields"].items()}


def _plain_value(value: object) -> str:
    return plain_label("" if value is None else value if isinstance(value, str) else json.dumps(value, default=str))
