"""Rows from every kind of table: delimited text, JSON, Parquet, `datasets` folders, Hub datasets and Python objects."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ..runtime.errors import UserError

NumberedRows = Iterator[tuple[int, Mapping[str, Any]]]

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20
LARGEST_CELL = 16 << 20
LONGEST_LINE = 64 << 20
SPLIT_COLUMN = "split"
_VALIDATION_NAMES = {"validation", "valid", "val", "dev"}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's name without regard to case, spacing or hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


@dataclass
class NumberedTable:
    """Part of a stream of rows, each with its number in the whole."""

    table_name: str
    rows: list[tuple[int, dict[str, Any]]]

    def __iter__(self) -> NumberedRows:
        return iter(self.rows)


def table_name(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else getattr(source, "table_name", "the table")


def read_rows(source: Any, expected: Collection[str], split: str | None, role: str | None) -> NumberedRows:
    """Each non-empty row with its number: the line in a text file, otherwise its place counted from 1.

    Args:
        expected: Plain names of the columns that will be read. They tell a header from a title.
        split: One of a dataset's splits or, in a single table, the value to keep of its `split` column.
        role: The split to take from a dataset that has several when none is named.
    """
    name = table_name(source)
    table = _open(Path(source), expected) if isinstance(source, str | os.PathLike) else source
    if isinstance(table, Mapping) and _holds_splits(table):
        table, split = _choose_split(table, split, role, name), None
    seen: set[str] = set()
    for number, row in (
        table if isinstance(table, _TextRows | NumberedTable) else enumerate(_records(table, expected), 1)
    ):
        if not isinstance(row, Mapping):
            raise UserError(f"{name}, row {number}: expected an object with named fields, not {row!r:.60}.")
        if all(value is None or (isinstance(value, str) and not value.strip()) for value in row.values()):
            continue
        if split is not None:
            found = next((value for key, value in row.items() if plain_name(key) == SPLIT_COLUMN), None)
            if found is None or not str(found).strip():
                raise UserError(f"{name}, row {number}: there is no `split` column or value to select '{split}' by.")
            seen.add(str(found))
            if not _same_split(str(found), split):
                continue
        yield number, row
    if split is not None and seen and not any(_same_split(found, split) for found in seen):
        raise UserError(f"{name} has no split '{split}'. It has: {', '.join(sorted(seen)[:10])}.")


class _TextRows:
    """The rows of a text file, numbered by line."""

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        self.path, self.expected = path, expected

    def __iter__(self) -> NumberedRows:
        is_json = self.path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as stream:
                yield from self._json_lines(stream) if is_json else self._delimited(stream)
        except UnicodeDecodeError as error:
            raise UserError(f"{self.path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from error

    def _lines(self, stream: IO[str]) -> Iterator[str]:
        for number, line in enumerate(iter(partial(stream.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise UserError(
                    f"{self.path}, row {number}: the line is over {LONGEST_LINE >> 20} MB. Put one row on each line."
                )
            yield line

    def _json_lines(self, stream: IO[str]) -> NumberedRows:
        for number, line in enumerate(self._lines(stream), 1):
            if line.strip():
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise UserError(
                        f"{self.path}, row {number}: invalid JSON ({error}). Each line must be one JSON object."
                    ) from error
                yield number, row

    def _delimited(self, stream: IO[str]) -> NumberedRows:
        csv.field_size_limit(LARGEST_CELL)
        title_lines, delimiter = self._find_header(list(islice(self._lines(stream), MOST_TITLE_LINES + 1)))

        def rows(quoted: bool) -> Any:
            stream.seek(0)
            quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
            lines = islice(self._lines(stream), title_lines, None)
            return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)

        # Programs write tab-separated files both with CSV's quoting and with quotation marks as plain text.
        reader = rows(quoted=delimiter != "\t" or _parses(rows(quoted=True)))
        number = title_lines + 1
        try:
            header: list[str] = next(reader, [])
            names = [plain_name(name) for name in header]
            if repeated := [name for name in self.expected if names.count(name) > 1]:
                raise UserError(f"{self.path} has two columns called `{repeated[0]}`. Rename one.")
            width = max((place + 1 for place, name in enumerate(names) if name), default=0)
            number = title_lines + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[width:]):
                    raise UserError(
                        f"{self.path}, row {number}: more cells than the header's {width}. "
                        f"Put quotation marks around text that contains {delimiter!r}."
                    )
                if cells != header:  # files joined end to end repeat their header
                    yield number, dict.fromkeys(header) | dict(zip(header, cells, strict=False))
                number = title_lines + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.path}, row {number}: {error}. Check its quotation marks.") from error

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """The first line, and the delimiter, that give the most expected column names; failing that, the most cells."""

        def merit(candidate: tuple[int, str]) -> tuple[int, int]:
            cells = [plain_name(cell.strip(' \r\n"')) for cell in lines[candidate[0]].split(candidate[1])]
            known = len(set(cells) & set(self.expected))
            return known, len(cells) if known or candidate[0] == 0 else 0

        candidates = [(place, delimiter) for place in range(len(lines)) for delimiter in DELIMITERS]
        return max(candidates, key=merit, default=(0, ","))


def _parses(reader: Iterable[Any]) -> bool:
    try:
        for _ in reader:
            pass
    except csv.Error:
        return False
    return True


def _open(path: Path, expected: Collection[str]) -> Any:
    suffix = path.suffix.lower()
    if path.is_file() and suffix != ".parquet":
        if suffix in (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".zip", ".tar"):
            raise UserError(f"{path} cannot be read as a table. Save it as CSV UTF-8, TSV, JSON Lines or Parquet.")
        if suffix == ".json":
            try:
                return json.loads(path.read_text(encoding="utf-8-sig"))
            except json.JSONDecodeError as error:
                if error.msg != "Extra data" and error.doc.strip():  # JSON Lines are often named .json
                    raise UserError(f"{path}, row {error.lineno}: invalid JSON ({error.msg}).") from error
            except UnicodeDecodeError:
                pass  # reported when the rows are read
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}: invalid JSON ({error}).") from error
        return _TextRows(path, expected)
    looks_like_file = suffix in (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet")
    if not path.exists() and (looks_like_file or path.is_absolute() or len(path.parts) > 2):
        raise FileNotFoundError(f"{path} does not exist.")

    import datasets

    try:
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(path.as_posix())
    except Exception as error:  # network, Hub and Arrow errors share no base class
        raise UserError(f"{path} could not be opened as a file, a dataset folder or a Hub dataset: {error}") from error


def _holds_splits(table: Mapping[str, Any]) -> bool:
    return bool(table) and all(hasattr(part, "features") for part in table.values())


def _same_split(first: str, second: str) -> bool:
    names = {plain_name(first), plain_name(second)}
    return len(names) == 1 or names <= _VALIDATION_NAMES


def _choose_split(splits: Mapping[str, Any], split: str | None, role: str | None, name: str) -> Any:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    wanted = split or role or ""
    matches = [wanted] if wanted in splits else [key for key in splits if _same_split(key, wanted)]
    if len(matches) != 1:
        raise UserError(f"{name} has the splits {', '.join(splits)}. Name one of them with the split option.")
    return splits[matches[0]]


def _records(table: Any, expected: Collection[str]) -> Iterable[Any]:
    if hasattr(table, "features"):
        return _dataset_records(table)
    if hasattr(table, "to_dict") and hasattr(table, "columns"):  # pandas
        return table.astype(object).where(table.notna(), None).to_dict("records")
    if not isinstance(table, Mapping):
        return table if isinstance(table, Iterable) else [table]
    if all(isinstance(cells, list) for cells in table.values()) and len({len(c) for c in table.values()}) == 1:
        if len(table) > 1:  # a dictionary of columns
            return (dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True))
        return next(iter(table.values()))  # rows under one key, such as "data"
    return [table]


def _dataset_records(dataset: Any) -> Iterator[dict[str, Any]]:
    """Rows with pictures left undecoded, and class labels by name, since numberings differ between datasets."""
    class_names = {}
    for column, feature in (dataset.features or {}).items():
        if names := getattr(getattr(feature, "feature", feature), "names", None):
            class_names[column] = dict(enumerate(names))
    for batch in dataset.with_format("arrow").iter(batch_size=64):
        for row in batch.to_pylist():
            for column, names in class_names.items():
                cell = row[column]
                row[column] = [names[item] for item in cell] if isinstance(cell, list) else names.get(cell)
            yield row
