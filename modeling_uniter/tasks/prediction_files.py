"""Prediction records as JSON, JSON Lines, CSV or TSV."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace

from ..runtime.files import json_text

RECORD_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv"}


def write_records(records: Sequence[Mapping[str, object]], path: Path) -> None:
    """The file's ending picks the format; JSON is the default."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        _write_lines((json.dumps(record, ensure_ascii=False) for record in records), path)
    elif suffix in (".csv", ".tsv"):
        flat = [_flattened(record) for record in records]
        header = list(dict.fromkeys(name for record in flat for name in record))
        write_csv([header, *([record.get(name) for name in header] for record in flat)], path)
    else:
        write_document(records, path)


def write_document(content: object, path: Path) -> None:
    path.write_text(json_text(content), "utf-8", newline="")


def write_csv(rows: Iterable[Sequence[object]], path: Path) -> None:
    """The writer quotes only the line breaks of its own ending, so it is given both, and the file gets `\\n`."""
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append), delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    writer.writerows([_inert(cell) for cell in row] for row in rows)
    _write_lines((line.removesuffix("\r\n") for line in lines), path)


def as_number(identifier: object) -> object:
    """Evaluation servers want numeric ids, which a CSV file or a database holds as text."""
    text = str(identifier)
    return int(text) if text.isascii() and text.isdigit() and str(int(text)) == text else identifier


def _write_lines(lines: Iterable[str], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        stream.writelines(f"{line}\n" for line in lines)


def _flattened(record: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    return flat


def _inert(cell: object) -> object:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")):
        return cell if cell[0] == "-" and cell[1:].replace(".", "", 1).isdecimal() else f"'{cell}"
    return cell
