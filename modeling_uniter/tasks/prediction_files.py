"""Prediction records as JSON, JSON Lines, CSV, TSV or Parquet. Memory does not grow with their number."""

import csv
import json
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import pyarrow as pa
from pyarrow import parquet

from ..runtime.files import json_text

Row = Mapping[str, Any]

RECORD_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet"}
ROWS_AT_ONCE = 4096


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
