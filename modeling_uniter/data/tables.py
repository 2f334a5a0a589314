"""Users' tables: their columns and how a cell becomes a value, their splits, and the rows that results carry."""

import ast
import copy
import hashlib
import io
import json
import logging
import math
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import pyarrow as pa
from PIL import Image
from tqdm.auto import tqdm

from ..processing.photo import decoded_text, held_bytes, load_photo
from ..runtime.errors import UserError
from ..runtime.files import PathLike, content_digest, digest
from .photos import image_key
from .shards import cached, collect
from .table_files import (
    Names,
    NumberedRows,
    NumberedTable,
    Row,
    Sheet,
    is_database,
    is_empty,
    open_sheets,
    parse_text,
    plain_name,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")
Role = Literal["train", "validation", "evaluation", "test", "held out"]
Record = dict[str, Any]

EMBEDDED_PREFIX = "embedded/"
LIST_SEPARATORS = "|;,"
LONGEST_SPELT_LIST = 1 << 20  # Python's parser takes a hundred times the text's size in memory
_NUMPY_SCALAR = re.compile(r"""\b(?:np|numpy)\.\w+\(('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[-+.\w]++)\)""")
_VALUE_AND_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\d.\])])(\s++(?=['"\d\[(-]))?|\xa0""")
_TEXT_NAMES = ("caption", "title", "sentence", "question", "description", "tweet", "review", "comment")

SPLIT, ALL = "split", "all"
_SPELLINGS = {"training": "train", "testing": "test"} | dict.fromkeys(("valid", "val", "dev"), "validation")
_FLAGS = {"train": "--train-split", "validation": "--validation-split"}
_COUNTS = pa.schema({SPLIT: pa.string(), "rows": pa.int64()})

ROWS_PER_BATCH = 50_000
CACHED_FROM_BYTES = 16 << 20
HEADER_ROWS = 100  # rows of JSON may each have other fields
DEEPEST_CELL = 50

PREFIX = "table_"  # of a table's column in a record that has a field of its name
GIVEN_BY_HAND = ("id", "image", "images", "text", "choices", "rationales")
REPEATED = ("id", "image", "text")


@dataclass(frozen=True)
class Column:
    """One column that a task reads from a table.

    Args:
        name: Its name in the table, unless the user maps another to it.
        type: The Arrow type of what `parse` returns.
        parse: Gets a non-empty cell, and raises a `ValueError` that says what the cell should hold.
        required: Every row needs it.
        target: Training and evaluation need it, and prediction does not.
        stand_in: Another column that does as well.
        one_example_each: A list in the cell makes several examples.
        separable: A cell such as `a|b` reaches `parse` as a list.
        aliases: For `id` and an optional `text`, the names to look under in a table that has no such column.
    """

    name: str
    type: pa.DataType
    parse: Callable[[Any], object]
    required: bool = False
    target: bool = False
    stand_in: str | None = None
    one_example_each: bool = False
    separable: bool = False
    aliases: tuple[str, ...] = ()

    def described(self) -> str:
        """The same in every process."""
        return f"{replace(self, parse=str)} {self.parse.__module__}.{getattr(self.parse, '__qualname__', '')}"


def _as_python(text: str) -> str:
    """NumPy writes `[np.str_('red')]`, and `['red' 'blue']`, which Python would read as one text."""
    if len(text) > LONGEST_SPELT_LIST:
        return ""
    text = _NUMPY_SCALAR.sub(r"\1", text)
    return _VALUE_AND_GAP.sub(lambda found: (found[1] or " ") + ("," if found[2] else ""), text)


def as_list(cell: object) -> list[Any] | None:
    """The cell's items if it is a list, or text that spells one as JSON, Python or NumPy does."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "(") and cell.rstrip()[-1:] in ("]", ")"):
        for tidy, read in ((str, json.loads), (_as_python, json.loads), (_as_python, ast.literal_eval)):
            try:
                cell = read(tidy(cell.strip()))
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return list(cell) if isinstance(cell, list | tuple) else None


def separated(text: str, separators: str = LIST_SEPARATORS) -> list[str]:
    return [part.strip() for part in re.split(f"[{separators}]", text) if part.strip()]


def listed(cell: object, separator: str | None) -> object:
    """The list that a cell's text stands for, or else the cell. Unless told, `|` and `;` separate, and `,` might."""
    if not isinstance(cell, str) or separator == "none" or as_list(cell) is not None:
        return cell
    if separator is None and re.search(r"(?<!\d),|,(?!\d{3}\b)", cell) and not re.search("[|;]", cell):
        raise UserError(
            f"it could be one item, or the list {separated(cell)!r:.80}. Choose with --list-separator none or "
            f"--list-separator ','"
        )
    separator = separator or ("|" if "|" in cell else ";")
    return (separated(cell.strip("[]"), separator) or cell) if separator in cell else cell


def list_of(parse: Callable[[object], T]) -> Callable[[object], list[T]]:
    """The parser of a column whose cells are lists.

    Args:
        parse: Parses one item.
    """

    def parse_list(cell: object) -> list[T]:
        if (items := as_list(cell)) is None:
            raise UserError('expected a list, such as ["first", "second"]')
        return [parse(item) for item in items]

    return parse_list


def parse_texts(cell: object) -> list[str] | None:
    """One sentence, or a list of them."""
    return [text for item in as_list(cell) or [cell] if (text := parse_text(item)) not in ("", "[]")] or None


def parse_number(cell: Any) -> float:
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        raise UserError("expected a number, with a point for decimals") from None
    if not math.isfinite(number):
        raise UserError("expected a finite number")
    return number


def parse_count(cell: object) -> int:
    number = parse_number(cell)
    if not number.is_integer() or not 0 <= number < 2**31:
        raise UserError("expected a whole number from 0 up")
    return int(number)


def parse_id(cell: object) -> str:
    """Kept as JSON, so that a number comes back a number and `007` stays text."""
    if isinstance(cell, float) and cell.is_integer():  # pandas writes a column with a gap so
        cell = int(cell)
    return json.dumps(cell if isinstance(cell, int) else parse_text(cell))


def parse_box(cell: object) -> list[float]:
    items = as_list(cell) or (re.split(r"[\s,;]+", cell.strip("[]() \t")) if isinstance(cell, str) else [])
    if len(items) != 4:
        raise UserError("expected four numbers: x1, y1, x2, y2 in pixels")
    x1, y1, x2, y2 = box = [parse_number(item) for item in items]
    if x2 < x1 or y2 < y1:
        raise UserError("the box ends before it starts; give x1, y1, x2, y2, not a width and height")
    return box


def embedded_picture(cell: object) -> bytes | None:
    """The encoded picture, if the cell holds one rather than naming one."""
    if isinstance(cell, Mapping) and (cell.get("bytes") or cell.get("path")):
        if not isinstance(content := cell.get("bytes") or Path(str(cell["path"])).read_bytes(), bytes):
            raise UserError("expected a photo's path, or a picture as the `datasets` library stores it")
        return content
    if isinstance(cell, Image.Image):
        buffer = io.BytesIO()
        load_photo(cell).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
    return held_bytes(cell)


def is_embedded(key: str) -> bool:
    return key.startswith(EMBEDDED_PREFIX) and "." not in key


def parse_image(cell: object) -> str:
    if (picture := embedded_picture(cell)) is not None:
        return EMBEDDED_PREFIX + hashlib.sha256(picture).hexdigest()[:24]
    return image_key(parse_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))


ID = Column("id", pa.string(), parse_id, aliases=("question_id",))
IMAGE = Column("image", pa.string(), parse_image, required=True)
EXTRA_IMAGE = Column("extra_image", pa.string(), parse_image)
TEXT = Column("text", pa.string(), parse_text, required=True, stand_in="input_ids", aliases=_TEXT_NAMES)
INPUT_IDS = Column("input_ids", pa.list_(pa.int32()), list_of(parse_count))
TOKENIZER = Column("tokenizer", pa.string(), parse_text)
FOIL = Column("foil", pa.list_(pa.string()), parse_texts)
BOX = Column("box", pa.list_(pa.float64()), parse_box, target=True)


def plain_label(label: str) -> str:
    """A label without regard to case or spacing; `2.0` is `2`."""
    label = unicodedata.normalize("NFC", " ".join(label.split())).casefold()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def merge_spellings(labels: Iterable[str]) -> Counter[str]:
    """How often each label occurs, under the most frequent of its spellings."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(labels).items():
        spellings[plain_label(label)][label] = count
    return Counter({counts.most_common(1)[0][0]: counts.total() for counts in spellings.values()})


def label_indices(id2label: Mapping[int, str]) -> dict[str, int]:
    """Plain labels to their indices."""
    return {plain_label(name): index for index, name in sorted(id2label.items(), reverse=True)}


def split_name(cell: object) -> str:
    return _SPELLINGS.get(name := plain_name(unicodedata.normalize("NFKC", str(cell)).strip(" .'\"")), name)


def is_held_out(split: str) -> bool:
    return split_name(split).startswith(("validation", "test"))


@dataclass
class Table:
    """Where a table is and how to read it.

    Args:
        split: The splits to read, between commas, or "all".
        columns: Our column names to the table's. An empty name says that the table has no such column, and `text` may
            be several, as "title+description".
        role: What the rows are for, which decides the splits when none is named. Without one, a `split` column
            selects nothing.
    """

    source: object
    split: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    role: Role | None = None
    encoding: str | None = None
    list_separator: str | None = None

    def __post_init__(self) -> None:
        if self.list_separator not in (None, "none", *LIST_SEPARATORS):
            raise UserError(f"--list-separator is {' or '.join(LIST_SEPARATORS)} or none, not {self.list_separator!r}.")

    @property
    def name(self) -> str:
        is_path = isinstance(self.source, str | os.PathLike)
        return str(self.source) if is_path else getattr(self.source, "table_name", "the table")

    def changed(self, **fields: object) -> Self:
        """Another view of the same source, which is not opened or counted again."""
        vars(table := copy.copy(self)).update(fields)
        return table

    def whole(self) -> Self:
        """The same, but a `split` column selects only where a split is named."""
        is_single = is_database(self.source) or len(self._sheets) == 1
        return self.changed(split=ALL) if self.split is None and is_single else self

    @cached_property
    def header(self) -> list[str]:
        first_rows = (islice(self._rows_of(sheet, ()), HEADER_ROWS) for sheet in self._sheets.values())
        return list(dict.fromkeys(str(name) for _, row in chain(*first_rows) for name in row))

    def has(self, name: str) -> bool:
        """Of several names such as "a+b", whether it has each."""
        header, parts = set(map(plain_name, self.header)), _parts(name)
        return bool(name) and (plain_name(name) in header or (bool(parts) and header.issuperset(parts)))

    def aliases_of(self, column: Column) -> list[str]:
        """The table's columns that may stand for ours, if it has none of that name and none is mapped to it."""
        if column.name in self.columns or self.has(column.name):
            return []
        unused = set(column.aliases).difference(map(plain_name, self.columns.values()))
        return [name for name in self.header if plain_name(name) in unused]

    def mapped(self, columns: Mapping[str, str]) -> Self:
        """The same with those of these mappings that it has the columns for. Its own beat them."""
        usable = {ours: theirs for ours, theirs in columns.items() if not theirs or self.has(theirs)}
        return self.changed(columns=usable | dict(self.columns))

    @cached_property
    def splits(self) -> dict[str, int | None]:
        """The rows of each split, where they are known. It is empty for a table without splits."""
        if is_database(self.source):
            return {}
        if len(self._sheets) > 1 or not self.has(self._split_column):
            return {name: sheet.size for name, sheet in self._sheets.items() if name}

        def count() -> Iterator[pa.RecordBatch]:
            (sheet,) = self._sheets.values()
            counts = Counter(self._split_of(row) for _, row in self._rows_of(sheet, ()))
            yield pa.record_batch([list(counts), list(counts.values())], _COUNTS)

        counts = self._stored(count, _COUNTS, self._split_column).to_pydict()
        return {name: rows for name, rows in zip(*counts.values(), strict=True) if name}

    def offers(self, split: str) -> bool:
        """Whether it has this split, and none was named."""
        return self.split is None and bool(self._splits_called(split))

    def chosen_splits(self) -> list[str]:
        """Those named, or else the role's. Training never takes an evaluation split unasked."""
        if (named := (self if self.role else self.whole()).split) is not None:
            return self._splits_named(named)
        if self.role == "held out" or not self.splits:
            return [split for split in self.splits if split_name(split) != "train"] or list(self.splits)
        for name in ("validation", "test") if self.role == "evaluation" else filter(None, [self.role]):
            if chosen := self._splits_called(name):
                return chosen
        first, *others = self.splits
        if others or (self.role == "train" and is_held_out(first)):
            flag = _FLAGS.get(self.role or "", "--split")
            raise UserError(
                f"{self.name} has the splits {', '.join(self.splits):.200}. Name those to use with {flag}, "
                f"or give {flag} {ALL}."
            )
        return [first]

    def _splits_named(self, names: str) -> list[str]:
        if (chosen := self._splits_called(names)) or plain_name(names) == ALL:
            return chosen or list(self.splits)
        if not self.splits:
            raise UserError(f"{self.name} has no `split` column to select '{names}' by.")
        found = {name.strip(): self._splits_called(name) for name in names.split(",")}
        missing = [name for name in found if not found[name]]
        if missing and (len(self.splits) > 1 or len(missing) == len(found)):
            raise UserError(f"{self.name} has no split '{missing[0]}'. It has: {', '.join(self.splits):.200}.")
        return [split for split in self.splits if any(split in named for named in found.values())]

    def _splits_called(self, name: str) -> list[str]:
        return [name] if name in self.splits else [own for own in self.splits if split_name(own) == split_name(name)]

    def log_splits(self) -> None:
        counted = {name: f"{name} ({rows:,} rows)" if rows else name for name, rows in self.splits.items()}
        if used := [counted.pop(name) for name in self.chosen_splits()]:
            purpose = {"train": "training on", "validation": "validating on"}.get(self.role or "", "using")
            left = ", ".join(counted.values()) or "none"
            logger.info("%s: %s %.300s; leaving out %.300s.", self.name, purpose, ", ".join(used), left)

    def rows(self, expected: Names = ()) -> NumberedRows:
        """The rows of the chosen splits as they are written, each with its number."""
        for number, row in self._chosen_rows(expected):
            if _is_nested(row, DEEPEST_CELL):
                raise UserError(f"{self.name}, row {number}: a cell is nested over {DEEPEST_CELL} deep. Flatten it.")
            yield number, row

    def their_names(self, names: Iterable[str]) -> dict[str, str]:
        """The plain name that each of our columns has in the table, to ours. A mapping beats a namesake."""
        namesakes = {plain_name(name): name for name in names if name not in self.columns}
        parts = dict.fromkeys(_parts(self.columns.get(TEXT.name, "")), TEXT.name)
        return parts | namesakes | {plain_name(theirs): ours for ours, theirs in self.columns.items() if theirs}

    def read(self, columns: Sequence[Column]) -> pa.Table:
        """The parsed columns, with `has_targets`, and each row's `source` and `row` number for later messages."""
        self._require_columns(columns)
        self.log_splits()
        schema = pa.schema({c.name: c.type for c in columns} | {"row": pa.int64(), "has_targets": pa.bool_()})

        def batches() -> Iterator[pa.RecordBatch]:
            rows = (parsed for number, cells in self._cells(columns) for parsed in self._parse(number, cells, columns))
            rows = iter(tqdm(rows, f"Reading {self.name}", unit=" rows", delay=5, mininterval=1, leave=False))
            while batch := list(islice(rows, ROWS_PER_BATCH)):
                yield pa.RecordBatch.from_pylist(batch, schema)

        reading = {"columns": dict(self.columns), "list_separator": self.list_separator, "is_json": self._is_json}
        table = self._stored(batches, schema, self.split, self.role, reading, [c.described() for c in columns])
        if not len(table):
            raise UserError(f"{self.name} has no rows of data in the split {', '.join(self.chosen_splits())}.")
        sizes = [len(chunk) for chunk in table["row"].chunks]
        source = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), max(sizes)), [self.name])
        table = table.append_column("source", pa.chunked_array([source[:size] for size in sizes]))
        ours = self.their_names(column.name for column in columns)
        named = {plain_name(c): names for sheet in self._sheets.values() for c, names in sheet.class_names.items()}
        class_names = {ours[column]: names for column, names in named.items() if column in ours}
        return table.replace_schema_metadata({"reading": json.dumps({**reading, "class_names": class_names})})

    def pictures(self, columns: Sequence[Column]) -> Iterator[tuple[str, bytes]]:
        """The pictures that the table itself holds, with their keys. A second pass, so that none stays in memory."""
        for _, cells in self._cells(columns):
            for cell in [cells.get("image"), *(as_list(cells.get("images")) or [])]:
                if (picture := embedded_picture(cell)) is not None:
                    yield parse_image(picture), picture

    @property
    def _split_column(self) -> str:
        return plain_name(self.columns.get(SPLIT, SPLIT))

    @property
    def _usual_names(self) -> set[str]:
        return set(self.their_names(["image", "images", "text", SPLIT]))

    @cached_property
    def _sheets(self) -> dict[str, Sheet]:
        return open_sheets(self.source, self._usual_names, self.encoding)

    @cached_property
    def _is_json(self) -> bool:
        return any(sheet.is_json for sheet in self._sheets.values())

    @cached_property
    def _large_content(self) -> str | None:
        """What identifies a table that is too large to parse at every start."""
        if not isinstance(self.source, str | os.PathLike) or not (path := Path(self.source)).exists():
            return None
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        return digest(content_digest(path), path.suffixes, self.encoding) if size >= CACHED_FROM_BYTES else None

    def _stored(self, batches: Callable[[], Iterator[pa.RecordBatch]], schema: pa.Schema, *how: object) -> pa.Table:
        if self._large_content:
            return cached(digest(self._large_content, *how), batches, schema)
        return collect(batches(), schema)

    def _rows_of(self, sheet: Sheet, expected: Names) -> NumberedRows:
        for number, row in sheet.rows(self._usual_names.union(expected)):
            if not isinstance(row, Mapping):
                raise UserError(f"{self.name}, row {number}: expected an object with named fields, not {row!r:.60}.")
            if not all(map(is_empty, row.values())):
                yield number, row

    def _split_of(self, row: Row) -> str:
        column = self._split_column
        cell = next((cell for name, cell in row.items() if plain_name(name) == column), None) if column else None
        return "" if is_empty(cell) else split_name(cell)

    def _chosen_rows(self, expected: Names) -> NumberedRows:
        """Several sheets are chosen by their names, and the rows of a single one by their `split` column."""
        chosen, sheets = self.chosen_splits(), self._sheets
        by_column = len(sheets) == 1 and (not self.splits or self.has(self._split_column))
        takes_all = (plain_name(self.split) == ALL and ALL not in chosen) if self.split else not self.role
        for name in chosen if len(sheets) > 1 else sheets:
            for number, row in self._rows_of(sheets[name], expected):
                split = "" if takes_all else self._split_of(row)
                if by_column and not takes_all and bool(split) != bool(chosen):
                    raise UserError(
                        f"{self.name}, row {number}: some rows have a `split` and others none. Give every row one, "
                        f"or ask for the split '{ALL}'."
                    )
                if not by_column and self.role == "train" and is_held_out(split) and not is_held_out(name):
                    raise UserError(
                        f"{self.name}, row {number} of {name}: its `split` is {split}, which is not for training. "
                        f"Remove such rows, or ignore that column with --column split=."
                    )
                if not (by_column and split) or split in chosen:
                    yield number, row

    def _cells(self, columns: Sequence[Column]) -> Iterator[tuple[int, dict[str, object]]]:
        ours = self.their_names(column.name for column in columns)
        for number, row in self._chosen_rows(ours):
            cells = ((ours.get(plain_name(name)), cell) for name, cell in row.items())
            given = {name: cell for name, cell in cells if name and not is_empty(cell)}
            text = joined_text(row, TEXT.name, self.columns.get(TEXT.name, ""))
            yield number, given | {TEXT.name: text} if text else given

    def _require_columns(self, columns: Sequence[Column]) -> None:
        names = [column.name for column in columns]
        if unknown := sorted(set(self.columns) - {*names, SPLIT}):
            raise UserError(f"There is no column `{unknown[0]}` to map. The columns are: {', '.join(names)}.")
        if not self.header:
            raise UserError(f"{self.name} is empty: it has no rows of data.")
        present = {ours for theirs, ours in self.their_names(names).items() if self.has(theirs)}
        needed = [column.name for column in columns if column.required and column.stand_in not in present]
        for name in (*filter(self.columns.get, self.columns), *needed):
            if name not in present or not self.has(self.columns.get(name, name)):
                raise UserError(
                    f"{self.name} has no column `{self.columns.get(name) or name}`. Its columns are: "
                    f"{', '.join(self.header):.300}. Map one of them with --column {name}=NAME."
                )

    def _parse(self, number: int, cells: Row, columns: Sequence[Column]) -> list[Row]:
        row: dict[str, object] = {"row": number}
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
                    row[column.name] = self._parse_list(cell, column) if column.separable else column.parse(cell)
                else:
                    several = [{column.name: column.parse(item)} for item in items]
            except (ValueError, OSError) as error:
                raise UserError(f"{self.name}, row {number}: `{column.name}` is {cell!r:.80}: {error}.") from error
        row["has_targets"] = all(row.get(c.name) is not None or c.stand_in in row for c in columns if c.target)
        return [row] if several is None else [row | item for item in several]

    def _parse_list(self, cell: object, column: Column) -> object:
        if self._is_json and self.list_separator is None:
            with suppress(UserError):  # where one item will not do, as for choices
                return column.parse(cell)
        return column.parse(listed(cell, self.list_separator))


TableSource = PathLike | Table | NumberedTable | Iterable[object]  # one table, or a list of them


def as_tables(
    data: TableSource,
    split: str | None,
    columns: Mapping[str, str] | None,
    role: Role | None,
    encoding: str | None = None,
    list_separator: str | None = None,
) -> list[Table]:
    sources = data if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping) else [data]
    named = {
        ours: "+".join(theirs) if isinstance(theirs, list | tuple) else theirs
        for ours, theirs in (columns or {}).items()
    }
    reading = (None if split is None else str(split), named, role, encoding, list_separator)
    return [source if isinstance(source, Table) else Table(source, *reading) for source in sources]


def joined_text(row: Row, ours: str, theirs: str) -> str | None:
    """The sentences of several columns, such as "title+description", unless one column has that very name."""
    if ours != TEXT.name or not (parts := _parts(theirs)):
        return None
    cells = {plain_name(name): cell for name, cell in row.items()}
    wanted = [plain_name(theirs)] if plain_name(theirs) in cells else parts
    items = (item for name in wanted for item in _texts_in(cells.get(name)) or [cells.get(name)])
    *first, last = [str(item).strip() for item in items if not is_empty(item) and item != []] or [""]
    return " ".join([*(text if text[-1] in ".!?" else f"{text}." for text in first), last])


def _parts(name: str) -> list[str]:
    parts = [plain_name(part) for part in re.split("[+,]", name) if part.strip()]
    return parts if len(parts) > 1 else []


def _texts_in(cell: object) -> list[object] | None:
    if (items := as_list(cell)) is None:
        return None
    items = [item for item in items if not is_empty(item)]
    is_one_text = isinstance(cell, str) and not all(isinstance(item, str) for item in items)  # such as "(1944, 1945)"
    return None if is_one_text else items


def _is_nested(cell: Any, depth: int) -> bool:
    """Whether it has lists or objects that many levels down."""
    inner = cell.values() if isinstance(cell, Mapping) else cell
    return not depth or any(_is_nested(item, depth - 1) for item in inner if isinstance(item, dict | list | tuple))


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
