"""The many ways to call a pipeline, as one stream of rows."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeGuard

from datasets import DatasetDict, IterableDatasetDict

from ..data.tables import joined_text
from ..processing.nesting import depth, is_encoded, is_row, listed
from ..runtime.errors import UserError

Row = dict[str, object]
ALIASES = {"question": "text", "images": "image"}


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
    given = [("image", None if _holds_rows(first) else first), ("text", text), *arguments.items()]
    shared = _named(((name, value) for name, value in given if value is not None), fields, strict=True)
    if _holds_rows(first):
        return _call_with_rows(first, shared, fields, renamed)

    lists = {name: listed(value) for name, value in shared.items() if _depth(name, value) > fields[name]}
    counts = {name: len(values) for name, values in lists.items()}
    if len(set(counts.values())) > 1:
        found = " but ".join(f"{count} of `{name}`" for name, count in counts.items())
        raise UserError(f"There are {found}. Give as many of each, or just one.")
    rows = (shared | dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True))
    return Call(rows, list) if lists else Call([shared], next)


def _call_with_rows(rows: Iterable[object], shared: Row, fields: Collection[str], renamed: Mapping[str, str]) -> Call:
    def read(row: object) -> Row:
        if not is_row(row):  # a stream of photos
            return shared | {"image": row}
        cells = {name: cell for name, cell in row.items() if cell is not None}
        cells |= {ours: cells.pop(theirs) for theirs, ours in renamed.items() if theirs in cells}
        cells |= {ours: text for theirs, ours in renamed.items() if (text := joined_text(cells, ours, theirs))}
        # A dataset's other columns, its targets included, are passed over.
        named = (("image" if name == "regions" else name, cell) for name, cell in cells.items())
        return _named(named, fields, strict=False) | shared

    if isinstance(rows, DatasetDict | IterableDatasetDict):
        raise UserError(f"Give one split of this dataset: {', '.join(map(str, rows))}.")
    if isinstance(rows, Mapping):
        return Call([read(rows)], next)
    return Call(map(read, rows), list if isinstance(rows, list | tuple) else iter)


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


def _holds_rows(value: object) -> TypeGuard[Iterable[object]]:
    if isinstance(value, list | tuple):
        return not value or is_row(value[0])
    is_dataset = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    is_one_photo = is_encoded(value) or hasattr(value, "ndim")
    return is_row(value) or ((is_dataset or isinstance(value, Iterable)) and not is_one_photo)


def _depth(name: str, value: object) -> int:
    """A picture's own axes do not count."""
    if name == "image" and isinstance(value, list | tuple):
        return 1 + _depth(name, next(iter(value), None))
    return max(depth(value) - 3, 0) if name == "image" and hasattr(value, "ndim") else depth(value)
