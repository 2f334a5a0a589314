"""Numbered lines, JSON values and delimited rows from a text file, packed or not."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike

LONGEST_LINE = 64 << 20
_UNPACKERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)
_PHOTO_OR_URL = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|hei[cf]|avif|npz)\s*$|^https?://", re.IGNORECASE)
_ID = re.compile(r"^[\w-]{0,40}\d[\w-]{0,40}$")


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
