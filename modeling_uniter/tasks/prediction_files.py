"""Prediction records as JSON, JSON Lines, CSV or TSV."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..runtime.files import replacing, write_json

RECORD_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv"}


def write_records(records: Sequence[Mapping[str, Any]], path: Path) -> None:
    """The file's ending picks the format; JSON is the default."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        with replacing(path) as stream:
            stream.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    elif suffix in (".csv", ".tsv"):
        flat = [_flattened(record) for record in records]
        header = list(dict.fromkeys(name for record in flat for name in record))
        write_csv([header, *([record.get(name) for name in header] for record in flat)], path)
    else:
        write_json(path, records)


def write_csv(rows: Iterable[Sequence[Any]], path: Path) -> None:
    with replacing(path) as stream:
        writer = csv.writer(stream, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
        writer.writerows([_inert(cell) for cell in row] for row in rows)


def _flattened(record: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return flat


def _inert(cell: Any) -> Any:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell if cell[0] == "-" and cell[1:].replace(".", "", 1).isdecimal() else f"'{cell}"
    return cell
