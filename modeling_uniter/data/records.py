"""Results as records: joined to the rows of the user's table, and written in memory that does not grow with them."""

import csv
import io
import json
import math
import tempfile
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from ..processing.photo import decoded_text
from ..runtime.files import json_text
from .columns import Column
from .table_files import plain_name
from .tables import Table

Record = dict[str, Any]

PREFIX = "table_"
GIVEN_BY_HAND = ("id", "image", "images", "text", "choices", "rationales")
REPEATED = ("id", "image", "text")

Row = Mapping[str, Any]

RECORD_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet"}
ROWS_AT_ONCE = 4096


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


def write_records(records: Iterable[Row], path: Path) -> None:
    """The file's ending picks the format; JSON is the default."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        _write_lines((json.dumps(record, ensure_ascii=False) for record in records), path)
    elif suffix in (".csv", ".tsv", ".parquet"):
        # The header and the types are known only after the last row, so the rows wait on disk.
        with tempfile.TemporaryFile("w+", encoding="utf-8", dir=path.parent) as spool:
            rows = records if suffix == ".parquet" else map(_flattened, records)
            spool.writelines(json.dumps(row) + "\n" for row in rows)

            def again() -> Iterator[Row]:
                spool.seek(0)
                return map(json.loads, spool)

            (_write_parquet if suffix == ".parquet" else _write_delimited)(again, path)
    else:
        items = (textwrap.indent(json_text(record).rstrip(), "  ") for record in records)
        with _text_file(path) as stream:
            stream.writelines(chain("[", (f"{',' * bool(n)}\n{item}" for n, item in enumerate(items)), ["\n]\n"]))


def write_document(content: object, path: Path) -> None:
    path.write_text(json_text(content), "utf-8", newline="")


def write_csv(rows: Iterable[Sequence[object]], path: Path) -> None:
    """The writer quotes only the line breaks of its own ending, so it is given both, and the file gets `\\n`."""
    writer = csv.writer(SimpleNamespace(write=str), delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    _write_lines((writer.writerow(map(_inert, row)).removesuffix("\r\n") for row in rows), path)


def as_number(identifier: object) -> object:
    """Evaluation servers want numeric ids, which a CSV file or a database holds as text."""
    text = str(identifier)
    return int(text) if text.isascii() and text.isdigit() and str(int(text)) == text else identifier


def _text_file(path: Path) -> TextIO:
    """A photo's path need not be UTF-8. JSON reads such an escape back as it was."""
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _write_lines(lines: Iterable[str], path: Path) -> None:
    with _text_file(path) as stream:
        stream.writelines(f"{line}\n" for line in lines)


def _write_delimited(rows: Callable[[], Iterator[Row]], path: Path) -> None:
    header = list(dict.fromkeys(name for row in rows() for name in row))
    write_csv(chain([header], ([row.get(name) for name in header] for row in rows())), path)


def _write_parquet(rows: Callable[[], Iterator[Row]], path: Path) -> None:
    """A column whose cells have no type in common is written as text."""
    types: dict[str, pa.DataType | None] = {}
    for batch in _batches(rows()):
        for name in dict.fromkeys(name for row in batch for name in row):
            types[name] = _common_type(types.get(name, pa.null()), [row.get(name) for row in batch])
    schema = pa.schema({name: kind or pa.string() for name, kind in types.items()})
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in _batches(rows()):
            columns = {
                name: [row.get(name) if kind else _as_text(row.get(name)) for row in batch]
                for name, kind in types.items()
            }
            writer.write_table(pa.table(columns, schema))


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    return iter(lambda: list(islice(rows, ROWS_AT_ONCE)), [])


def _common_type(earlier: pa.DataType | None, cells: list[object]) -> pa.DataType | None:
    if earlier is None:
        return None
    try:
        schemas = [pa.schema({"cell": kind}) for kind in (earlier, pa.array(cells).type)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(kind) else kind  # Parquet has no empty structs


def _as_text(cell: object) -> str | None:
    text = cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False)
    return text and text.encode(errors="backslashreplace").decode()


def _flattened(record: Row) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in record.items():
        cells = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
        flat |= {key: _as_text(cell) if isinstance(cell, list | dict) else cell for key, cell in cells.items()}
    return flat


def _inert(cell: object) -> object:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell if cell[0] == "-" and cell[1:].replace(".", "", 1).isdecimal() else f"'{cell}"
    return cell
