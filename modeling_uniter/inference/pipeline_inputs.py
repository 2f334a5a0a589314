"""The many ways to call a pipeline, as one stream of rows."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import TypeGuard

from ..data.tables import joined_text
from ..processing.processing_uniter import is_encoded, is_row
from ..runtime.errors import UserError

Row = dict[str, object]
ALIASES = {"question": "text", "images": "image"}
ROWS = "the first argument"


@dataclass
class Call:
    rows: Iterable[Row]
    gather: Callable[[Iterator[object]], object]  # gives the results the shape of the input


def read_call(
    fields: Mapping[str, int], renamed: Mapping[str, str], first: object, text: object, arguments: Row
) -> Call:
    """`first` is a photo or several, or a row or several.

    Args:
        fields: The task's inputs, and how deeply one example's value nests. One that nests deeper holds several.
        renamed: The training table's own names of columns, to ours.
    """
    if (regions := arguments.pop("regions", None)) is not None:
        arguments["images" if "image" in arguments else "image"] = regions
    datasets = sys.modules.get("datasets")  # it takes a second to import, and whoever has a dataset has done so
    if datasets and isinstance(first, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise UserError(f"Give one split of this dataset: {', '.join(map(str, first))}.")
    has_rows = _holds_rows(first)
    given = [("image", None if has_rows else first), ("text", text), *arguments.items()]
    shared = _named(((name, value) for name, value in given if value is not None), fields, strict=True)
    streams = {
        name: value for name, value in shared.items() if _is_stream(value) and _depth(name, value) > fields[name]
    }
    if has_rows and _is_stream(first):
        streams[ROWS] = first
    counts = {name: len(values) for name, values in streams.items() if isinstance(values, Sized)}
    if len(set(counts.values())) > 1:
        found = " but ".join(f"{length} of `{name}`" for name, length in counts.items())
        raise UserError(f"There are {found}. Give as many of each, or just one.")

    def read(own: Row) -> Row:
        if not has_rows:
            return shared | own
        if not is_row(row := own.pop(ROWS, first)):  # a stream of photos
            return shared | own | {"image": row}
        cells = {name: cell for name, cell in row.items() if cell is not None}
        cells |= {ours: cells.pop(theirs) for theirs, ours in renamed.items() if theirs in cells}
        cells |= {ours: text for theirs, ours in renamed.items() if (text := joined_text(cells, ours, theirs))}
        # A dataset's other columns, its targets included, are passed over.
        named = (("image" if name == "regions" else name, cell) for name, cell in cells.items())
        return _named(named, fields, strict=False) | shared | own

    if not streams:
        return Call([read({})], next)
    is_in_memory = all(isinstance(values, list | tuple) or hasattr(values, "ndim") for values in streams.values())
    return Call(map(read, _side_by_side(streams)), list if is_in_memory else iter)


def _side_by_side(streams: Mapping[str, Iterable[object]]) -> Iterator[Row]:
    running = {name: iter(values) for name, values in streams.items()}
    for number in count(1):
        try:
            row = {name: value for name, values in running.items() for value in islice(values, 1)}
        except OSError as error:  # a dataset decodes its photos as it is read
            raise UserError(f"Example {number} cannot be read: {error}") from error
        if not row:
            return
        if ended := running.keys() - row.keys():
            raise UserError(f"`{min(ended)}` ends before example {number}. Give as many of each, or just one.")
        yield row


def _named(pairs: Iterable[tuple[str, object]], fields: Collection[str], strict: bool) -> Row:
    row = {}
    for given, value in pairs:
        if (name := ALIASES.get(given, given)) in row:
            raise UserError(f"`{name}` is given twice, once as `{given}`.")
        if name in fields:
            row[name] = value
        elif strict:
            raise UserError(f"This pipeline takes no `{given}`. It takes: {', '.join(fields)}, regions.")
    return row


def _is_stream(value: object) -> TypeGuard[Iterable[object]]:
    """A list, an array, a generator, a dataset or its column. PyTorch's datasets, as `KeyDataset`, only have items."""
    is_dataset = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return (is_dataset or isinstance(value, Iterable)) and not is_encoded(value) and getattr(value, "ndim", 1) > 0


def _holds_rows(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not value or is_row(value[0])
    return is_row(value) or (_is_stream(value) and not hasattr(value, "ndim"))


def _depth(name: str, value: object) -> float:
    """A picture's own axes do not count. A generator cannot be looked into, and is taken to hold several."""
    if not _is_stream(value):
        return 0
    if (axes := getattr(value, "ndim", 1)) > 1:
        return max(axes - 3, 0) if name == "image" else axes
    with suppress(OSError):  # it is named when its turn comes
        return math.inf if isinstance(value, Iterator) else 1 + _depth(name, next(iter(value), None))
    return math.inf
