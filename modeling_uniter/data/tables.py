"""A user's table to checked Arrow columns."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from ..runtime.errors import UserError
from ..runtime.identity import digest, file_digest
from .arrow_files import cached, collect
from .columns import EMBEDDED_PREFIX, Column, as_list, embedded_picture, parse_image
from .table_files import plain_name, read_rows, table_name

ROWS_PER_BATCH = 50_000
CACHED_FROM_BYTES = 16 << 20


@dataclass
class Table:
    """Where a table is, which of its splits to read, and what it calls our columns."""

    source: Any
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    role: str | None = None  # the split to take from a dataset that has several when none is named

    @property
    def name(self) -> str:
        return table_name(self.source)

    def read(self, columns: Sequence[Column]) -> pa.Table:
        """The parsed columns, with `has_targets`, and each row's `source` and `row` number for later messages."""
        names = [column.name for column in columns]
        if unknown := sorted(set(self.columns) - set(names)):
            raise UserError(f"There is no column `{unknown[0]}` to map. The columns are: {', '.join(names)}.")
        schema = pa.schema(
            {column.name: column.type for column in columns} | {"row": pa.int64(), "has_targets": pa.bool_()}
        )

        def batches() -> Iterator[pa.RecordBatch]:
            rows = (parsed for number, cells in self._cells(columns) for parsed in self._parse(number, cells, columns))
            rows = iter(tqdm(rows, f"Reading {self.name}", unit=" rows", delay=5, mininterval=1, leave=False))
            while batch := list(islice(rows, ROWS_PER_BATCH)):
                yield pa.RecordBatch.from_pylist(batch, schema)

        if content := _large_content(self.source):
            reading = (self.split, sorted(self.columns.items()), self.role, list(map(_describe, columns)))
            table = cached(digest(content, reading), batches, schema)
        else:
            table = collect(batches(), schema)
        if not len(table):
            raise UserError(f"{self.name} is empty: it has no rows of data.")
        sizes = [len(chunk) for chunk in table["row"].chunks]
        source = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), max(sizes)), [self.name])
        return table.append_column("source", pa.chunked_array([source[:size] for size in sizes]))

    def pictures(self, columns: Sequence[Column]) -> Iterator[tuple[str, bytes]]:
        """The pictures that the table itself holds, with their keys. A second pass, so that none stays in memory."""
        for _, cells in self._cells(columns):
            for cell in [cells.get("image"), *(as_list(cells.get("images")) or [])]:
                if (picture := embedded_picture(cell)) is not None:
                    yield parse_image(picture), picture

    def _cells(self, columns: Sequence[Column]) -> Iterator[tuple[int, dict[str, Any]]]:
        ours = {plain_name(self.columns.get(column.name, column.name)): column.name for column in columns}
        ours |= {plain_name(theirs): name for name, theirs in self.columns.items()}  # a mapping beats a namesake
        for place, (number, row) in enumerate(read_rows(self.source, ours, self.split, self.role)):
            cells = {ours[name]: value for key, value in row.items() if (name := plain_name(key)) in ours}
            if place == 0:
                self._require_columns(columns, cells, row)
            yield number, {name: cell for name, cell in cells.items() if not _is_empty(cell)}

    def _require_columns(self, columns: Sequence[Column], cells: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        for column in columns:
            wanted = column.name in self.columns or (column.required and column.stand_in not in cells)
            if wanted and column.name not in cells:
                raise UserError(
                    f"{self.name} has no column `{self.columns.get(column.name, column.name)}`. Its columns are: "
                    f"{', '.join(map(str, row)):.300}. Map one of them with --column {column.name}=NAME."
                )

    def _parse(self, number: int, cells: dict[str, Any], columns: Sequence[Column]) -> list[dict[str, Any]]:
        row: dict[str, Any] = {"row": number}
        several = None
        for column in columns:
            cell = cells.get(column.name)
            items = _texts_in(cell) if column.one_example_each else None
            if cell is None or items == []:
                if column.required and column.stand_in not in cells:
                    raise UserError(f"{self.name}, row {number}: `{column.name}` is empty. Fill it or drop the row.")
                continue
            try:
                if items is None:
                    row[column.name] = column.parse(cell)
                else:
                    several = [{column.name: column.parse(item)} for item in items]
            except (ValueError, OSError) as error:
                raise UserError(f"{self.name}, row {number}: `{column.name}` is {cell!r:.80}: {error}.") from error
        row["has_targets"] = all(
            row.get(column.name) is not None or column.stand_in in row for column in columns if column.target
        )
        return [row] if several is None else [row | item for item in several]


def _large_content(source: Any) -> Any:
    """What identifies a table that is too large to parse at every start, or None."""
    if not isinstance(source, str | os.PathLike) or not (path := Path(source)).exists():
        return None
    if path.is_file():
        return (path.suffix.lower(), file_digest(path)) if path.stat().st_size >= CACHED_FROM_BYTES else None
    files = [(str(file.absolute()), file.stat()) for file in sorted(path.rglob("*")) if file.is_file()]
    is_large = sum(status.st_size for _, status in files) >= CACHED_FROM_BYTES
    return [(name, status.st_size, status.st_mtime_ns) for name, status in files] if is_large else None


def _describe(column: Column) -> Any:
    return replace(column, parse=f"{column.parse.__module__}.{column.parse.__qualname__}")  # type: ignore[arg-type]


def _texts_in(cell: Any) -> list[Any] | None:
    if (items := as_list(cell)) is None:
        return None
    items = [item for item in items if not _is_empty(item)]
    is_one_text = isinstance(cell, str) and not all(isinstance(item, str) for item in items)  # such as "(1944, 1945)"
    return None if is_one_text else items


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_embedded(key: str) -> bool:
    return key.startswith(EMBEDDED_PREFIX) and "." not in key
