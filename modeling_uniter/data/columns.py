"""Columns of tables, and how a cell as people write it becomes a value."""

import ast
import hashlib
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from PIL import Image

from ..processing.photo import load_photo
from ..runtime.errors import UserError
from .photos import image_key

EMBEDDED_PREFIX = "embedded/"
_VALUE_AND_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|[\d.\])])(\s++(?=['"\d\[(-]))?|\xa0""")


@dataclass(frozen=True)
class Column:
    """`parse` gets a non-empty cell, and raises a ValueError that says what the cell should hold."""

    name: str
    type: pa.DataType
    parse: Callable[[Any], Any]
    required: bool = False
    target: bool = False  # needed to train and evaluate, not to predict
    stand_in: str | None = None  # another column that does as well
    one_example_each: bool = False  # a list in this cell makes several examples


def _with_commas(text: str) -> str:
    """Pandas writes an array as `['red' 'blue']`, which Python would read as one text."""
    return _VALUE_AND_GAP.sub(lambda found: (found[1] or " ") + ("," if found[2] else ""), text)


def as_list(cell: Any) -> list[Any] | None:
    """The cell's items if it is a list, or text that spells one as JSON, Python or NumPy does."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "(") and cell.rstrip()[-1:] in ("]", ")"):
        for tidy, read in ((str, json.loads), (_with_commas, json.loads), (_with_commas, ast.literal_eval)):
            try:
                cell = read(tidy(cell.strip()))
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return list(cell) if isinstance(cell, list | tuple) else None


def list_of(parse: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def parse_list(cell: Any) -> list[Any]:
        if (items := as_list(cell)) is None:
            raise UserError('expected a list, such as ["first", "second"]')
        return [parse(item) for item in items]

    return parse_list


def parse_text(cell: Any) -> str:
    if not isinstance(cell, str | int | float) or (isinstance(cell, float) and math.isnan(cell)):
        raise UserError("expected text")
    text = unicodedata.normalize("NFC", str(cell).strip())  # macOS splits accents off, and tokenizers mind
    text.encode()  # a lone surrogate from a JSON escape raises here, where the row is known
    return text


def parse_number(cell: Any) -> float:
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        raise UserError("expected a number, with a point for decimals") from None
    if not math.isfinite(number):
        raise UserError("expected a finite number")
    return number


def parse_count(cell: Any) -> int:
    number = parse_number(cell)
    if not number.is_integer() or not 0 <= number < 2**31:
        raise UserError("expected a whole number from 0 up")
    return int(number)


def parse_id(cell: Any) -> str:
    """Kept as JSON, so that a number comes back a number and `007` stays text."""
    if isinstance(cell, float) and cell.is_integer():  # pandas writes a column with a gap so
        cell = int(cell)
    return json.dumps(cell if isinstance(cell, int) else parse_text(cell))


def parse_box(cell: Any) -> list[float]:
    items = as_list(cell) or (re.split(r"[\s,;]+", cell.strip("[]() \t")) if isinstance(cell, str) else [])
    if len(items) != 4:
        raise UserError("expected four numbers: x1, y1, x2, y2 in pixels")
    x1, y1, x2, y2 = box = [parse_number(item) for item in items]
    if x2 < x1 or y2 < y1:
        raise UserError("the box ends before it starts; give x1, y1, x2, y2, not a width and height")
    return box


def embedded_picture(cell: Any) -> bytes | None:
    """The encoded picture, if the cell holds one rather than naming one."""
    if isinstance(cell, Mapping) and (cell.get("bytes") or cell.get("path")):
        if not isinstance(content := cell.get("bytes") or Path(str(cell["path"])).read_bytes(), bytes):
            raise UserError("expected a photo's path, or a picture as the `datasets` library stores it")
        return content
    if isinstance(cell, Image.Image):
        buffer = io.BytesIO()
        load_photo(cell).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
    return cell if isinstance(cell, bytes) else None


def parse_image(cell: Any) -> str:
    if (picture := embedded_picture(cell)) is not None:
        return EMBEDDED_PREFIX + hashlib.sha256(picture).hexdigest()[:24]
    return image_key(parse_text(int(cell) if isinstance(cell, float) and cell.is_integer() else cell))


ID = Column("id", pa.string(), parse_id)
IMAGE = Column("image", pa.string(), parse_image, required=True)
EXTRA_IMAGE = Column("extra_image", pa.string(), parse_image)
TEXT = Column("text", pa.string(), parse_text, required=True, stand_in="input_ids")
INPUT_IDS = Column("input_ids", pa.list_(pa.int32()), list_of(parse_count))
TOKENIZER = Column("tokenizer", pa.string(), parse_text)
BOX = Column("box", pa.list_(pa.float64()), parse_box, target=True)
