"""The many ways to call a pipeline, as one stream of rows."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..data.store import RegionSource
from ..runtime.errors import UserError
from ..training.inputs import open_regions

Row = dict[str, Any]
ALIASES = {"question": "text", "images": "image"}
# How deeply one example's value nests. A value that nests deeper holds one for each example.
DEPTHS = {"choices": 1, "rationales": 1, "objects": 1, "candidate_labels": 1, "boxes": 2}


@dataclass
class Call:
    rows: Iterable[Row]
    store: RegionSource | None
    gather: Callable[[Iterator[Any]], Any]  # gives the results the shape of the input


def read_call(fields: Mapping[str, int], first: Any, text: Any, arguments: Row) -> Call:
    """`fields` are the task's, each with its depth. `first` is a photo or several, or a row or several."""
    store = None
    if _is_store(regions := arguments.pop("regions", None)):
        store = open_regions(regions)
    elif regions is not None:
        arguments["images" if "image" in arguments else "image"] = regions
    has_rows = _holds_rows(first)
    given = [("image", None if has_rows else first), ("text", text), *arguments.items()]
    shared = _named(((name, value) for name, value in given if value is not None), fields, strict=True)
    if has_rows:
        return _call_with_rows(first, shared, fields, store)

    lists = {name: value for name, value in shared.items() if _depth(name, value) > fields[name]}
    counts = {name: len(values) for name, values in lists.items()}
    if len(set(counts.values())) > 1:
        found = " but ".join(f"{count} of `{name}`" for name, count in counts.items())
        raise UserError(f"There are {found}. Give as many of each, or just one.")
    rows = (shared | dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
    return Call(rows, store, list) if lists else Call([shared], store, next)


def _call_with_rows(rows: Any, shared: Row, fields: Mapping[str, int], store: RegionSource | None) -> Call:
    def read(row: Any) -> Row:
        if not _is_row(row):  # a stream of photos
            return shared | {"image": row}
        # A dataset's other columns, its targets included, are passed over.
        named = (("image" if name == "regions" else name, cell) for name, cell in row.items() if cell is not None)
        return _named(named, fields, strict=False) | shared

    if isinstance(rows, Mapping):
        if all(hasattr(part, "features") and hasattr(part, "column_names") for part in rows.values()) and rows:
            raise UserError(f"Give one split of this dataset: {', '.join(map(str, rows))}.")
        return Call([read(rows)], store, next)
    return Call(map(read, rows), store, list if isinstance(rows, list | tuple) else iter)


def _named(pairs: Iterable[tuple[str, Any]], fields: Collection[str], strict: bool) -> Row:
    row = {}
    for given, value in pairs:
        if (name := ALIASES.get(given, given)) in row:
            raise UserError(f"`{name}` is given twice, once as `{given}`.")
        if name in fields:
            row[name] = value
        elif strict:
            raise UserError(f"This pipeline takes no `{given}`. It takes: {', '.join(fields)}, regions.")
    return row


def _is_store(regions: Any) -> bool:
    return isinstance(regions, str | os.PathLike | Mapping)


def _is_row(value: Any) -> bool:
    """`datasets` holds an undecoded picture as a dictionary too."""
    return isinstance(value, Mapping) and set(value) != {"bytes", "path"}


def _holds_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _is_row(value[0])
    is_dataset = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    is_one_photo = isinstance(value, str | bytes | Mapping | io.IOBase) or hasattr(value, "ndim")
    return _is_row(value) or ((is_dataset or isinstance(value, Iterable)) and not is_one_photo)


def _depth(name: str, value: Any) -> int:
    if hasattr(value, "ndim"):
        return max(value.ndim - 3, 0) if name == "image" else value.ndim
    if isinstance(value, str | bytes | Mapping) or not (hasattr(value, "__getitem__") and hasattr(value, "__len__")):
        return 0
    return 1 + (_depth(name, value[0]) if len(value) else 0)
