"""Every kind of table as rows: read from text files, workbooks, JSON, Parquet and objects, and written to files."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import math
import os
import re
import tempfile
import textwrap
import unicodedata
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet
from python_calamine import CalamineError, CalamineWorkbook

from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, json_text

LONGEST_LINE = 64 << 20
_UNPACKERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)
_PHOTO_OR_URL = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|hei[cf]|avif|npz)\s*$|^https?://", re.IGNORECASE)
_ID = re.compile(r"^[\w-]{0,40}\d[\w-]{0,40}$")

Row = Mapping[str, Any]
NumberedRows = Iterator[tuple[int, Row]]
Names = Collection[str]  # plain names of the columns to expect: they tell a header from a title, and columns from rows
Grid = Sequence[Sequence[object]]
Cells = Sequence[tuple[int, list[str]]]  # the filled rows of a list, with their numbers

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 20
FIRST_ROW_HEADERS = ("name", "names", "label", "labels", "class")  # of a list. Further down, these may be items
JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
FILE_ENDINGS = (".csv", ".tsv", ".txt", ".parquet", ".gz", ".bz2", ".xz", ".zip", *JSON_ENDINGS, *WORKBOOKS)
RECORD_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet"}
ROWS_AT_ONCE = 4096


@contextmanager
def unpacked(path: PathLike) -> Iterator[tuple[str, IO[bytes]]]:
    """The ending and the bytes of a file, or of the one that it packs."""
    path = Path(path)
    suffix = path.suffix.lower()
    with path.open("rb") as file, refusals_as_mistakes(f"{path} is cut short or damaged", _DAMAGE):
        if suffix == ".zip":
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.", name)]
            if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
                raise UserError(f"{path} must hold one file, with no password. Unpack it, and name the table.")
            yield Path(names[0]).suffix.lower(), archive.open(names[0])
        elif suffix in _UNPACKERS:
            yield Path(path.stem).suffix.lower(), _UNPACKERS[suffix](file)  # type: ignore[operator]
        else:
            yield suffix, file


def _lines(path: PathLike, encoding: str | None, longest: int = -1) -> Iterator[str]:
    encoding, number = encoding or "UTF-8", 1
    with unpacked(path) as (_, file):
        with refusals_as_mistakes("--encoding", (LookupError,)):
            stream = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
        try:
            for line in iter(partial(stream.readline, longest), ""):
                if len(line) == longest:
                    raise UserError(f"{path}, row {number}: the line is over {longest >> 20} MB. Put one row on each.")
                line.encode()  # raises for an escaped byte here, where its row is known
                yield line.removeprefix("\ufeff")  # on any line, since files get joined end to end
                number += 1
        except UnicodeError as error:
            raise UserError(
                f"{path}, row {number}: this is not {encoding} text. Name the file's encoding with --encoding: "
                f"Excel saves CSV as cp1252 in western languages, and Unicode Text as utf-16."
            ) from error


def text_lines(path: PathLike, encoding: str | None = None, keep_ends: bool = False) -> Iterator[tuple[int, str]]:
    """Every line, blank ones too."""
    lines = _lines(path, encoding, LONGEST_LINE)
    return enumerate((line if keep_ends else line.rstrip("\r\n") for line in lines), 1)


def _parse_json(text: str, path: PathLike, first_row: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        row = first_row + error.lineno - 1
        raise UserError(f"{path}, row {row}: invalid JSON ({error.msg}, at character {error.colno}).") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path}, row {first_row}: a value is nested too deeply, or a number is too long.") from error


def json_lines(path: PathLike, encoding: str | None = None) -> Iterator[tuple[int, Any]]:
    return ((number, _parse_json(line, path, number)) for number, line in text_lines(path, encoding) if line.strip())


def json_document(path: PathLike, encoding: str | None = None) -> Any:
    return _parse_json("".join(_lines(path, encoding)), path, 1)


def delimited_rows(
    path: PathLike, delimiter: str, encoding: str | None = None, skip: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line number and cells, after `skip` lines. Quotation marks that are not CSV's stay as text."""
    csv.field_size_limit(LONGEST_LINE)
    unread = islice(_lines(path, encoding, LONGEST_LINE), skip, None)
    put_back: deque[str] = deque()
    taken: list[str] = []

    def take() -> str:
        if line := put_back.popleft() if put_back else next(unread, ""):
            taken.append(line)
        return line

    number = skip + 1
    while True:
        try:
            cells = next(csv.reader(iter(take, ""), delimiter=delimiter, skipinitialspace=True, strict=True), None)
            if cells is None:
                return
            has_stray_quote = len(taken) > 1 and _are_rows(taken, delimiter, f"{path}, row {number}")
        except csv.Error:
            has_stray_quote = True
        if has_stray_quote:
            if not taken[0].endswith(("\n", "\r")) and taken[0].count('"') % 2 and delimiter != "\t":
                raise UserError(f"{path}, row {number}: the file ends inside quotation marks. It may be cut short.")
            put_back.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = _cells_of_line(taken[0], delimiter)
        yield number, cells or []
        number += len(taken)
        taken.clear()


def _cells_of_line(line: str, delimiter: str) -> list[str]:
    end = re.escape(delimiter)
    cells = re.findall(rf' *"((?:[^"]|"")*+)" *{end}| *([^{end}]*){end}', line.rstrip("\r\n") + delimiter)
    return [quoted.replace('""', '"') or plain for quoted, plain in cells]


def _are_rows(lines: list[str], delimiter: str, where: str) -> bool:
    """Whether the lines between two quotation marks are rows, by having a photo's name where the first has one."""
    first, *others = (_cells_of_line(line, delimiter) for line in lines if line.strip())

    def share(pattern: re.Pattern[str], cells: list[str]) -> bool:
        pairs = zip(first, cells, strict=False)
        return len(cells) >= len(first) > 1 and any(pattern.search(one) and pattern.search(two) for one, two in pairs)

    if all(share(_PHOTO_OR_URL, cells) and len(cells) == len(first) for cells in others):
        return True
    if any(share(pattern, cells) for cells in others for pattern in (_PHOTO_OR_URL, _ID)):
        raise UserError(
            f"{where}: a quotation mark joins {len(lines)} lines that look like rows. Remove it or, if they are one "
            f"text, save the table as JSON Lines or .xlsx."
        )
    return False


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """A column's name without regard to case, spacing or hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_empty(cell: object) -> bool:
    return cell is None or (not cell.strip() if isinstance(cell, str) else isinstance(cell, float) and cell != cell)


def parse_text(cell: object) -> str:
    if not isinstance(cell, str | int | float) or (isinstance(cell, float) and math.isnan(cell)):
        raise UserError("expected text")
    text = unicodedata.normalize("NFC", str(cell).strip())  # macOS splits accents off, and tokenizers mind
    text.encode()  # a lone surrogate from a JSON escape raises here, where the row is known
    return text


@dataclass
class NumberedTable:
    """Part of a stream of rows, each with its number in the whole."""

    table_name: str
    rows: Sequence[tuple[int, Row]]


@dataclass
class Sheet:
    """Rows that can be read again and again, numbered by line in a file and otherwise from 1."""

    rows: Callable[[Names], NumberedRows]
    size: int | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)
    is_json: bool = False  # it has lists of its own, so a string is one item


def is_database(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source, "data.mdb").is_file()


def open_sheets(source: object, expected: Names, encoding: str | None) -> dict[str, Sheet]:
    """A dataset's splits or a workbook's sheets by their names. Any other table is one sheet, named ""."""
    if not isinstance(source, str | os.PathLike):
        return _sheets_in(source, expected)
    path = Path(source)
    if is_database(path):
        raise UserError(f"{path} is a database of the original release. Make a table of it with `uniter import`.")
    if not path.is_file() or path.suffix.lower() == ".parquet":
        return _sheets_in(_load_dataset(path), expected)
    with unpacked(path) as (suffix, _):
        if suffix in (".numbers", ".tar", ".tgz", ".parquet", ".pkl", ".feather", ".arrow"):
            raise UserError(f"{path} cannot be read as a table. Unpack it, or save it as CSV, .xlsx or Parquet.")
    if suffix in WORKBOOKS:
        return _workbook_sheets(path, expected)
    if suffix not in JSON_ENDINGS:
        return {"": Sheet(partial(_delimited_records, path, encoding))}
    if _is_json_lines(path, encoding, suffix):
        return {"": Sheet(lambda _: json_lines(path, encoding), is_json=True)}
    sheets = _sheets_in(json_document(path, encoding), expected)
    return {name: replace(sheet, is_json=True) for name, sheet in sheets.items()}


def _is_json_lines(path: Path, encoding: str | None, suffix: str) -> bool:
    """Either kind of JSON is often saved under the other's ending."""
    if suffix != ".json":
        return not any(line.startswith("[") for _, line in islice(text_lines(path, encoding), 1))
    try:
        return len(list(islice(json_lines(path, encoding), 2))) != 1
    except UserError:
        return False


def _best_header(grid: Grid, expected: Names) -> tuple[int, int, int]:
    """How many expected names and how many cells the likeliest header has, and minus its place."""
    merits = (
        (known := len(set(map(plain_name, cells)).intersection(expected)), len(cells) * (known or not place), -place)
        for place, cells in enumerate(grid[: MOST_TITLE_LINES + 1])
    )
    return max(merits, default=(0, 0, 0))


def _delimited_records(path: Path, encoding: str | None, expected: Names) -> NumberedRows:
    lines = [line[:10_000].replace('"', "") for _, line in islice(text_lines(path, encoding), MOST_TITLE_LINES + 1)]
    merits = {mark: _best_header([line.split(mark) for line in lines], expected) for mark in DELIMITERS}
    delimiter = max(merits, key=merits.__getitem__)
    return _under_header(delimited_rows(path, delimiter, encoding, -merits[delimiter][2]), path, expected)


def _under_header(rows: Iterator[tuple[int, Sequence[Any]]], path: Path, expected: Names) -> NumberedRows:
    header = [str(name) for name in next(rows, (0, []))[1]]
    names = list(map(plain_name, header))
    if repeated := [name for name in expected if names.count(name) > 1]:
        raise UserError(f"{path} has two columns called `{repeated[0]}`. Rename one.")
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for number, cells in rows:
        if not all(map(is_empty, cells[width:])):
            raise UserError(
                f"{path}, row {number}: more cells than the header's {width}. "
                f"Name every column, and put quotation marks around text that contains the separator."
            )
        if cells != header:  # files joined end to end repeat their header
            yield number, dict.fromkeys(header) | dict(zip(header, cells, strict=False))


def read_workbook(path: PathLike) -> dict[str, Grid]:
    def as_typed(cell: object) -> object:
        if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
            return str(cell)
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    with unpacked(path) as (_, file), refusals_as_mistakes(f"{path} is not a readable workbook", (CalamineError,)):
        book = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    return {name: [list(map(as_typed, cells)) for cells in grid] for name, grid in grids.items() if grid}


def _workbook_sheets(path: Path, expected: Names) -> dict[str, Sheet]:
    """Sheets without any expected column, such as notes, do not count."""

    def records(grid: Grid, expected: Names) -> NumberedRows:
        return _under_header(islice(enumerate(grid, 1), -_best_header(grid, expected)[2], None), path, expected)

    grids = read_workbook(path)
    tables = {name: grid for name, grid in grids.items() if _best_header(grid, expected)[0]}
    if len(tables) < 2:
        tables = {"": next(iter((tables or grids).values()), [])}
    return {name: Sheet(partial(records, grid)) for name, grid in tables.items()}


def _load_dataset(path: Path) -> object:
    if not path.exists() and (path.suffix.lower() in FILE_ENDINGS or path.is_absolute() or len(path.parts) > 2):
        raise FileNotFoundError(f"{path} does not exist.")

    import datasets

    # Network, Hub and Arrow errors share no base class.
    with refusals_as_mistakes(f"{path} could not be opened as a file, a dataset folder or a Hub dataset", (Exception,)):
        if path.is_file():
            return datasets.Dataset.from_parquet(str(path))
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(path.as_posix())


def _sheets_in(table: Any, expected: Names) -> dict[str, Sheet]:
    parts = (isinstance(table, Mapping) and _parts_of(table, expected)) or {"": table}
    return {name: _sheet(part, expected) for name, part in parts.items()}


def _parts_of(table: Row, expected: Names) -> Row:
    """Whole tables under names: a dataset's splits, or lists of rows such as `data` beside `schema`."""
    if all(hasattr(part, "features") for part in table.values()):
        return table
    if len(table) > 1 and any(plain_name(name) in expected for name in table):
        return {}
    lists = {name: part for name, part in table.items() if isinstance(part, list) and part}
    parts = {name: rows for name, rows in lists.items() if isinstance(rows[0], Mapping)}
    return {"": parts.popitem()[1]} if len(parts) == 1 else parts


def _sheet(table: Any, expected: Names) -> Sheet:
    if isinstance(table, NumberedTable):
        return Sheet(lambda _: iter(table.rows))
    if hasattr(table, "features"):
        features = {column: getattr(kind, "feature", kind) for column, kind in (table.features or {}).items()}
        names = {column: list(kind.names) for column, kind in features.items() if getattr(kind, "names", None)}
        return Sheet(lambda _: enumerate(_dataset_records(table, names), 1), getattr(table, "num_rows", None), names)
    if hasattr(table, "to_dict") and hasattr(table, "columns"):  # pandas
        table = table.astype(object).where(table.notna(), None).to_dict("records")
    elif isinstance(table, Mapping):
        table = _mapping_records(table, expected)
    elif isinstance(table, Iterator | str) or not isinstance(table, Iterable):
        table = list(table) if isinstance(table, Iterator) else [table]
    return Sheet(lambda _: enumerate(table, 1))


def _mapping_records(table: Row, expected: Names) -> Sequence[object]:
    """The ways in which pandas writes JSON, a dictionary of columns, or one row."""
    columns = list(table.values())
    if all(isinstance(table.get(name), list) for name in ("columns", "data")):
        names = list(map(str, table["columns"]))
        return [dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in table["data"]]
    if all(isinstance(cells, Mapping) for cells in columns):
        indices = list(dict.fromkeys(index for cells in columns for index in cells))
        if any(plain_name(name) in expected for name in table) or all(str(index).isdigit() for index in indices):
            return [{name: cells.get(index) for name, cells in table.items()} for index in indices]
        return columns
    if all(isinstance(cells, list) and len(cells) == len(columns[0]) for cells in columns):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [table]


def _dataset_records(dataset: Any, class_names: Mapping[str, list[str]]) -> Iterator[Row]:
    """Rows with pictures left undecoded, and class labels by name, since numberings differ between datasets."""
    numbered = {column: dict(enumerate(names)) for column, names in class_names.items()}
    for batch in dataset.with_format("arrow").iter(batch_size=64):
        for row in batch.to_pylist():
            for column, names in numbered.items():
                cell = row[column]
                row[column] = list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell)
            yield row


def read_list(path: PathLike, headers: Sequence[str], encoding: str | None = None, of_names: bool = True) -> list[str]:
    """The cells under the first of `headers` that the file has, or else those of its only column.

    Only JSON can hold an empty item. Unless the list is `of_names`, plain text has no header,
    a spreadsheet needs one, and every sheet counts.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with unpacked(path) as (suffix, _):
        if suffix in (".yaml", ".yml", ".xml", ".py"):
            raise UserError(f"{path} cannot be read as a list. Save it as JSON, CSV, or text with one on each line.")
    column_of = partial(_column, path, encoding, 1 if of_names else None)
    if suffix in (*JSON_ENDINGS, ".parquet"):
        return column_of([*headers, *FIRST_ROW_HEADERS])
    is_grid = suffix in (".csv", ".tsv", *WORKBOOKS)
    sheets = list(read_workbook(path).values()) if suffix in WORKBOOKS else []
    lines = enumerate(next(iter(sheets), []), 1) if suffix in WORKBOOKS else _listed_lines(path, suffix, encoding)
    rows = [(number, [parse_text(str(cell)) for cell in row]) for number, row in lines if not all(map(is_empty, row))]
    if not (is_grid or of_names):
        return _only(rows, path, headers[0])
    if found := _list_header(rows, headers, path, is_grid):
        place, header, is_alone = found
        return _only(rows[place + 1 :], path, header) if is_alone and not sheets else column_of([header])
    if any(_best_header(grid, headers)[0] for grid in sheets):  # the first may hold notes
        return column_of(headers)
    if len(sheets) > 1:
        raise UserError(f"{path} has several sheets. Give the column to take the header `{headers[0]}`.")
    if is_grid and rows and (not of_names or _may_be_title(rows)):
        raise UserError(
            f"{path}, row {rows[0][0]}: '{rows[0][1][0]:.80}' could be a title, or an item. Give the column to take "
            f"the header `{headers[0]}`."
        )
    if rows and len(rows[0][1]) == 2 and not rows[0][1][0]:  # as pandas saves a column
        rows = [(number, row[1:]) for number, row in rows[1:]]
    for mark in "\t;" if is_grid else "\t":
        if len(rows) > 1 and all(mark in row[0] for _, row in rows):
            rows = [(number, row[0].split(mark)) for number, row in rows]
    return _only(rows, path, headers[0])


def _listed_lines(path: PathLike, suffix: str, encoding: str | None) -> Iterable[tuple[int, Sequence[object]]]:
    """The cells of a text file that may have no header. Each line of plain text is one."""
    if suffix not in (".csv", ".tsv"):
        return ((number, [line]) for number, line in text_lines(path, encoding))
    lines = [line for _, line in text_lines(path, encoding) if line.strip()] or [""]
    # Where Excel separates by semicolons, it leaves the comma of "red, white" unquoted.
    has_commas = suffix == ".csv" and ("," in lines[0] or any(re.search(",(?! )", line) for line in lines))
    return delimited_rows(path, "," if has_commas else "\t", encoding, skip=int(lines[0].lower().startswith("sep=")))


def _list_header(rows: Cells, headers: Sequence[str], path: PathLike, is_grid: bool) -> tuple[int, str, bool] | None:
    """Its place, its name, and whether it is alone in its row. Below other rows it may be an item, as "label" is."""
    for place, (number, row) in enumerate(rows[: MOST_TITLE_LINES + 1]):
        names = [plain_name(name.strip(' "')) for cell in row for name in re.split(f"[{DELIMITERS}]", cell)]
        if header := next((name for name in (*headers, *FIRST_ROW_HEADERS * (not place)) if name in names), None):
            is_alone = not any(names[1:])
            signs_of_title = (number > rows[place - 1][0] + 1, all(" " in "".join(above) for _, above in rows[:place]))
            if not place or ((any(signs_of_title) or not is_alone) if is_grid else all(signs_of_title)):
                return place, header, is_alone
            if is_grid:
                raise UserError(
                    f"{path}, row {number}: `{header}` could be the header, or an item. Put the header in the first "
                    f"row, or save the items alone as .txt."
                )
    return None


def _may_be_title(rows: Cells) -> bool:
    """A comment, the header of a column of numbers, or a few words above an empty row."""
    first = rows[0][1][0]
    is_set_off = len(rows) > 1 and " " in first and rows[1][0] > rows[0][0] + 1
    return is_set_off or first.startswith(("# ", "```")) or plain_name(first) in ("id", "index")


def _only(rows: Cells, path: PathLike, header: str) -> list[str]:
    if wide := next((row for _, row in rows if any(row[1:])), None):
        raise UserError(f"{path} has several columns, as in {wide!r:.80}. Give the one to take the header `{header}`.")
    return [row[0] for _, row in rows]


def _column(path: PathLike, encoding: str | None, most_sheets: int | None, headers: Sequence[str]) -> list[str]:
    """In JSON, a row may be the item itself, and the only row a numbering of the items."""
    sheets = islice(open_sheets(path, headers, encoding).values(), most_sheets)
    rows: list[tuple[int, Any]] = [row for sheet in sheets for row in sheet.rows(headers)]
    tables = [(n, {plain_name(c): cell for c, cell in row.items()}) for n, row in rows if isinstance(row, Mapping)]
    names = {name for _, row in tables for name in row}
    header = next((name for name in headers if name in names), None)
    if not tables:
        cells = rows
    elif bare := [number for number, row in rows if not isinstance(row, Mapping)]:
        raise UserError(f'{path}, row {bare[0]} has no columns. Write it as {{"{header or headers[0]}": …}}.')
    elif len(rows) == 1 and (items := in_index_order(rows[0][1])) and not (header and len(items) == 1):
        cells = list(enumerate(items, 1))
    elif header or len(names) == 1:
        under = ((n, row.get(header or min(names))) for n, row in tables)
        items_of = ((n, cell if isinstance(cell, list) else [cell]) for n, cell in under)
        cells = [(n, item) for n, its in items_of for item in its if not is_empty(item)]
    else:
        raise UserError(
            f"{path} has no column `{headers[0]}`, and maps no names to the indices from 0, each once. Add that "
            f"header, or save one on each line as .txt."
        )
    for number, cell in cells:
        if type(cell) not in (str, int, float, bool):
            raise UserError(f"{path}, row {number}: expected text, not {cell!r:.60}.")
    return [parse_text(cell) for _, cell in cells]


def in_index_order(numbered: Mapping[Any, object]) -> list[object] | None:
    """The names of a map from name to index or from index to name, if that has each index from 0 once."""
    indices = list(map(str, range(len(numbered))))
    by_value = {str(value): key for key, value in numbered.items()}
    by_key = {str(key): value for key, value in numbered.items()}
    return next(([names[i] for i in indices] for names in (by_value, by_key) if names.keys() == set(indices)), None)


def write_records(records: Iterable[Row], path: Path) -> None:
    """The file's ending picks the format; JSON is the default."""
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        _write_text((json.dumps(record, ensure_ascii=False) + "\n" for record in records), path)
    elif suffix in (".csv", ".tsv", ".parquet"):
        # The header and the types are known only after the last row, so the rows wait on disk.
        with tempfile.TemporaryFile("w+", encoding="utf-8", dir=path.parent) as spool:
            header: dict[str, None] = {}
            for row in records if suffix == ".parquet" else map(_flattened, records):
                header |= dict.fromkeys(row)
                spool.write(json.dumps(row) + "\n")
            spool.seek(0)
            if suffix == ".parquet":
                _write_parquet(header, spool, path)
            else:
                write_csv(chain([header], (map(row.get, header) for row in map(json.loads, spool))), path)
    else:
        items = (textwrap.indent(json_text(record).rstrip(), "  ") for record in records)
        _write_text(chain("[", (f"{',' * bool(n)}\n{item}" for n, item in enumerate(items)), ["\n]\n"]), path)


def write_document(content: object, path: Path) -> None:
    path.write_text(json_text(content), "utf-8", newline="")


def write_csv(rows: Iterable[Iterable[object]], path: Path) -> None:
    """The writer quotes only the line breaks of its own ending, so it is given both, and the file gets `\\n`."""
    writer = csv.writer(SimpleNamespace(write=str), delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
    _write_text((writer.writerow(map(_inert, row)).removesuffix("\r\n") + "\n" for row in rows), path)


def _write_text(pieces: Iterable[str], path: Path) -> None:
    """A photo's path need not be UTF-8. JSON reads such an escape back as it was."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        stream.writelines(pieces)


def _write_parquet(header: Collection[str], spool: IO[str], path: Path) -> None:
    """A column whose cells have no type in common is written as text."""

    def batches() -> Iterator[dict[str, list[object]]]:
        spool.seek(0)
        while rows := list(map(json.loads, islice(spool, ROWS_AT_ONCE))):
            yield {name: [row.get(name) for row in rows] for name in header}

    types = dict.fromkeys(header, pa.null())
    for batch in batches():
        types = {name: kind and _common_type(kind, batch[name]) for name, kind in types.items()}
    schema = pa.schema({name: kind or pa.string() for name, kind in types.items()})
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in batches():
            texts = {name: list(map(_as_text, batch[name])) for name in header if types[name] is None}
            writer.write_table(pa.table(batch | texts, schema))


def _common_type(earlier: pa.DataType, cells: list[object]) -> pa.DataType | None:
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


def as_number(identifier: object) -> object:
    """Evaluation servers want numeric ids, which a CSV file or a database holds as text."""
    text = str(identifier)
    return int(text) if text.isascii() and text.isdigit() and str(int(text)) == text else identifier
