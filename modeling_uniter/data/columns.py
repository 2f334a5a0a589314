"""Columns of tables, and how a cell or a label as people write it becomes a value."""

import ast
import hashlib
import io
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from PIL import Image

from ..processing.photo import held_bytes, load_photo
from ..runtime.errors import UserError
from .photos import image_key

T = TypeVar("T")

EMBEDDED_PREFIX = "embedded/"
LIST_SEPARATORS = "|;,"
LONGEST_SPELT_LIST = 1 << 20  # Python's parser takes a hundred times the text's size in memory
_NUMPY_SCALAR = re.compile(r"""\b(?:np|numpy)\.\w+\(('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|[-+.\w]++)\)""")
_VALUE_AND_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\d.\])])(\s++(?=['"\d\[(-]))?|\xa0""")

_TEXT_NAMES = ("caption", "title", "sentence", "question", "description", "tweet", "review", "comment")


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


def parse_text(cell: object) -> str:
    if not isinstance(cell, str | int | float) or (isinstance(cell, float) and math.isnan(cell)):
        raise UserError("expected text")
    text = unicodedata.normalize("NFC", str(cell).strip())  # macOS splits accents off, and tokenizers mind
    text.encode()  # a lone surrogate from a JSON escape raises here, where the row is known
    return text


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
