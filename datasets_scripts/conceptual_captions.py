"""Conceptual Captions to a table for `pretrain`.

    python conceptual_captions.py Train_GCC-training.tsv --images PHOTOS --output cc.jsonl

The corpus gives only URLs. Photos are expected under their line's number: 000000000.jpg, 000000001.jpg and so on. With
--images, lines whose download failed are left out, and the photos show whether the numbers start at 0 or at 1.
"""

import re
from collections.abc import Collection, Iterator
from itertools import filterfalse
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

from modeling_uniter.data.table_files import delimited_rows
from modeling_uniter.runtime.errors import UserError

URL = re.compile(r"\w+://")
WHOLE_URL = re.compile(r"\.(jpe?g|png|gif)\b", re.IGNORECASE)
HEADER = re.compile(r"(\w+[ _])?(url|link)s?", re.IGNORECASE)


def numbered_pairs(read: Reader, path: Path) -> list[tuple[int, str, str]]:
    """Each line's number, caption and URL, from below any title and header to the last that is not empty."""
    first = next((line for _, line in read.lines(path) if URL.search(line)), "\t")
    delimiter = "\t" if "\t" in first else ";" if re.search(rf';\s*"?{URL.pattern}', first) else ","
    pairs: list[tuple[int, str, str]] = []
    has_begun = False
    for number, cells in delimited_rows(path, delimiter, read.encoding):
        filled = [cell.strip() for cell in cells if cell.strip()]
        urls, texts = list(filter(URL.match, filled)), list(filterfalse(URL.match, filled))
        is_bare_text = len(cells) == len(texts) == 1
        has_begun = has_begun or bool(urls)
        if not has_begun and (is_bare_text or any(map(HEADER.fullmatch, texts))):
            pairs.clear()
        elif is_bare_text or len(urls) > 1 or len(texts) > 1:
            raise UserError(f"{path}, row {number}: expected a caption, a tab and a URL. Mend it, or download again.")
        else:
            pairs.append((number, "".join(texts), "".join(urls)))
    while pairs and not any(pairs[-1][1:]):
        pairs.pop()
    if pairs and not WHOLE_URL.search(pairs[-1][2]) and any(WHOLE_URL.search(url) for *_, url in pairs):
        read.require_line_end(path)
    return pairs


def first_number(photos: Collection[str], digits: int, count: int) -> int:
    """The one start that fits the photos' numbers."""
    numbers = [int(name[:digits]) for name in photos if re.fullmatch(rf"\d{{{digits}}}\.jpg", name)] or [0]
    starts = [start for start in (0, 1) if start <= min(numbers) and max(numbers) < start + count]
    if len(starts) != 1:
        raise UserError(
            f"The photos are numbered from {min(numbers)} to {max(numbers)}, and there are {count} lines. Check that "
            f"no line is lost, and give the number of the first line's photo: --first 0 or --first 1."
        )
    return starts[0]


def rows(read: Reader, captions: Path, digits: int, first: int | None, empty_lines: str | None) -> Iterator[Row]:
    pairs = numbered_pairs(read, captions)
    if not empty_lines and (unclear := next((number for number, _, url in pairs if not url), None)):
        raise UserError(
            f"{captions}, row {unclear} has no URL, and later photos are found by counting lines. Give --empty-lines "
            f"count if it was a photo's line, or --empty-lines skip if it was put in."
        )
    kept = [(text, url) for _, text, url in pairs if url or empty_lines == "count"]
    if first is None:
        first = first_number(read.photos or (), digits, len(kept)) if kept else 0
    for index, (text, url) in enumerate(kept):
        yield {"id": index, "image": f"{first + index:0{digits}d}.jpg", "text": text, "url": url or None}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--digits", type=int, default=9, help="length of the photos' zero-padded names")
    parser.add_argument("--first", type=int, help="the number of the first line's photo; without --images, 0")
    parser.add_argument("--empty-lines", choices=["count", "skip"], help="whether a line without a URL had a photo")
    convert(parser, rows)
